"""Where batches and noise come from. It is never torch's global generator."""

import math
import os
import ssl
from collections.abc import Callable

import torch
from torch import Tensor

_TWISTER = slice(24, 24 + 624 * 8)  # Its words, among the bytes of a CPU generator's state.
_BLOCK = 2**16  # Secure noise is made in blocks that stay in the cache.
# The low bits of one floating-point Gaussian betray the value under it, and those of a sum of four
# do not in practice. This is Opacus's defence, after section 5.1 of arXiv:2107.10138.
_TERMS = 4


def entropy_generator(device: torch.device | str = "cpu") -> torch.Generator:
    """A generator that the operating system has filled. It is not cryptographic."""
    return filled_generator(device, os.urandom)


def filled_generator(device: torch.device | str, source: Callable[[int], bytes]) -> torch.Generator:
    """Its whole state comes from `source`, which gives so many random bytes."""
    generator = torch.Generator(device).manual_seed(int.from_bytes(source(8)))
    if generator.device.type == "cpu":  # It has kept only 32 bits of the seed.
        state = generator.get_state()
        words = bytearray(source(len(state[_TWISTER])))
        state[_TWISTER] = torch.frombuffer(words, dtype=torch.uint8)
        generator.set_state(state)
    elif generator.device.type in ("cuda", "xpu"):
        # Philox's counter takes 60 more bits. It is a multiple of 4, and has room left to grow.
        generator.set_offset(int.from_bytes(source(8)) >> 4 << 2)
    return generator


class Randomness:
    """For one epoch or one step, so that no checkpoint, copy or fork holds a state to replay."""

    def __init__(self, generator: torch.Generator | None, secure: bool) -> None:
        self._given, self._secure = None if secure else generator, secure
        self._own: dict[torch.device, torch.Generator] = {}

    def uniform(self, count: int) -> Tensor:
        """In float64, on the CPU."""
        cpu = torch.device("cpu")
        if self._secure:
            return (_secure_symmetric(count, cpu) + 1) / 2
        return torch.rand(count, generator=self._generator(cpu), dtype=torch.float64, device=cpu)

    def chosen(self, count: int, rate: float) -> list[int]:
        """Each number below `count`, independently, with a probability of at most `rate`."""
        if (given := self._given) is None:
            draws = self.uniform(count)
        else:  # Opacus's own draws. They are multiples of 2^-24, which would round the rate up.
            draws = torch.rand(count, generator=given, dtype=torch.float32, device=given.device)
            rate = math.floor(rate * 2**24) / 2**24
        return (draws < rate).nonzero()[:, 0].tolist()

    def noised(self, value: Tensor, deviation: float) -> Tensor:
        """A new tensor: `value` and Gaussian noise."""
        if deviation == 0:
            return value.clone()
        if value.is_complex():  # Each part needs the whole deviation, and normal_ would split it.
            parts = torch.view_as_real(value.resolve_conj())
            return torch.view_as_complex(self.noised(parts, deviation))
        if self._secure:
            return _securely_noised(value, deviation)
        generator = self._generator(value.device)
        noise = torch.empty(value.shape, dtype=value.dtype, device=generator.device)
        return noise.normal_(0, deviation, generator=generator).to(value.device).add_(value)

    def _generator(self, device: torch.device) -> torch.Generator:
        if self._given is not None:
            return self._given
        if device not in self._own:
            has_one = device.type in ("cuda", "xpu")
            self._own[device] = entropy_generator(device if has_one else "cpu")
        return self._own[device]


def _secure_symmetric(count: int, device: torch.device) -> Tensor:
    """Uniform in (-1, 1), from OpenSSL's generator: the odd multiples of 2^-53."""
    words = torch.frombuffer(bytearray(ssl.RAND_bytes(8 * count)), dtype=torch.int64).to(device)
    return words.bitwise_right_shift_(10).bitwise_or_(1).double().mul_(2.0**-53)


def _securely_noised(value: Tensor, deviation: float) -> Tensor:
    """The noise is made and added in float64, and only the result is rounded."""
    result = value.clone(memory_format=torch.contiguous_format)
    for block in result.view(-1).split(_BLOCK) if result.numel() else ():
        # erfinv of such a number is Gaussian, with a variance of a half.
        terms = _secure_symmetric(_TERMS * len(block), block.device).erfinv_().view(_TERMS, -1)
        block.copy_(terms.sum(0).mul_(deviation * math.sqrt(2 / _TERMS)).add_(block))
    return result
