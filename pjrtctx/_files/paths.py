"""Opening users' files, and saying what a wrong one is."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

from pjrtctx._files import hub
from pjrtctx._process.atomic import replacing
from pjrtctx._types.errors import ArgumentError, LoadError

MODEL = "the model"
HEAD_BYTES = 4096
MAX_JSON_BYTES = 100 * 2**20

_spared = ContextVar[str | None]("spared", default=None)  # the version of a file

_CONVERT = "which must be converted to ONNX first:"
_TF2ONNX = f"{_CONVERT} `python -m tf2onnx.convert --%s PATH --output model.onnx`"
_SAVED_MODEL = f"a TensorFlow SavedModel, {_TF2ONNX % 'saved-model'}"
_NPY = (
    "a NumPy array without a name, or several in a row as in Equinox's .eqx files. Convert those "
    "with pjrtctx.write_arrays('w.safetensors', eqx.tree_deserialise_leaves(path, model))"
)
_KERAS = f"a Keras model, {_CONVERT} `keras.saving.load_model(path).export('model.onnx', 'onnx')`"
_PYTORCH = (
    f"a PyTorch file, whose pickles are never loaded, and {_CONVERT} build the module, load the "
    "file into it, and call `torch.onnx.export(module, example_inputs, 'model.onnx')`"
)
_PT2 = (
    f"a PyTorch exported program, {_CONVERT} "
    "`torch.onnx.export(torch.export.load(path), f='model.onnx')`"
)

_FOREIGN = (
    (rb"\Z", "empty"),
    (rb"version https://git-lfs", "a Git LFS pointer: fetch the real file with `git lfs pull`"),
    (rb"(?i)\s*<(!doctype|html)", "a web page, as a failed download leaves"),
    (rb"(?s).{5}\0{3}\{\s*\"", "a safetensors file, which holds only weights"),
    (rb"\x93NUMPY", _NPY),
    (rb"(?s)PK\x03\x04.*\.npy", "a NumPy npz archive, which holds only arrays"),
    (rb"(?s)PK\x03\x04.*keras_version", _KERAS),
    (rb"(?s)PK\x03\x04.*(archive_format|serialized_|/data/weights/|/models/model)", _PT2),
    (rb"(?s)PK\x03\x04.*(\.pkl|/data/|/code/)|\x80\x02\x8a\x0al\xfc\x9c", _PYTORCH),
    (rb"PK\x03\x04", "a zip archive: unpack it first"),
    (rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", "an ONNX model"),
    (rb"\x08\x01\x12", _SAVED_MODEL),
    (rb"(?s).{4}TFL3", f"a TensorFlow Lite model, {_TF2ONNX % 'tflite'}"),
    (rb"(?s).{4}ORTM", "in ONNX Runtime's own format: load the ONNX file that it was made from"),
    (rb"\x89HDF", _KERAS),
    (rb"(?s)\x0a.{2,300}\x12\x0bPlaceholder", f"a TensorFlow graph, {_TF2ONNX % 'graphdef'}"),
    (rb"GGUF", "a GGUF model, which is unsupported"),
    (rb"\s*HloModule", "XLA's HLO text, not StableHLO"),
    (rb"(?s)\xff\xfe.\0|\xfe\xff\0", "UTF-16 text: save it as UTF-8"),
    (rb"\x80[\x02-\x05]", "a pickle, which is never loaded"),
    (rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd", "compressed: unpack it first"),
    (rb"(?s).{1,127}\Z", "truncated, or too short to be a model"),
)


def as_path(path: Any, what: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"{what} must be a path, not {type(path).__name__}")
    return Path(os.fsdecode(path))


def to_read(path: Any, what: str) -> Path:
    """Like `as_path`, but downloads a file or a folder that is given as `hf://owner/repo/path`."""
    local = as_path(path, what)
    if local.parts[:1] != ("hf:",):
        return local
    return hub.download(local.parts[1:], is_model=what == MODEL)


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Names the file in what goes wrong, unless one inside it is already named."""
    try:
        yield path
    except LoadError as error:
        if str(error).startswith("cannot load "):
            raise
        raise LoadError(f"cannot load {path}: {error}", error.code) from error.__cause__
    except OSError as error:
        raise LoadError(f"cannot load {path}: {error.strerror or error}") from error


def version_of(path: Path) -> str:
    """Returns a text that is the same by any path to a file, and differs after any change to it."""
    s = path.stat()
    return f"{s.st_dev} {s.st_ino or path.resolve()} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}"


@contextmanager
def sparing(output: Path | None) -> Iterator[None]:
    """Refuses to read the file that is to be replaced, even where only another file names it."""
    token = _spared.set(version_of(output) if output and output.is_file() else None)
    try:
        yield
    finally:
        _spared.reset(token)


def _require_unspared(path: Path) -> None:
    if (version := _spared.get()) and version == version_of(path):
        raise ArgumentError(f"the output would replace {path}, which the command reads")


def reopener(path: Path) -> Callable[[], AbstractContextManager[BinaryIO]]:
    """Returns a function that opens the file later in a load, and refuses it if it has changed."""
    path, version = path.absolute(), version_of(path)
    _require_unspared(path)

    @contextmanager
    def opened() -> Iterator[BinaryIO]:
        with path.open("rb") as file:
            yield file
        if version_of(path) != version:
            raise LoadError("it changed while the model was loading")

    return opened


def inside(folder: Path, name: str) -> Path:
    """For a name that comes from a file. Links are followed: Hugging Face's folders are links."""
    as_on_windows = PureWindowsPath(name)  # which takes both kinds of slash
    if as_on_windows.anchor or ".." in as_on_windows.parts or not name.isprintable():
        raise LoadError(f"it names {name!r}, which is not a file inside its folder")
    hub.fetch_beside(folder, name)
    return folder / name


def read_json(path: Path) -> Any:
    with reading(path):
        head = read_head(path)
        _require_unspared(path)
        if path.stat().st_size > MAX_JSON_BYTES:
            raise LoadError(f"it is larger than {MAX_JSON_BYTES >> 20} MiB")
        try:
            return json.loads(path.read_bytes())
        except RecursionError:
            raise LoadError("it is nested too deeply") from None
        except ValueError as error:
            cause = f"truncated or damaged JSON: {error}" if b"{" in head else foreign(head)
            raise LoadError(f"it is {cause}") from None


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    try:
        with replacing(path.resolve()) as file:
            yield file
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror or error}") from error


def read_head(path: Path) -> bytes:
    if "\0" in str(path) or (path.exists() and not path.is_file() and not path.is_dir()):
        raise LoadError("it is not a regular file")
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def foreign(head: bytes) -> str:
    """What a file that begins like this is, to follow "it is"."""
    matches = (kind for pattern, kind in _FOREIGN if re.match(pattern, head))
    return next(matches, f"in an unknown format, which begins with {head[:12]!r}")


def foreign_folder(folder: Path) -> str:
    if (folder / "saved_model.pb").exists():
        return _SAVED_MODEL
    listed = ", ".join(sorted(each.name for each in folder.iterdir())[:8])
    return f"a folder, but not torch_xla's; name the model's file in it ({listed or 'it is empty'})"
