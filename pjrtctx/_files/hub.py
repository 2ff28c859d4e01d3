"""Paths of the form `hf://owner/repo/path`, for files and folders on the Hugging Face Hub."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pjrtctx._types.errors import LoadError

# Of a folder, only these are wanted. A repository often has the same weights in several formats.
IN_A_FOLDER = ("*.safetensors", "*.safetensors.index.json", "functions/*", "data/*", "constants/*")

# The library's own parser needs its version 1, with which transformers 4 cannot be installed.
_ADDRESS = re.compile(
    r"((?P<kind>model|dataset|space)s/(?=[^/]+/))?(?P<repository>[^/]+/[^/@]+)"
    r"(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?(/(?P<name>.+))?"
)

_remote_folders: dict[Path, Sequence[str]] = {}


def download(parts: Sequence[str]) -> Path:
    """Returns the path in the Hub's cache. The repository may end in `@revision`."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    address = "hf://" + "/".join(parts)
    if not (found := _ADDRESS.fullmatch("/".join(parts))) or ".." in parts:
        raise LoadError(f"cannot load {address}: it must have the form hf://owner/repo/path")
    kind, repository, name = found["kind"] or "model", found["repository"], found["name"] or ""
    where: dict[str, Any] = {"repo_type": kind, "revision": unquote(found["revision"] or "main")}
    try:
        with suppress(EntryNotFoundError):  # then it may be a folder
            if name:
                file = Path(huggingface_hub.hf_hub_download(repository, name, **where))
                commit = file.parents[name.count("/")].name
                pinned = f"{kind}s/{repository}@{commit}"
                _remote_folders[file.parent] = [*pinned.split("/"), *name.split("/")[:-1]]
                return file
        patterns = [f"{name}/{each}".lstrip("/") for each in IN_A_FOLDER]
        folder = Path(
            huggingface_hub.snapshot_download(repository, allow_patterns=patterns, **where), name
        )
        if not folder.exists():
            raise FileNotFoundError(
                "the repository has no such file, and no weights in such a folder"
            )
        return folder
    except Exception as error:  # the library, its HTTP client and the disk each have their own
        raise LoadError(f"cannot load {address}: {error}") from error


def fetch_beside(folder: Path, name: str) -> None:
    """Downloads a file that another one names, if `folder` is where `download` put that other."""
    if (parts := _remote_folders.get(folder)) and not (folder / name).exists():
        download([*parts, *Path(name).parts])
