"""Paths of the form `hf://owner/repo/path`, for files and folders on the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from pjrtctx._types.errors import LoadError

# Of a folder, only these are wanted. A repository often has the same weights in several formats.
IN_A_FOLDER = ("*.safetensors", "*.safetensors.index.json", "functions/*", "data/*", "constants/*")

_remote_folders: dict[Path, Sequence[str]] = {}


def download(parts: Sequence[str]) -> Path:
    """Returns the path in the Hub's cache. The repository may end in `@revision`."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    address, name = "hf://" + "/".join(parts), "/".join(parts[2:])
    if len(parts) < 2 or ".." in parts:
        raise LoadError(f"cannot load {address}: it must have the form hf://owner/repo/path")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    try:
        try:
            if name:
                file = Path(
                    huggingface_hub.hf_hub_download(repository, name, revision=revision or None)
                )
                _remote_folders[file.parent] = parts[:-1]
                return file
        except EntryNotFoundError:
            if Path(name).suffix:
                raise
        patterns = [f"{name}/{each}".lstrip("/") for each in IN_A_FOLDER]
        root = huggingface_hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=patterns
        )
        return Path(root, name)
    except Exception as error:  # the library, its HTTP client and the disk each have their own
        raise LoadError(f"cannot load {address}: {error}") from error


def fetch_beside(folder: Path, name: str) -> None:
    """Downloads a file that another one names, if `folder` is where `download` put that other."""
    if (parts := _remote_folders.get(folder)) and not (folder / name).exists():
        download([*parts, *Path(name).parts])
