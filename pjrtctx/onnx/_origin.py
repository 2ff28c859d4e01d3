"""Where a session's model comes from, in a form that can go to another process."""

import os
from pathlib import Path
from typing import Any, NamedTuple, cast

from pjrtctx import _formats
from pjrtctx._files import paths
from pjrtctx._formats import bundle, onnx
from pjrtctx._formats.model_file import ModelFile, Request
from pjrtctx._formats.onnx import variants
from pjrtctx._formats.onnx.source import OnnxSource
from pjrtctx._model.binding import Binding
from pjrtctx._runtime.cache import digest
from pjrtctx._types.dtypes import Array
from pjrtctx._types.errors import Error, LoadError
from pjrtctx._weights.tensor import Tensor

MOST_INSIDE_BYTES = 2**31 - 2**27  # of weights, since protobuf holds no more than 2 GiB


class Reference(NamedTuple):
    """A file, which must still hold the same model when it is opened again."""

    address: str
    places: str  # of its tensors, which spare the same machine from comparing their contents
    contents: str


class Contents(NamedTuple):
    skeleton: bytes
    tensors: list[Array]


def read(model: Any, request: Request) -> tuple[Path, ModelFile]:
    if isinstance(model, Contents):
        tensors = [Tensor(each.shape, each.dtype, each) for each in model.tensors]
        return Path("the pickled model"), onnx.interpret(model.skeleton, tensors)
    if isinstance(model, bytes):
        with paths.reading(path := Path("the given bytes")):
            if model.startswith(bundle.MAGIC):
                raise LoadError("they are a bundle, which opens only by its path")
            return path, onnx.from_bytes(model, request)
    path = paths.to_read(model.address if isinstance(model, Reference) else model, paths.MODEL)
    file = _formats.read(path, request)
    with paths.reading(path):
        if not isinstance(file.source, OnnxSource):
            raise LoadError("it is not an ONNX model")
        is_moved = isinstance(model, Reference) and _places(file) != model.places
        if is_moved and _contents(file) != model.contents:
            raise LoadError("it is not the model that the session was pickled with")
    return path, file


def to_pickle(binding: Binding, address: str | None, request: Request, known: Any) -> Any:
    """Returns a reference if the file still holds the session's model, and else the model itself.

    `known` is an earlier result, which saves reading the file's weights again.
    """
    try:
        if address and (places := _places(read(address, request)[1])) == _places(binding.file):
            is_known = isinstance(known, Reference) and known.places == places
            return known if is_known else Reference(address, places, _contents(binding.file))
    except Error:  # such as a file that has been deleted
        pass
    tensors = [weight.declared().read() for weight in binding.weights.values()]
    return Contents(binding.file.source.portable(), tensors)


def address_of(model: Any) -> str | None:
    if isinstance(model, bytes | Contents):
        return None
    given = model.address if isinstance(model, Reference) else os.fsdecode(model)
    return given if given.startswith("hf:") else str(Path(given).absolute())


def write_copy(binding: Binding, path: Any) -> None:
    from onnx import save_model

    tensors = [weight.declared() for weight in binding.weights.values()]
    whole = variants.whole(cast(OnnxSource, binding.file.source).skeleton, tensors)
    is_large = sum(each.nbytes for each in tensors) > MOST_INSIDE_BYTES
    save_model(whole, path, "protobuf", save_as_external_data=is_large)


def _places(file: ModelFile) -> str:
    places = repr([tensor.place for tensor in file.constants.values()])
    return digest(file.source.digest.encode(), places.encode()).hex()


def _contents(file: ModelFile) -> str:
    each = (digest(tensor.read().tobytes()) for tensor in file.constants.values())
    return digest(file.source.digest.encode(), *each).hex()
