"""torchax writes a `jax.export` file of `func(weights, ([*inputs],))`."""

from dataclasses import replace

from pjrtctx._formats.model_file import ModelFile
from pjrtctx._types.signature import Leaf


def refine(file: ModelFile) -> ModelFile:
    """Lets callers of such a file pass the inputs as the module's `forward` took them."""
    match file.args:
        case (list() | dict(), tuple([list(inputs)])) if not file.kwargs:
            if all(isinstance(each, Leaf) for each in inputs):
                return replace(file, format="torchax", gathers_inputs=True)
    return file
