"""The engine and the Trainer switch the compiled step on, and need few graphs."""

import pytest
import torch
from compiling import graphs  # noqa: F401
from private import QUIET, private, total
from private_language import padded, tiny_model, trainer_of
from torch import nn
from torch.testing import assert_close

from batchrules.transformers import PrivateTrainer
from batchrules.transformers._buckets import padded_length

pytestmark = [QUIET, pytest.mark.filterwarnings("error:clipped_grad")]


def test_a_new_loss_scale_or_bound_makes_no_new_graph(graphs):  # noqa: F811
    run = private(model := nn.Linear(4, 1, bias=False), x := 3 * torch.eye(4))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=1)
    clipped = run.optimizer.clipped_grad(model, total, scaler=scaler, compile=True, strict=True)
    for bound in 1.0, 0.5, 2.0:
        run.optimizer.max_grad_norm = bound
        assert_close(run.fresh(x, clipped=clipped), torch.full((4,), bound), rtol=1e-4, atol=0)
    assert len(graphs) == 1 and scaler.get_scale() == 16


def test_a_compiled_function_may_call_the_optimizers():
    run = private(model := nn.Linear(4, 1, bias=False), x := torch.eye(4) / 2)
    clipped = run.optimizer.clipped_grad(model, total)
    outer = torch.compile(lambda x: clipped(x + 0), backend="eager")
    assert_close(run.fresh(x, clipped=outer), x.sum(0))
    next(iter(run.loader))
    assert_close(torch.compile(run.step, backend="eager")(x, clipped=clipped), x.sum(0))


def test_compiled_text_has_five_lengths():
    assert {padded_length(n, True) for n in range(1, 513)} == {32, 64, 128, 256, 512}


@pytest.mark.parametrize("way", ["torch_compile", "a compiled model"])
def test_the_trainer_compiles_ragged_text(way, graphs, tmp_path):  # noqa: F811
    lengths = [2, 3, 9, 17, 20, 32, *([33, 50, 600] if way == "torch_compile" else [])]
    records = [{"input_ids": torch.randint(1, 20, (length,)).tolist()} for length in lengths]

    def trained(compiles):
        model = tiny_model()
        settings = {
            "max_steps": 2,
            "gradient_accumulation_steps": 3,
            "remove_unused_columns": False,
        }
        settings["torch_compile"] = compiles and way == "torch_compile"
        given = torch.compile(model) if compiles and way != "torch_compile" else model
        options = {"train_dataset": records, "data_collator": padded}
        trainer_of(given, tmp_path, settings, PrivateTrainer, **options).train()
        return model.state_dict()

    assert_close(trained(True), trained(False))
    assert 0 < len(graphs) <= (4 if way == "torch_compile" else 2)
