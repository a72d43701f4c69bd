"""Holds Ctrl-C back while the model and the switches are being changed or put back.

Python raises KeyboardInterrupt between any two steps, those of a `finally` block too, which would
leave transformed tensors in the parameters. Only a handler can delay it: a signal mask does not, as
another thread then takes the signal and Python still raises it on the main one.
"""

import _signal as signal  # type: ignore[import-not-found]  # Less the slow conversions to enums.
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_local = threading.local()


class _Gate:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler
        self._waiting: list[tuple[Any, ...]] = []
        self.is_open = False

    def __call__(self, *arguments: Any) -> None:
        self._waiting.append(arguments)
        if self.is_open:
            self.is_open = False  # Stays shut if the handler raises, for the sake of the cleanup.
            self.deliver()
            self.is_open = True

    def deliver(self) -> None:
        waiting, self._waiting = self._waiting, []
        for arguments in waiting:
            self._handler(*arguments)


@contextmanager
def held() -> Iterator[None]:
    """Ctrl-C takes effect inside `Allowed()`, or else at the end of this block."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return
    gate, before = _Gate(handler), getattr(_local, "gate", None)
    signal.signal(signal.SIGINT, gate)
    try:
        _local.gate = gate
        yield
    finally:
        _local.gate = before
        if (found := signal.signal(signal.SIGINT, handler)) is not gate:
            signal.signal(signal.SIGINT, found)  # The model has set its own meanwhile.
        gate.is_open = True
        gate.deliver()


class Allowed:
    """For the model's own work, which may take long."""

    def __init__(self) -> None:
        self._gate = getattr(_local, "gate", None) or _Gate(signal.default_int_handler)

    def __enter__(self) -> None:
        self._gate.deliver()
        self._gate.is_open = True

    def __exit__(self, *_: object) -> None:
        self._gate.is_open = False
