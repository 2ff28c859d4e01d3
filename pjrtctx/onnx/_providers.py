"""Turns ONNX Runtime's providers into a platform and a device."""

from collections.abc import Mapping
from functools import cache
from itertools import chain, repeat
from typing import Any, NamedTuple

from pjrtctx._context.context import Context
from pjrtctx._drivers.device import Device
from pjrtctx._model.platform import Platform
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.options import CompileOptions, CreateOptions

CPU, AUTO = "CPUExecutionProvider", "auto"
TARGETS = ("cuda", "rocm", "tpu", "neuron", "cpu")

_overrides: list[str] = []


class Placement(NamedTuple):
    platform: Platform
    device: Device
    options: CompileOptions
    providers: dict[str, dict[str, str]]  # those in use, each with its options


def override(target: str | None) -> None:
    if target is not None:
        _vetted(target)
    _overrides[:] = filter(None, [target])


@cache
def _vetted(target: str) -> str:
    """Opens nothing, so that a process that only asks can still fork workers for a GPU."""
    return Context()._would_select(None if target == AUTO else target)


@cache
def platform(target: str, threads: int | None) -> Platform:
    """Sessions share a platform, and with it their threads and any weights from the same file."""
    options = CreateOptions(threads=threads)
    return (
        Context().auto_platform(options) if target == AUTO else Context().platform(target, options)
    )


def _asked(providers: Any, options: Any) -> dict[str, Mapping[str, Any]]:
    """Returns each provider's options. ONNX Runtime runs with each of these forms."""
    is_pair = isinstance(providers, tuple) and isinstance([*providers, 0, 0][1], Mapping)
    listed = [providers] if isinstance(providers, str) or is_pair else list(providers or ())
    given = [options] if isinstance(options, Mapping) else list(options or ())
    pairs = zip(listed, chain(given, repeat({})), strict=False)
    try:
        named = ((n, own) if isinstance(n, str) else n for n, own in pairs)
        return {name: dict(own or {}) for name, own in named}
    except (TypeError, ValueError):
        raise ArgumentError(
            "providers must be names, or pairs of a name and a dict, and provider_options dicts"
        ) from None


def place(providers: Any, options: Any, threads: int) -> Placement:
    asked = _asked(providers, options)
    wanted = "cpu" if next(iter(asked), None) == CPU else AUTO  # the first takes every node
    chosen = platform(next(iter(_overrides), wanted), max(threads, 0) or None)
    name = _name(chosen.target)
    # A library that asks for TensorRT or MIGraphX still means that card.
    others = (own for other, own in asked.items() if CPU not in (name, other))
    own = {key: str(value) for key, value in (asked.get(name) or next(others, {})).items()}
    if not (number := own.get("device_id", "0")).isdecimal():
        raise ArgumentError(f"device_id must be the number of a card, not {number!r}")
    device = chosen._backend.device(int(number) if "device_id" in own and name != CPU else None)
    # As in ONNX Runtime, float32 products use the tensor cores unless they are told not to.
    uses_tf32 = chosen.target == "cuda" and own.get("use_tf32", "1").lower() not in ("0", "false")
    precision = CompileOptions(matmul_precision="default" if uses_tf32 else None)
    return Placement(chosen, device, precision, {name: own, CPU: own if name == CPU else {}})


def get_all_providers() -> list[str]:
    """Returns the name that ONNX Runtime would have for each of pjrtctx's targets."""
    return list(map(_name, TARGETS))


def get_available_providers() -> list[str]:
    """Returns the name that ONNX Runtime would have for the best device here, then the CPU's."""
    return list(dict.fromkeys([_name(_vetted(next(iter(_overrides), AUTO))), CPU]))


def get_device() -> str:
    """Returns "CPU", or "GPU" if the machine has any accelerator that works."""
    return "CPU" if get_available_providers() == [CPU] else "GPU"


def _name(target: str) -> str:
    return f"{target.upper()}ExecutionProvider"
