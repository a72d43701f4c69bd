"""Runs one seed's job with the rules and as a loop, and says whether the rules did harm."""

import warnings
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from random import Random

import torch

import batchrules

from . import textbook
from .programs import Program
from .stacks import loop, stacked

DTYPES = [torch.float32] * 7 + [torch.float64] * 2 + [torch.bfloat16]
# As a share of the result's largest magnitude, or of 1.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.bfloat16: 0.1}


@dataclass(frozen=True)
class Verdict:
    compared: bool  # Many programs are refused by PyTorch itself, or have no finite result.
    harm: str = ""


class Trial:
    def __init__(self, seed):
        random = Random(seed)
        torch.manual_seed(seed)
        self.seed, self.dtype = seed, random.choice(DTYPES)
        self.program = Program(random, self.dtype)
        self.job = stacked(random, self.program)
        self.path = random.choice([nullcontext] * 3 + [batchrules.portable])

    def __str__(self):
        tensors = (f"{tuple(each.shape)} by {each.stride()}" for each in self.job.arguments)
        heading = f"seed {self.seed}, {self.dtype}, {self.path.__name__}: {self.job.name}"
        return "\n".join([heading, self.program.source, "arguments: " + ", ".join(tensors)])

    def run(self, mapper, setting, arguments=None, **names):
        function = self.job.build(self.program.function(**names), mapper)
        with setting():
            return function(*(arguments or self.job.arguments)).detach()

    def in_loop(self, arguments=None, **names):
        return self.run(loop, batchrules.disabled, arguments, **names)

    def verdict(self):
        try:
            expected = self.in_loop()
        except Exception:
            return Verdict(False)
        try:
            found = self.run(torch.vmap, self.path)
        except Exception as error:
            with suppress(Exception):
                self.run(torch.vmap, batchrules.disabled)
                return Verdict(True, f"raises {error!r}\n{self}")
            return Verdict(False)
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return Verdict(True, f"gives {found.dtype} {found.shape}\n{self}")
        if not expected.isfinite().all():
            return Verdict(False)
        gap = distance(found, expected)
        if gap <= TOLERANCE[self.dtype] or self.is_explained(found, expected):
            return Verdict(True)
        return Verdict(True, f"is off by {gap:.2g}\n{self}")

    def is_explained(self, found, expected):
        """Whether rounding moves the loop as far, or the loop is what departs from the textbook."""
        step, moved = 4 * torch.finfo(self.dtype).eps, 0.0
        for _ in range(8):
            nudged = [each * (1 + step * torch.randn_like(each)) for each in self.job.arguments]
            with suppress(Exception):  # With other strides, PyTorch may refuse a write.
                moved = max(moved, distance(self.in_loop(nudged), expected))
        allowed = TOLERANCE[self.dtype] + 10 * moved
        references = [expected]
        for dtype in (self.dtype, torch.float64):
            widened = lambda all: [x.to(dtype) if x.is_floating_point() else x for x in all]  # noqa: B023
            for functional in (textbook.FUNCTIONAL, textbook.WITHOUT_FLASH):
                names = {"F": functional, "c": widened(self.program.constants)}
                with suppress(Exception):
                    references.append(self.in_loop(widened(self.job.arguments), **names))
                    break
        return any(distance(found, reference) <= allowed for reference in references)


def distance(found, expected):
    gap = (found.double() - expected.double()).abs().max() / expected.abs().max().clamp_min(1)
    return float(gap.nan_to_num(torch.inf))


def judge(seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Trial(seed).verdict()
