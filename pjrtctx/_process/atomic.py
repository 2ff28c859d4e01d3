"""Writing a file so that a failure leaves no half of it, and spoils no old one."""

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
