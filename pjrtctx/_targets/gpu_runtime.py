"""The few functions of a GPU's own driver that pjrtctx calls, to copy memory."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_size_t, c_void_p
from dataclasses import dataclass, field
from functools import cached_property

from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import ExecutionError

DEFAULT_STREAM = 0  # on which other libraries work, unless their user has chosen another


@dataclass(frozen=True)
class Runtime:
    """A vendor's library and its names for the functions, which CUDA and HIP declare alike."""

    library: Callable[[], ctypes.CDLL]
    allocate: str
    retain_context: str
    push_context: str
    pop_context: str
    to_host: str
    to_device: str
    within_device: str
    synchronize: str
    synchronize_all: str
    _contexts: dict[int, c_void_p] = field(default_factory=dict, compare=False)

    @cached_property
    def _loaded(self) -> ctypes.CDLL:
        return self.library()

    def call(self, function: str, *args: object) -> None:
        if status := getattr(self._loaded, function)(*args):
            raise ExecutionError(f"the GPU's driver failed in {function}, with status {status}")

    def start_copy(self, function: str, to: int, source: int, size: int, stream: int) -> None:
        self.call(function, c_void_p(to), c_void_p(source), c_size_t(size), c_void_p(stream))

    @contextmanager
    def on_card(self, card: int) -> Iterator[None]:
        """The card's context stays retained, because pinned memory would be freed with it."""
        if (context := self._contexts.get(card)) is None:
            self.call(self.retain_context, ctypes.byref(context := c_void_p()), card)
            self._contexts[card] = context
        self.call(self.push_context, context)
        try:
            yield
        finally:
            self.call(self.pop_context, ctypes.byref(c_void_p()))

    def read(self, card: int, address: int, array: Array, stream: int = DEFAULT_STREAM) -> None:
        """Fills a row-major array. Like the other copies, this follows the stream's work."""
        self._copy(card, self.to_host, array.ctypes.data, address, array.nbytes, stream)

    def write(self, card: int, address: int, array: Array) -> None:
        self._copy(card, self.to_device, address, array.ctypes.data, array.nbytes, DEFAULT_STREAM)

    def move(self, card: int, to: int, source: int, size: int) -> None:
        self._copy(card, self.within_device, to, source, size, DEFAULT_STREAM)

    def wait(self, card: int, for_every_stream: bool = False) -> None:
        with self.on_card(card):
            if for_every_stream:
                self.call(self.synchronize_all)
            else:
                self.call(self.synchronize, c_void_p(DEFAULT_STREAM))

    def _copy(self, card: int, function: str, to: int, source: int, size: int, stream: int) -> None:
        with self.on_card(card):
            self.start_copy(function, to, source, size, stream)
            self.call(self.synchronize, c_void_p(stream))
