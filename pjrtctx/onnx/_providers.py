"""Turns ONNX Runtime's providers into a platform and a device."""

from collections.abc import Mapping, Sequence
from functools import cache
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
        platform(target, None)
    _overrides[:] = filter(None, [target])


@cache
def platform(target: str, threads: int | None) -> Platform:
    """Sessions share a platform, and with it their threads and any weights from the same file."""
    options = CreateOptions(threads=threads)
    return (
        Context().auto_platform(options) if target == AUTO else Context().platform(target, options)
    )


def place(
    providers: Sequence[Any] | None, options: Sequence[Any] | None, threads: int
) -> Placement:
    listed = [providers] if isinstance(providers, str) else list(providers or ())
    if options and len(options) != len(listed):
        raise ArgumentError("provider_options must have one dict for each of providers")
    pairs = zip(listed, options or [{}] * len(listed), strict=True)
    asked: Mapping[str, Any] = dict((n, own) if isinstance(n, str) else n for n, own in pairs)
    wanted = "cpu" if asked.keys() == {CPU} else AUTO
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
    return list(place(None, None, 0).providers)


def get_device() -> str:
    """Returns "CPU", or "GPU" if the machine has any accelerator that works."""
    return "CPU" if get_available_providers() == [CPU] else "GPU"


def _name(target: str) -> str:
    return f"{target.upper()}ExecutionProvider"
