"""Where weights come from. A tensor is described first, and read only if it is used."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pjrtctx._files.paths import foreign, read_head, reading, to_read
from pjrtctx._types.errors import LoadError
from pjrtctx._types.pytree import named_values, open_node
from pjrtctx._types.tree import dotted, leaves
from pjrtctx._weights.checkpoints import npy, safetensors
from pjrtctx._weights.tensor import Checkpoint, in_memory

MAX_TENSORS = 1_000_000


def open_checkpoint(source: Any) -> Checkpoint:
    if isinstance(source, list | tuple) and not any(open_node(v) for _, v in leaves(source)):
        source = {f"arr_{index}": value for index, (_, value) in enumerate(leaves(source))}
    if not isinstance(source, str | os.PathLike) and open_node(source):
        # A namedtuple's fields go by their numbers too, which is how jax.export lists them.
        numbered = list(leaves(source)) if isinstance(source, Mapping) else []
        named = {dotted(*path): value for path, value in numbered}
        if len(named) != len(numbered):
            raise LoadError("two of the weights have the same dotted name")
        named |= named_values(source)
        return {name: partial(in_memory, name, value) for name, value in named.items()}
    with reading(to_read(source, "weights that are not a dict or a list")) as path:
        opened = _open_path(path)
        if len(opened) > MAX_TENSORS:
            raise LoadError(f"it has more than {MAX_TENSORS} tensors")
        return opened


def positions(checkpoint: Checkpoint) -> list[str]:
    """The names in order, if they are those that `np.savez` gives a sequence."""
    names = [f"arr_{index}" for index in range(len(checkpoint))]
    return names if all(name in checkpoint for name in names) else []


def _open_path(path: Path) -> Checkpoint:
    if path.is_dir():
        return safetensors.open_folder(path)
    head = read_head(path)
    if safetensors.recognizes(head):
        return safetensors.open_file(path)
    if safetensors.recognizes_index(head):
        return safetensors.open_index(path)
    if npy.recognizes_archive(head):
        return npy.open_archive(path)
    raise LoadError(f"it is {foreign(head)}. Weights load from safetensors and npz files")
