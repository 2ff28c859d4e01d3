"""Looking at a context's cache, and emptying it."""

from typing import Any

from pjrtctx._context.context import Context
from pjrtctx._runtime.cache import MAX_BYTES


def cache_info(ctx: Context) -> dict[str, Any]:
    """Returns the report that `pjrtctx cache --json` prints.

    It has the cache's `folder`, or None if there is no cache, its `status`, its size in `bytes`,
    and its `entries`, the most recently used first.
    """
    entries = ctx._cache.entries()
    return {
        "folder": ctx._cache.folder and str(ctx._cache.folder),
        "status": status(ctx)["status"],
        "bytes": sum(entries.values()),
        "limit_bytes": MAX_BYTES,
        "count": len(entries),
        "entries": [{"name": name, "bytes": size} for name, size in entries.items()],
    }


def status(ctx: Context) -> dict[str, Any]:
    cache = ctx._cache
    words = "in use, read-only" if cache.is_read_only else "in use"
    return {
        "folder": cache.place and str(cache.place),
        "in_use": not cache.refusal,
        "status": f"not in use, because {cache.refusal}" if cache.refusal else words,
    }


def clear_cache(ctx: Context) -> None:
    """Removes every entry of the context's cache. Other files in the cache's folder stay.

    Raises:
        ArgumentError: The cache is read-only.
    """
    ctx._cache.clear()
