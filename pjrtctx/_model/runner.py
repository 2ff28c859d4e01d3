"""What a `Model` needs of the programs behind it, whichever format they came from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._model.binding import Shapes
from pjrtctx._model.buckets import Buckets
from pjrtctx._model.loader import Loaded, Loader
from pjrtctx._runtime.executable import Launch


class Runner(ABC):
    """Each `values` has the arrays of `binding.passed`, as the caller gave them.

    Attributes:
        start: A launcher that may take the next call as it is, and so spare it `call`.
        run: The same, for NumPy results.
    """

    def __init__(self, loader: Loader, buckets: Buckets) -> None:
        self.loader, self.buckets = loader, buckets
        self.specs = tuple(loader.binding.passed.values())
        self.start: Launch[Any] = decline
        self.run: Launch[Any] = decline

    @abstractmethod
    def call(self, values: Sequence[Any], on_device: bool) -> tuple[Any, ...]: ...

    @abstractmethod
    def prepare(self, shapes: Shapes, keep: bool = False) -> list[Loaded]:
        """Compiles what a call with these shapes needs, as far as the shapes alone tell."""

    @abstractmethod
    def put(self, values: Sequence[Any]) -> Sequence[Buffer]: ...

    @abstractmethod
    def programs(self) -> list[Loaded]:
        """Returns the programs that are ready."""

    def catch_up(self) -> bool:
        """Compiles now for the calls so far that had no program. Returns whether it may have."""
        return False

    def native_code(self) -> dict[str, bytes]:
        return self.loader.native_code(self.programs())


def decline(values: tuple[Any, ...]) -> None:
    return None
