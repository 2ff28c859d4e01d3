"""NVIDIA's libraries and compiler, from the wheels that were installed with a plugin."""

import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pjrtctx._targets import system
from pjrtctx._types.errors import PlatformUnavailable

# Each library comes after those that it needs, with the folder that has it under CUDA 12.
# CUDA 13 gathers all but the last two in nvidia/cu13.
LIBRARIES = {
    "cudart": "cuda_runtime",
    "nvJitLink": "nvjitlink",
    "nvrtc": "cuda_nvrtc",
    "cublasLt": "cublas",
    "cublas": "cublas",
    "cupti": "cuda_cupti",
    "cusparse": "cusparse",
    "cusolver": "cusolver",
    "cufft": "cufft",
    "nccl": "nccl",
    "cudnn": "cudnn",
}
SHARED_BY_MAJORS = ("nccl", "cudnn")
TOOLKIT_FILES = ("bin/ptxas", "nvvm/libdevice/libdevice.10.bc")


class Libraries:
    def __init__(self, plugin: Path, root: Path) -> None:
        wheel = re.fullmatch(r"xla_cuda(\d+)", plugin.parent.name)
        self.major = int(wheel[1]) if wheel else None  # None for a plugin built elsewhere
        self._nvidia = plugin.parent.parent.parent / "nvidia"
        self.files = list(self._find_files()) if wheel else []
        complete = (f for f in self._toolkits(root) if all((f / n).exists() for n in TOOLKIT_FILES))
        self.toolkit = next(complete, None)

    def _folder(self, name_under_cuda_12: str) -> Path:
        gathered = self.major != 12 and name_under_cuda_12 not in SHARED_BY_MAJORS
        return self._nvidia / (f"cu{self.major}" if gathered else name_under_cuda_12)

    def _find_files(self) -> Iterator[Path]:
        for name, folder in LIBRARIES.items():
            yield from sorted((self._folder(folder) / "lib").glob(f"lib{name}.so.*"))[:1]

    def _toolkits(self, root: Path) -> Iterator[Path]:
        """The wheels' first. XLA would prefer the system's, which may be of another version."""
        if self.major:
            yield self._folder("cuda_nvcc")
        names = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")
        yield from (Path(os.environ[name]) for name in names if os.environ.get(name))
        if ptxas := system.which("ptxas"):
            yield Path(ptxas).resolve().parent.parent
        yield root / "usr/local/cuda"

    def load(self) -> None:
        """By path: a later request by name then gets these, whatever LD_LIBRARY_PATH says."""
        for file in self.files:
            try:
                ctypes.CDLL(str(file), ctypes.RTLD_LOCAL)
            except OSError as error:
                raise PlatformUnavailable(f"cannot load {file}: {error}") from error

    def loaded_shadows(self) -> list[str]:
        """Other copies that are already in the process. Those win, and nothing undoes it."""
        mapped = set(re.findall(r" (/.*)", system.read(Path("/proc/self/maps"))))
        return [
            f"{other} was loaded first, and shadows {file}"
            for file in self.files
            for other in sorted(mapped)
            if f"{Path(other).name}.".startswith(f"{file.name}.") and _differ(Path(other), file)
        ]

    def search_path_shadows(self) -> list[str]:
        folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
        return [
            f"{other} can shadow {file}: take its folder off LD_LIBRARY_PATH"
            for folder in folders
            for file in self.files
            if _differ(other := Path(folder, file.name), file)
        ]


def _differ(other: Path, file: Path) -> bool:
    return other.exists() and not other.samefile(file)
