"""What private_language_model.py and private_trainer.py share: text, model and report."""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import privacy
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Conv1D

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=Path, help="a UTF-8 file with one sample a line")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--lora", action="store_true", help="train adapters, not the whole model")
    privacy.add_options(parser, steps=100, batch=64, noise=1.0)
    parser.add_argument("--length", type=int, default=64, help="cut each line to this many tokens")
    parser.add_argument("--chunk", type=int, default=8, help="lines that run at once")
    parser.add_argument("--lr", type=float, help="the learning rate: 1e-4, or 1e-3 with --lora")
    parser.add_argument("--save", type=Path, help="write the trained model to this folder")
    arguments = parser.parse_args()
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


def padded(rows: list[list[int]]) -> dict[str, Tensor]:
    """No mask is needed, since a token sees only those before it."""
    labels = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def loss(model: nn.Module, input_ids: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=input_ids, labels=labels, use_cache=False).loss


def peak_bytes(step: Callable[[], object]) -> int:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start


class FineTuning(privacy.Run):
    def __init__(self, arguments: argparse.Namespace) -> None:
        lines = read(arguments.text)
        self.arguments = arguments
        self.tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
        model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        if arguments.length > (most := model.config.max_position_embeddings):
            raise SystemExit(f"--length must be at most {most} for this model")
        if arguments.lora:
            transposed = any(isinstance(layer, Conv1D) for layer in model.modules())
            adapters = LoraConfig(target_modules="all-linear", fan_in_fan_out=transposed)
            model = get_peft_model(model, adapters)
        self.model = model.to(DEVICE).train()
        self.parameters = [each for each in model.parameters() if each.requires_grad]
        lr = (1e-3 if arguments.lora else 1e-4) if arguments.lr is None else arguments.lr
        ended = [line + self.tokenizer.eos_token for line in lines]
        rows = self.tokenizer(ended, truncation=True, max_length=arguments.length)["input_ids"]
        optimizer = torch.optim.Adam(self.parameters, lr)
        super().__init__(arguments, model, loss, optimizer, rows, padded, arguments.chunk)
        count = sum(each.numel() for each in self.parameters)
        print(f"{count:,} trained weights, and {len(lines):,} lines, each one unit of privacy")

    def finish(self) -> None:
        if self.arguments.save:
            self.model.save_pretrained(self.arguments.save)
            self.tokenizer.save_pretrained(self.arguments.save)
        if some := (len(self.losses) + 4) // 5:
            first, last = fmean(self.losses[:some]), fmean(self.losses[-some:])
            print(f"training loss, which is not private: {first:.3f} at first, {last:.3f} at last")
        print(self.spent())
        self.compare()

    def compare(self) -> None:
        """On one chunk of random tokens, so that the figures tell nothing of the text."""
        shape = min(self.arguments.chunk, self.arguments.batch), self.arguments.length
        ids = torch.randint(len(self.tokenizer), shape, device=DEVICE)
        steps: list[Callable[[], object]] = [
            lambda: self.clipped(ids, ids),
            lambda: torch.autograd.grad(loss(self.model, ids, ids), self.parameters),
        ]
        laps = [list(map(seconds, steps)) for _ in range(3)]
        (ours, plain), (our_peak, plain_peak) = map(min, zip(*laps)), map(peak_bytes, steps)
        print(
            f"clipped sum against a plain step, on {shape[0]} x {shape[1]} tokens, without noise "
            f"and optimizer:\n  time {ours / plain:.2f}x ({ours:.3f} s against {plain:.3f})\n"
            f"  memory {our_peak / plain_peak:.2f}x "
            f"({our_peak / 1e6:.1f} MB against {plain_peak / 1e6:.1f})"
        )
