"""Tells the builds of a library apart by content, so that a copy counts as the same build."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from pjrtctx._runtime.cache import digest
from pjrtctx._targets import system

HEAD_BYTES = 2**20  # which hold the linker's build id


def of_plugin(path: Path) -> str:
    """Reads the whole file only if its wheel has no record of it."""
    return _of_plugin(path, system.file_identity(path))


def of_library(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        return f"{path.stat().st_size} {digest(file.read(HEAD_BYTES)).hex()}"
    return path.name


@lru_cache
def _of_plugin(path: Path, version: str) -> str:
    import hashlib

    if recorded := _recorded_hash(path):
        return f"{recorded} {of_library(path)}"
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return path.name


def _recorded_hash(path: Path) -> str:
    for folder in filter(path.is_relative_to, system.import_folders()):
        name = path.relative_to(folder).as_posix()
        wheels = (x for x in folder.glob("*.dist-info") if "pjrt" in x.name or x.name[:3] == "lib")
        for line in (x for wheel in wheels for x in system.read(wheel / "RECORD").splitlines()):
            if line.startswith(f"{name},sha"):
                return line.split(",")[1]
    return ""
