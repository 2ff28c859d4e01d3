"""Which targets exist, and which library each would load. Nothing is loaded here."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pjrtctx._targets import other
from pjrtctx._targets.cpu import JAXLIB, Cpu
from pjrtctx._targets.cuda import Cuda
from pjrtctx._targets.neuron import Neuron
from pjrtctx._targets.rocm import Rocm
from pjrtctx._targets.target import Target
from pjrtctx._targets.tpu import Tpu
from pjrtctx._types.errors import ArgumentError

ROOT = Path("/")
ACCELERATORS: dict[str, type[Target]] = {"tpu": Tpu, "neuron": Neuron, "cuda": Cuda, "rocm": Rocm}


class Candidate(NamedTuple):
    target: Target
    library: str | None  # from the user or from JAX's variable, instead of the installed ones
    named: bool  # by the user, to us: then it is tried even without its hardware

    def plugins(self) -> list[str]:
        return [self.library] if self.library else self.target.find_plugins()


def make_target(name: str, root: Path) -> Target:
    kind = Cpu if name == "cpu" else ACCELERATORS.get(name, Target)
    return kind(name, root)


def named_plugins(plugins: Any) -> dict[str, str]:
    """`plugins=` over PJRTCTX_PLUGINS."""
    plugins = {} if plugins is None else plugins
    if not isinstance(plugins, Mapping) or not all(
        isinstance(name, str) and isinstance(path, str | os.PathLike) and "\0" not in str(path)
        for name, path in plugins.items()
    ):
        raise ArgumentError(f"plugins must map target names to library paths, not {plugins!r}")
    named = {**_parse_variable("PJRTCTX_PLUGINS"), **plugins}
    return {name: _library(name, path) for name, path in named.items()}


def discover(named: Mapping[str, str]) -> dict[str, Candidate]:
    """In order of preference."""
    from_jax = _parse_variable("PJRT_NAMES_AND_LIBRARY_PATHS")
    libraries = {**{name: _library(name, path) for name, path in from_jax.items()}, **named}
    announced = other.announced(ROOT)
    others = sorted({*libraries, *announced} - {*ACCELERATORS, "cpu"})
    return {
        name: Candidate(
            announced[name] if name in others and name in announced else make_target(name, ROOT),
            libraries.get(name),
            name in named,
        )
        for name in (*ACCELERATORS, *others, "cpu")
    }


def _library(target: str, path: str | os.PathLike[str]) -> str:
    return JAXLIB if (target, path) == ("cpu", JAXLIB) else str(Path(path).expanduser().absolute())


def _parse_variable(variable: str) -> dict[str, str]:
    """`name:path,name:path`, as JAX has it, or with `=`."""
    libraries = {}
    for entry in filter(None, map(str.strip, os.environ.get(variable, "").split(","))):
        name, _, path = min(entry.partition(":"), entry.partition("="), key=lambda p: len(p[0]))
        if not name or not path:
            raise ArgumentError(f"{variable} has {entry!r}, where name:path is expected")
        libraries[name.strip().lower()] = path.strip()
    return libraries
