"""Read-only looks at the machine. Nothing here is slow."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger("pjrtctx")


def read(path: str | Path) -> str:
    """A small file's text; empty if it cannot be read."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.read().decode(errors="replace").strip()
    return ""


def file_identity(path: Path) -> str:
    """Changes when the file is replaced or edited. Hashing a plugin would take a second."""
    with suppress(OSError):
        status = path.stat()
        return f"{os.fsencode(path)!r} {status.st_size} {status.st_mtime_ns} {status.st_ino}"
    return f"{os.fsencode(path)!r}"


def numbered(folder: Path, prefix: str) -> list[Path]:
    """Such as /dev/neuron0 and /dev/neuron1. A glob would first compile its pattern."""
    with suppress(OSError):
        names = (name for name in os.listdir(folder) if name.startswith(prefix))  # noqa: PTH208
        return [folder / name for name in sorted(names) if name[len(prefix) :].isdecimal()]
    return []


def open_files() -> list[str]:
    """Returns the paths of the files that this process has open."""
    return [os.path.realpath(link) for link in Path("/proc/self/fd").glob("*")]


def can_open(device_file: Path) -> bool:
    return os.access(device_file, os.R_OK | os.W_OK)


def which(program: str) -> str | None:
    import shutil  # which imports three compressors

    return shutil.which(program)


def import_folders() -> list[Path]:
    return [Path(folder).absolute() for folder in dict.fromkeys(sys.path)]


def installed(relative: str) -> list[Path]:
    """Files of installed wheels. Importing their packages would import jax, or set variables."""
    return [folder / relative for folder in import_folders() if os.path.exists(folder / relative)]  # noqa: PTH110


def installed_version(distribution: str) -> str:
    """Read from the name of its metadata folder; empty if it is not installed."""
    pattern = f"{distribution}-*.dist-info"
    found = (path for folder in import_folders() for path in folder.glob(pattern))
    return next((path.stem.partition("-")[2] for path in found), "")


def wsl_vendor_hint() -> str:
    """`/dev/dxg` serves any vendor, but torch's version ends in such as +cu130 or +rocm7.1."""
    return installed_version("torch").partition("+")[2]


def plugin_log_level() -> str:
    """XLA logs as errors what it also returns to us, so it is silent unless we log INFO."""
    level = logger.getEffectiveLevel()
    return "0" if level <= logging.DEBUG else "1" if level <= logging.INFO else "3"
