"""Runs of programs that call Python, and the function that the host handler calls."""

import contextvars
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from pjrtctx._compiler.sites import Site, widened
from pjrtctx._drivers import lifetime
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._drivers.device import Device
from pjrtctx._drivers.handlers import Copier, python_handler
from pjrtctx._drivers.interface import Client, Launcher
from pjrtctx._runtime import arguments
from pjrtctx._runtime.interrupts import interruptibly
from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import ArgumentError, ExecutionError
from pjrtctx._types.spec import TensorSpec, corner, describe

if TYPE_CHECKING:
    from pjrtctx._runtime.sharded import Placement

Callbacks = Mapping[str, Callable[..., Any]]

RUN_NUMBER = TensorSpec("run", (), np.dtype(np.int64))

_numbers = itertools.count(1)
_runs: dict[int, "_Run"] = {}


def print_callback(*arrays: Array) -> None:
    """Prints the dtype, shape and values of each array. Use it as the callback of a tap."""
    for array in arrays:
        print(describe(array.shape, array.dtype), array, sep="\n" if array.ndim > 1 else " ")


def checked(callbacks: Any) -> Callbacks:
    callbacks = {} if callbacks is None else callbacks
    if not isinstance(callbacks, Mapping) or not all(
        isinstance(name, str) and callable(function) for name, function in callbacks.items()
    ):
        raise ArgumentError(f"callbacks must map names to functions, not {callbacks!r:.100}")
    return dict(callbacks)


@cache
def host_handler(copier: Copier) -> int:
    return python_handler(partial(_dispatch, copier), copier.on_stream)


class _BoundSite:
    def __init__(self, site: Site, function: Callable[..., Any]) -> None:
        self._site, self._function = site, function
        self.ordered = site.ordered
        self.operands = tuple(spec._replace(dtype=widened(spec.dtype)) for spec in site.operands)
        self._widens = any(widened(s.dtype) != s.dtype for s in (*site.operands, *site.results))

    def call(self, operands: list[Array]) -> list[Array]:
        """The function sees only the real part of each array."""
        if not self._site.is_padded:
            return self._call(operands, self._site.results)
        *arrays, sizes = operands
        rest, specs = iter(sizes.tolist()), self._site.results
        arrays = [x[corner(tuple(next(rest) for _ in x.shape))].copy() for x in arrays]
        real = [spec._replace(shape=tuple(next(rest) for _ in spec.shape)) for spec in specs]
        results = self.zeros()
        for whole, part in zip(results, self._call(arrays, real), strict=True):
            whole[corner(part.shape)] = part
        return results

    def _call(self, operands: list[Array], results: Sequence[TensorSpec]) -> list[Array]:
        if self._widens:
            specs = self._site.operands
            operands = [
                a.astype(s.dtype, copy=False) for a, s in zip(operands, specs, strict=False)
            ]
        returned = self._function(*operands)
        if not results:
            return []
        values = returned if isinstance(returned, (tuple, list)) else [returned]
        try:
            if len(values) != len(results):
                raise ArgumentError(f"it must return {len(results)} arrays, not {len(values)}")
            # Indexing, because zip and map each add measurably to a small callback.
            return [self._result(values[i], spec) for i, spec in enumerate(results)]
        except ArgumentError as error:
            name = self._site.name
            raise ExecutionError(f"the callback {name!r} gave a wrong result: {error}") from None

    def zeros(self) -> list[Array]:
        return [np.zeros(spec._sizes, widened(spec.dtype)) for spec in self._site.results]

    def _result(self, value: Any, spec: TensorSpec) -> Array:
        is_exact = type(value) is np.ndarray and value.dtype == spec.dtype
        if not (is_exact and value.shape == spec.shape and value.flags.c_contiguous):
            value = arguments.on_host(value, spec, spec.name)
        array: Array = value.astype(widened(spec.dtype), copy=False) if self._widens else value
        return array


class _Run:
    def __init__(self, sites: Sequence[_BoundSite], client: Client, persists: bool) -> None:
        self.sites = sites
        # A device that stopped would leave the others waiting for it, until XLA ends the process.
        self.persists = persists
        self.context = contextvars.copy_context()
        self.stalled = (*lifetime.stalled.clients, client)
        self.error: BaseException | None = None


class CallingLauncher(Launcher):
    """Waits for each run, so that a callback's exception has a caller to go to."""

    def __init__(
        self,
        launcher: Launcher,
        client: Client,
        devices: Sequence[Device],
        sites: Sequence[Site],
        callbacks: Callbacks,
        number_placement: "Placement | None",
    ) -> None:
        self._launcher, self._client, self._placement = launcher, client, number_placement
        self._ordinals = [device.id for device in devices if device.is_local]
        self._sites = [_BoundSite(site, callbacks[site.name]) for site in sites]

    def start(self, args: tuple[Any, ...], /) -> tuple[Buffer, ...] | None:
        run = _Run(self._sites, self._client, persists=self._placement is not None)
        try:
            results = interruptibly(self._client, self._finish, run, args)
        except ExecutionError:
            if run.error is None:
                raise
        except KeyboardInterrupt:
            run.error = run.error or ExecutionError("interrupted")  # no more callbacks are made
            raise
        if run.error is None:
            return results
        try:
            raise run.error
        finally:
            run.error = None  # or its traceback and this frame would keep each other

    def _finish(self, run: _Run, args: tuple[Any, ...]) -> tuple[Buffer, ...] | None:
        number = next(_numbers)
        value: Array | Buffer = np.array(number, np.int64)
        if way := self._placement:
            value = way.convert(self._client, np.full(way.shape, number, np.int64), "the run")
        self._client.check_open()
        self._client.copier.reserve(self._ordinals)
        _runs[number] = run
        try:
            with self._client.in_use():
                results = self._launcher.start((*args, value))
                for result in results or ():
                    result.wait()
                return results
        finally:
            del _runs[number]
            self._client.copier.release(self._ordinals)


def _dispatch(
    copier: Copier, stream: int, index: int, operands: tuple[int, ...], results: tuple[int, ...]
) -> bool:
    """Called on any thread, with the addresses of a custom call's arrays."""
    (number,) = copier.read(stream, operands[:1], (RUN_NUMBER,))
    if (run := _runs.get(number.item())) is None:
        return False
    site, outer = run.sites[index], lifetime.stalled.clients
    lifetime.stalled.clients = run.stalled
    try:
        if run.error is None:
            # A context cannot be entered twice, and calls without side effects may overlap.
            returned = run.context.copy().run(
                site.call, copier.read(stream, operands[1:], site.operands)
            )
            copier.write(stream, results, [number, *returned] if site.ordered else returned)
            return True
    except BaseException as error:
        run.error = run.error or error
    finally:
        lifetime.stalled.clients = outer
    if run.persists:
        copier.write(stream, results, [*[number] * site.ordered, *site.zeros()])
    return run.persists
