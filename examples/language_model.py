"""What private_language_model.py and private_trainer.py share: text, model, settings and report."""

import argparse
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import privacy
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Conv1D

import batchrules
from batchrules.transformers import PrivateTrainer


def options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=Path, help="a UTF-8 file with one sample a line")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--lora", action="store_true", help="train adapters, not the whole model")
    parser.add_argument("--length", type=int, default=64, help="cut each line to this many tokens")
    parser.add_argument("--chunk", type=int, default=8, help="lines that run at once")
    parser.add_argument("--lr", type=float, help="the learning rate: 1e-4, or 1e-3 with --lora")
    parser.add_argument("--save", type=Path, help="write the trained model to this folder")
    arguments = privacy.parse(parser, steps=100, batch=64, noise=1.0)
    if arguments.length < 2 or arguments.chunk < 1:
        parser.error("--length must be at least 2, and --chunk at least 1")
    if arguments.save and arguments.save.is_file():
        parser.error(f"--save needs a folder, but {arguments.save} is a file")
    return arguments


def read(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 text: {error}. Save it as UTF-8.") from None
    # splitlines() would also cut at a form feed or U+2028, and so make two units of one.
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if not lines:
        raise SystemExit(f"{path} has no text")
    return lines


def load(arguments: argparse.Namespace) -> tuple[Any, Any, list[dict[str, list[int]]]]:
    """The model, its tokenizer, and a record for each line."""
    lines = read(arguments.text)
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    if arguments.length > (most := model.config.max_position_embeddings):
        raise SystemExit(f"--length must be at most {most} for this model")
    if arguments.lora:
        transposed = any(isinstance(layer, Conv1D) for layer in model.modules())
        adapters = LoraConfig(target_modules="all-linear", fan_in_fan_out=transposed)
        model = get_peft_model(model, adapters)
    ended = [line + tokenizer.eos_token for line in lines]
    rows = tokenizer(ended, truncation=True, max_length=arguments.length)["input_ids"]
    count = model.num_parameters(only_trainable=True)
    print(f"{count:,} trained weights, and {len(lines):,} lines, each one unit of privacy")
    return model, tokenizer, [{"input_ids": row} for row in rows]


def settings(arguments: argparse.Namespace, folder: str) -> dict[str, Any]:
    """For TrainingArguments. Each process has an equal share of --batch, in equal pieces."""
    share = max(arguments.batch // int(os.environ.get("WORLD_SIZE", 1)), 1)
    size = max(size for size in range(1, arguments.chunk + 1) if share % size == 0)
    lr = (1e-3 if arguments.lora else 1e-4) if arguments.lr is None else arguments.lr
    return {
        "output_dir": folder,
        "max_steps": arguments.steps,
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": share // size,
        "learning_rate": lr,
        "lr_scheduler_type": "constant",
        "logging_steps": max(arguments.steps // 5, 1),
        "save_strategy": "no",
        "use_cpu": not torch.cuda.is_available(),
    }


def guarantee(arguments: argparse.Namespace) -> dict[str, Any]:
    """For PrivateTrainer."""
    sampling, noise = privacy.generators(arguments.seed)
    return {
        "max_norm": privacy.MAX_NORM,
        "delta": privacy.DELTA,
        "noise_multiplier": arguments.noise,
        "generator": sampling,
        "noise_generator": noise,
    }


def fine_tune(trainer: PrivateTrainer, tokenizer: Any, arguments: argparse.Namespace) -> None:
    if arguments.steps:  # The Trainer takes at least one.
        trainer.train()
    if arguments.save:
        trainer.save_model(arguments.save)
    if trainer.is_world_process_zero():
        if losses := [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]:
            first, last = losses[0], losses[-1]
            print(f"training loss, which is not private: {first:.3f} at first, {last:.3f} at last")
        print(privacy.spent(trainer.epsilon(), trainer.state.global_step))
        compare(trainer, tokenizer, arguments.length)


def peak_bytes(step: Callable[[], object]) -> int:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def compare(trainer: PrivateTrainer, tokenizer: Any, length: int) -> None:
    """On English from Python's own manual, so that the figures tell nothing of the private text."""
    model: Any = trainer.model
    rows = trainer.args.per_device_train_batch_size
    text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel")).split())
    tokens = itertools.cycle(tokenizer(text, verbose=False)["input_ids"])
    ids = torch.tensor(list(itertools.islice(tokens, rows * length))).view(rows, length)
    ids, trained = ids.to(model.device), [p for p in model.parameters() if p.requires_grad]

    def loss(model: nn.Module, ids: Tensor) -> Tensor:
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    clipped = batchrules.clipped_grad(model.train(), loss, privacy.MAX_NORM)
    steps: list[Callable[[], object]] = [
        lambda: clipped(ids),
        lambda: torch.autograd.grad(loss(model, ids), trained),
    ]
    laps = [list(map(seconds, steps)) for _ in range(3)]
    (ours, plain), (our_peak, plain_peak) = map(min, zip(*laps)), map(peak_bytes, steps)
    print(
        f"clipped sum against a plain step, on {rows} x {length} tokens of public text, without "
        f"noise and optimizer:\n  time {ours / plain:.2f}x ({ours:.3f} s against {plain:.3f})\n"
        f"  memory {our_peak / plain_peak:.2f}x "
        f"({our_peak / 1e6:.1f} MB against {plain_peak / 1e6:.1f})"
    )
