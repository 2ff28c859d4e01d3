"""A folder of checksummed entries. Whatever goes wrong with it counts as a miss."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pjrtctx._kernels import _native
from pjrtctx._process import records, turns
from pjrtctx._process.atomic import PARTIAL, replacing
from pjrtctx._targets.system import installed_version, logger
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
        """No entry is served to another build of pjrtctx, or other versions of its libraries."""
        named = records.encode({**parts, "passes": _own_identity()})
        return f"{kind}-{digest(named.encode()).hex()}"

    @cached_property
    def place(self) -> Path | None:
        """Where the cache would be, whether or not it can be used."""
        if self._choice is True:
            import platformdirs

            return platformdirs.user_cache_path("pjrtctx")
        return self._choice or None

    @cached_property
    def refusal(self) -> str:
        """Why the cache is not in use, if it is not."""
        if (folder := self.place) is None:
            return "it is turned off"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.stat()
        except OSError as error:
            logger.info("there is no cache: %s", error)
            return f"its folder cannot be made: {error.strerror}"
        # Entries hold native code, so nobody else may be able to plant one.
        if hasattr(os, "geteuid") and (
            status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022
        ):
            reason = "others can write to it"
        elif not _is_readable(folder):
            reason = "this user cannot read it, until its owner runs `chmod -R a+rX` on it"
        else:
            return ""
        logger.warning("not using the cache in %s, because %s", folder, reason)
        return reason

    @property
    def folder(self) -> Path | None:
        return None if self.refusal else self.place

    @property
    def is_read_only(self) -> bool:
        return self.folder is not None and not os.access(self.folder, os.W_OK)

    def get(self, key: str) -> bytes | None:
        if self.folder is None:
            return None
        path = self.folder / _file_name(key)
        if not all(_libraries()):  # it cannot compile, so it takes what any of them has compiled
            path = next(self.folder.glob(f"{key}-*{ENTRY}"), path)
        try:
            with path.open("rb") as file:
                checksum, payload = file.read(DIGEST_BYTES), file.read()
            if checksum == digest(key.encode(), payload):
                with suppress(OSError):
                    os.utime(path)  # eviction goes by last use
                return payload
            logger.info("removing the damaged cache entry %s", path)
            path.unlink()
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                logger.info("cannot use an entry of the cache: %s", error)
        return None

    def put(self, key: str, *pieces: bytes) -> None:
        if self.folder is None or self.is_read_only or sum(map(len, pieces)) > MAX_BYTES:
            return
        try:
            status = self.folder.stat()
            readers = status.st_mode & 0o044 if status.st_uid == 0 else 0  # only root's is shared
            with replacing(self.folder / _file_name(key), mode=0o600 | readers) as file:
                file.writelines((digest(key.encode(), *pieces), *pieces))
        except OSError as error:
            logger.info("cannot write to the cache: %s", error)
        _evict(self.folder)

    def turn(self, key: str, waits: bool = True) -> AbstractContextManager[bool]:
        """Lets the processes that share the cache work on `key` one at a time.

        It gives whether this process had its turn at once.
        """
        if self.folder is None:
            return nullcontext(True)
        return turns.turn(self.folder / f"{key}{PARTIAL}", ORPHAN_SECONDS if waits else 0)

    def entries(self) -> dict[str, int]:
        """Each entry's name and bytes, the most recently used first."""
        files = _files(self.folder) if self.folder else []
        return {path.stem: size for _, size, path in files if path.suffix == ENTRY}

    def clear(self) -> None:
        if self.is_read_only:
            raise ArgumentError(
                f"cannot clear the cache, since this user cannot write to {self.place}"
            )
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


def _is_readable(folder: Path) -> bool:
    if not os.access(folder, os.R_OK | os.X_OK):
        return False
    return os.access(folder, os.W_OK) or all(
        os.access(x, os.R_OK) for x in folder.glob(f"*{ENTRY}")
    )


def _file_name(key: str) -> str:
    return f"{key}-{digest(repr(_libraries()).encode()).hex()[:16]}{ENTRY}"


@cache
def _libraries() -> tuple[str, ...]:
    return tuple(map(installed_version, ("jax", "jaxlib", "onnx")))


@cache
def own_source() -> bytes:
    """Returns a digest of our Python files. It is the same wherever they are installed."""
    files = sorted((package := Path(__file__).parent.parent).rglob("*.py"), key=str)
    names = [str(file).removeprefix(str(package)) for file in files]
    return digest(repr(names).encode(), *(file.read_bytes() for file in files))


@cache
def _own_identity() -> str:
    return digest(own_source(), Path(_native.__file__).read_bytes()).hex()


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
