"""Files that a failure leaves no half of, and that spoil no old one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".pjrtctx-partial"


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    partial = path.with_name(f"{path.name[:100]}-{os.urandom(8).hex()}{PARTIAL}")
    try:
        partial.touch(mode, exist_ok=False)
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def scratch_file() -> BinaryIO:
    """Returns a small file without a name. On Linux it needs no folder that can be written to."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("pjrtctx"), "w+b")
    import tempfile

    return tempfile.TemporaryFile()
