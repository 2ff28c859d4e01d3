"""A folder of checksummed entries. Whatever goes wrong with it counts as a miss."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from pjrtctx._kernels import _native
from pjrtctx._process import records
from pjrtctx._process.atomic import PARTIAL, replacing
from pjrtctx._targets.system import file_identity, installed, logger
from pjrtctx._types.errors import ArgumentError

MAX_BYTES = 4 * 2**30
ORPHAN_SECONDS = 600  # after which a partly written file has no writer
ENTRY = ".pjrtctx-entry"  # nothing else in the folder is touched, but for partial files
DIGEST_BYTES = 32


class Cache:
    def __init__(self, choice: Any) -> None:
        if not isinstance(choice, bool | str | os.PathLike) or "\0" in str(choice):
            raise ArgumentError(f"cache must be a folder, True or False, not {choice!r}")
        if choice is True:
            choice = os.environ.get("PJRTCTX_CACHE_DIR") or True
        self.is_named = not isinstance(choice, bool)
        self._choice = choice if isinstance(choice, bool) else Path(choice).expanduser().absolute()

    @staticmethod
    def key(kind: str, parts: Mapping[str, str]) -> str:
        """No entry is served to another build of pjrtctx, or of jax, jaxlib or onnx."""
        named = records.encode({**parts, "passes": _own_identity()})
        return f"{kind}-{digest(named.encode()).hex()}"

    @cached_property
    def folder(self) -> Path | None:
        if self._choice is False:
            return None
        if self._choice is True:
            import platformdirs

            self._choice = platformdirs.user_cache_path("pjrtctx")
        folder: Path = self._choice
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.stat()
        except OSError as error:
            logger.info("there is no cache: %s", error)
            return None
        # Entries hold native code, so nobody else may be able to plant one.
        if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            logger.warning("not using the cache in %s, which others can write to", folder)
            return None
        return folder

    def get(self, key: str) -> bytes | None:
        if self.folder is None:
            return None
        path = self.folder / f"{key}{ENTRY}"
        with suppress(OSError):
            with path.open("rb") as file:
                checksum, payload = file.read(DIGEST_BYTES), file.read()
            if checksum == digest(key.encode(), payload):
                with suppress(OSError):
                    os.utime(path)  # eviction goes by last use
                return payload
            logger.info("removing the damaged cache entry %s", path)
            path.unlink()
        return None

    def put(self, key: str, *pieces: bytes) -> None:
        if self.folder is None or sum(map(len, pieces)) > MAX_BYTES:
            return
        try:
            with replacing(self.folder / f"{key}{ENTRY}", mode=0o600) as file:
                file.writelines((digest(key.encode(), *pieces), *pieces))
        except OSError as error:
            logger.info("cannot write to the cache: %s", error)
        _evict(self.folder)

    def entries(self) -> dict[str, int]:
        """Each entry's name and bytes, the most recently used first."""
        files = _files(self.folder) if self.folder else []
        return {path.stem: size for _, size, path in files if path.suffix == ENTRY}

    def clear(self) -> None:
        for _, _, path in _files(self.folder) if self.folder else []:
            with suppress(OSError):
                path.unlink()

    def remember(self, key: str, work_out: Callable[[], bytes]) -> bytes:
        if (payload := self.get(key)) is None:
            self.put(key, payload := work_out())
        return payload


def digest(*pieces: bytes) -> bytes:
    import hashlib  # which loads OpenSSL

    running = hashlib.sha256()
    for piece in pieces:
        running.update(piece)
    return running.digest()


def own_files() -> list[Path]:
    return sorted(Path(__file__).parent.parent.rglob("*.py"))


@cache
def _own_identity() -> str:
    libraries = "jax/version.py", "jaxlib/version.py", "onnx/__init__.py"
    files = [*own_files(), Path(_native.__file__), *chain(*map(installed, libraries))]
    return digest(*(file_identity(file).encode() for file in files)).hex()


def _files(folder: Path) -> list[tuple[float, int, Path]]:
    files = []
    for path in folder.glob("*.pjrtctx-*"):
        with suppress(OSError):
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    return sorted(files, reverse=True)


def _evict(folder: Path) -> None:
    total = 0
    for used, size, path in _files(folder):
        total += size if path.suffix == ENTRY else 0
        orphan = path.suffix == PARTIAL and used < time.time() - ORPHAN_SECONDS
        if orphan or (path.suffix == ENTRY and total > MAX_BYTES):
            with suppress(OSError):
                path.unlink()
