"""Looking at a context's cache, and emptying it."""

from typing import Any

from pjrtctx._context.context import Context
from pjrtctx._runtime.cache import MAX_BYTES


def cache_info(ctx: Context) -> dict[str, Any]:
    """Returns the report that `pjrtctx cache --json` prints.

    It has the cache's `folder`, or None if there is no cache, its size in `bytes`, and its
    `entries`, the most recently used first.
    """
    entries = ctx._cache.entries()
    return {
        "folder": ctx._cache.folder and str(ctx._cache.folder),
        "bytes": sum(entries.values()),
        "limit_bytes": MAX_BYTES,
        "count": len(entries),
        "entries": [{"name": name, "bytes": size} for name, size in entries.items()],
    }


def clear_cache(ctx: Context) -> None:
    """Removes every entry of the context's cache. Other files in the cache's folder stay."""
    ctx._cache.clear()
