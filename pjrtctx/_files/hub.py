"""Paths of the form `hf://owner/repo/path`, for files and folders on the Hugging Face Hub."""

import re
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

from pjrtctx._types.errors import LoadError

# How the weights in a folder may be named, the best first.
WEIGHTS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "*.safetensors.index.json",
    "*.safetensors",
)
MOST_LISTED = 12
_TORCH_XLA = "functions", "data", "constants"
_UNREADABLE = re.compile(r".*\.(ckpt|gguf|h5|msgpack|pt|pth|tflite)|pytorch_model.*\.bin")

# The library's own parser needs its version 1, with which transformers 4 cannot be installed.
_ADDRESS = re.compile(
    r"((?P<kind>model|dataset|space)s/(?=[^/]+/))?(?P<repository>[^/]+/[^/@]+)"
    r"(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?(/(?P<name>.+))?"
)

_remote_folders: dict[Path, Sequence[str]] = {}


def download(parts: Sequence[str], is_model: bool = False) -> Path:
    """Returns the path in the Hub's cache. The repository may end in `@revision`."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    address = "hf://" + "/".join(parts)
    if not (found := _ADDRESS.fullmatch("/".join(parts))) or ".." in parts:
        raise LoadError(f"cannot load {address}: it must have the form hf://owner/repo/path")
    kind, revision = found["kind"] or "model", unquote(found["revision"] or "main")
    repository = _Repository(found["repository"], kind, revision)
    try:
        return repository.get(found["name"] or "", is_model)
    except LocalEntryNotFoundError as error:
        reason = "it is not cached on this machine, and the Hub cannot be reached"
        raise LoadError(f"cannot load {address}: {reason}") from error
    except Exception as error:  # the library, its HTTP client and the disk each have their own
        raise LoadError(f"cannot load {address}: {error}") from error


def is_absent(folder: Path, name: str) -> bool:
    """Returns whether `fetch_beside` would download something."""
    return folder in _remote_folders and not (folder / name).exists()


def fetch_beside(folder: Path, name: str) -> None:
    """Downloads a file that another one names, if `folder` is where `download` put that other."""
    if is_absent(folder, name):
        download([*_remote_folders[folder], *Path(name).parts])


class _Repository:
    def __init__(self, name: str, kind: str, revision: str) -> None:
        self._name, self._kind, self._revision = name, kind, revision
        self._where: Any = {"repo_type": kind, "revision": revision}
        self._is_offline = False

    def get(self, name: str, is_model: bool) -> Path:
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        path = PurePosixPath(name)
        if _UNREADABLE.fullmatch(path.name) or (is_model and path.suffix == ".safetensors"):
            advice = self._advice(self._files()) if is_model else "Weights load from safetensors"
            raise LoadError(f"pjrtctx cannot run such a file, so it was not downloaded. {advice}")
        with suppress(EntryNotFoundError):  # then it may be a folder
            if name and (file := self._file(path)).is_file():
                return file
        inside = [each for each in self._files() if each.is_relative_to(path)]
        wanted = _program(path, inside) if is_model else _weights(path, inside)
        has_choice = is_model and any(each.suffix == ".onnx" for each in inside)
        if not wanted and not has_choice and self._is_offline:
            raise LocalEntryNotFoundError("it is not cached")
        if not inside:
            raise FileNotFoundError("the repository has no such file or folder")
        if not wanted:
            lack = "it is a folder with no safetensors file"
            raise LoadError(f"it is a folder. {self._advice(inside)}" if is_model else lack)
        with ThreadPoolExecutor() as pool:
            first, *_ = pool.map(self._file, wanted)
        return first.parents[len(wanted[0].relative_to(path).parts) - 1]

    def _file(self, path: PurePosixPath) -> Path:
        import huggingface_hub

        file = Path(huggingface_hub.hf_hub_download(self._name, str(path), **self._where))
        pinned = f"{self._kind}s/{self._name}@{file.parents[len(path.parts) - 1].name}"
        _remote_folders[file.parent] = [*pinned.split("/"), *path.parts[:-1]]
        return file

    def _files(self) -> list[PurePosixPath]:
        """Lists the repository, or what is cached of it if the Hub cannot be reached."""
        import huggingface_hub
        from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

        try:
            about: Any = huggingface_hub.repo_info(self._name, **self._where)
            return sorted(PurePosixPath(each.rfilename) for each in about.siblings or ())
        except (RepositoryNotFoundError, RevisionNotFoundError):
            raise
        except Exception:
            self._is_offline = True
        cached = Path(
            huggingface_hub.snapshot_download(self._name, local_files_only=True, **self._where)
        )
        files = (each.relative_to(cached) for each in cached.rglob("*") if each.is_file())
        return sorted(PurePosixPath(each.as_posix()) for each in files)

    def _advice(self, files: Sequence[PurePosixPath]) -> str:
        kind = f"{self._kind}s/" * (self._kind != "model")
        revision = f"@{quote(self._revision, safe='')}" * (self._revision != "main")
        names = [f"hf://{kind}{self._name}{revision}/{x}" for x in files if x.suffix == ".onnx"]
        if not names:
            command = shlex.join(["optimum-cli", "export", "onnx", "--model", self._name, "folder"])
            return f"It has no ONNX file. Make one with `{command}`, which is in optimum-onnx"
        more = [f"and {len(names) - MOST_LISTED} more"] * (len(names) > MOST_LISTED)
        return "\n  ".join(["Name one of its ONNX files:", *names[:MOST_LISTED], *more])


def _program(folder: PurePosixPath, files: Sequence[PurePosixPath]) -> list[PurePosixPath]:
    """Only torch_xla saves a model as a folder."""
    if not any(each.parent == folder / "functions" and each.suffix == ".meta" for each in files):
        return []
    return [each for each in files if each.relative_to(folder).parts[0] in _TORCH_XLA]


def _weights(folder: PurePosixPath, files: Sequence[PurePosixPath]) -> list[PurePosixPath]:
    """Returns the one file to start from. An index's shards are fetched as it names them."""
    here = [each for each in files if each.parent == folder]
    found = next(filter(None, ([x for x in here if x.match(each)] for each in WEIGHTS)), [])
    if len(found) > 1:
        raise LoadError(f"it has no index, so name one of {', '.join(x.name for x in found[:5])}")
    return found
