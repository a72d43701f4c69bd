"""Runs the recipes of docs/frameworks.md, and holds them to a plain loop over the same batches.

Under torchrun it does so on each rank, with the Trainer too.
"""

import copy
import gc
import os
import sys

import manual
import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

START, LIGHTNING, ACCELERATE = manual.blocks("frameworks.md")


def joined(batches):
    """Each step's rows, from all ranks."""
    if not dist.is_initialized():
        return batches
    dist.all_gather_object(ranks := [None] * dist.get_world_size(), batches)
    return [[row for share in shares for row in share] for shares in zip(*ranks, strict=True)]


def started(drawn):
    """Without noise. The rows of each batch are noted in `drawn`."""
    torch.manual_seed(0)
    exec(START.replace("noise_multiplier=1.5", "noise_multiplier=0.0"), names := {})
    make_private, column = names["make_private"], names["data"].tensors[0][:, 0].tolist()

    def noting():
        optimizer, loader, schedule = make_private()
        collate = loader.collate_fn
        loader.collate_fn = lambda records: (
            drawn.append([column.index(x[0].item()) for x, _ in records]) or collate(records)
        )
        return optimizer, loader, schedule

    names["make_private"] = noting
    return names


def expect_the_loop(names, drawn):
    model, (x, y) = started([])["model"], names["data"].tensors
    for step, rows in enumerate(joined(drawn)):
        assert len(set(rows)) == len(rows)
        before = copy.deepcopy(model)
        for row in rows:
            loss = names["loss"](before, x[row, None], y[row, None])
            gradients = torch.autograd.grad(loss, list(before.parameters()))
            scale = min(1, 1 / torch.nn.utils.get_total_norm(gradients))
            for parameter, gradient in zip(model.parameters(), gradients):
                parameter.data -= 0.1 * 0.9**step * scale * gradient / 16
    assert_close(names["model"].state_dict(), model.state_dict())
    assert len(drawn) == 16 and names["engine"].accountant.history == [(0, 0.25, 16)]


def lightning(ranks=1):
    quiet = "accelerator='cpu', logger=False, enable_progress_bar=False, enable_model_summary=False"
    code = LIGHTNING.replace("max_epochs=2", f"max_epochs=2, devices={ranks}, {quiet}")
    exec(code, first := started(drawn := []))
    path = first["trainer"].checkpoint_callback.best_model_path
    code = code.replace("epochs=2", "epochs=4").replace("(Task())", f"(Task(), ckpt_path={path!r})")
    exec(code, second := started(drawn))
    assert second["trainer"].global_step == 16
    expect_the_loop(second, drawn)


def accelerate():
    code = ACCELERATE.replace("Accelerator(", "Accelerator(cpu=True, ")
    exec(code, first := started(drawn := []))
    first["accelerator"].wait_for_everyone()
    resumed = code.replace(
        "for epoch", "accelerator.load_state('state', map_location='cpu')\nfor epoch"
    )
    exec(resumed, second := started(drawn))
    expect_the_loop(second, drawn)


def trainer(folder="run", **more):
    from private_language import expected, tiny_model, trainer_of

    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    settings |= {"save_strategy": "steps", "save_steps": 4, "max_steps": 7, "ddp_backend": "gloo"}
    settings |= {"optim_args": "momentum=0.5"}  # So that the optimizer has a state to resume.
    first = trainer_of(tiny_model(), folder, settings | more, generator=None)
    first.train()
    dist.barrier()
    second = trainer_of(tiny_model(), folder, settings | more, generator=None)
    second.train(f"{folder}/checkpoint-4")
    second.save_model()
    dist.barrier()
    drawn = joined(first.drawn[:4] + second.drawn)
    saved = type(tiny_model()).from_pretrained(folder)
    assert_close(saved.state_dict(), expected(tiny_model(), drawn, 4, momentum=0.5))
    assert second.privacy_engine.accountant.history == [(0, 1 / 3, 7)]
    return second.model


def sharded_trainer():
    """With the settings of the manual."""
    (code,) = [each for each in manual.blocks("sharding.md") if "fsdp=" in each]
    exec(code, names := {})
    args = names["args"]
    model = trainer("sharded", fsdp=args.fsdp, fsdp_config=args.fsdp_config)
    assert all(isinstance(each, DTensor) for each in get_model_state_dict(model).values())


def one_more_record():
    from one_more_record import check

    for way, seed in ("trainer", 10), ("trainer", 13), ("engine", 6), ("engine", 8):
        check(way, seed, "one more")


def records_in_two_orders():
    names = started([])
    rows = torch.randperm(64, generator=torch.Generator().manual_seed(dist.get_rank()))
    names["data"] = torch.utils.data.Subset(names["data"], rows)
    expect_a_refusal(names, "list the records differently")


def unequal_ranks():
    names = started([])
    names["model"][0].bias.data += dist.get_rank()
    expect_a_refusal(names, "distributed=False")


def expect_a_refusal(names, message):
    optimizer, loader, _ = names["make_private"]()
    optimizer.accumulate(optimizer.clipped_grad(names["model"], names["loss"])(*next(iter(loader))))
    with pytest.raises(ValueError, match=message):
        optimizer.step()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    trainer(), accelerate(), unequal_ranks(), records_in_two_orders()
    lightning(dist.get_world_size()), one_more_record(), sharded_trainer()
    gc.collect()
    dist.destroy_process_group()
