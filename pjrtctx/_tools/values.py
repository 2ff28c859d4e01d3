"""A model's inputs and outputs as flat, named arrays: from files, from a seed, and to files."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from pjrtctx._files.paths import as_path, read_head, reading, to_read, writing
from pjrtctx._model import symbols
from pjrtctx._model.model import Model
from pjrtctx._runtime import arguments
from pjrtctx._types.dtypes import BY_DTYPE, Array
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.pytree import named_values, open_node
from pjrtctx._types.spec import TensorSpec
from pjrtctx._types.tree import leaves
from pjrtctx._weights.checkpoints import npy, open_checkpoint, safetensors
from pjrtctx._weights.matching import typed_as


def named(arrays: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(arrays, Mapping):
        raise ArgumentError(f"arrays must come in a dict by name, not a {type(arrays).__name__}")
    return arrays


def read_arrays(
    path: str | os.PathLike[str], specs: Sequence[TensorSpec] | None = None, prefix: str = ""
) -> dict[str, Array]:
    """Reads the arrays of an npy, npz or safetensors file.

    Args:
        path: The file.
        specs: The arrays that are wanted, such as `model.inputs`. Entries are matched by name, or
            in order if no name matches. Without `specs`, every entry is read under its own name,
            and a model takes the result in place of the nested value that was written.
        prefix: When entries go in order, those named with this and a number are used, if any are.

    Raises:
        LoadError: The file cannot be read.
        ArgumentError: It has more arrays than `specs`, and their names do not match.
    """
    with reading(file := to_read(path, "the arrays")):
        is_single = not file.is_dir() and read_head(file).startswith(npy_format.MAGIC_PREFIX)
    entries = {"": lambda: npy.describe_file(file)} if is_single else open_checkpoint(file)
    if specs is None:
        return {name: describe().read() for name, describe in entries.items()}
    pairs = [(spec, spec.name) for spec in specs if spec.name in entries]
    if not pairs:
        numbered = [name for name in entries if re.fullmatch(rf"{re.escape(prefix)}\d+", name)]
        names = sorted(numbered, key=lambda name: (len(name), name)) or list(entries)
        if len(names) > len(specs):
            wanted = ", ".join(spec.name for spec in specs) or "none"
            raise ArgumentError(f"{file} has {len(names)} arrays, and the ones needed are {wanted}")
        pairs = list(zip(specs, names, strict=False))
    return {spec.name: typed_as(entries[name](), spec).read() for spec, name in pairs}


def write_arrays(path: str | os.PathLike[str], arrays: Any) -> None:
    """Writes arrays in the format that the file's extension names.

    Args:
        path: A name that ends in `.safetensors`, or in `.npy` for one array. Any other gets an npz
            file. NumPy reads bfloat16 and its kin from those after `import ml_dtypes`.
        arrays: Arrays or Buffers in any nested value, such as a dict, an optimiser's state or a
            module. Each is named by its dotted key path.

    Raises:
        ArgumentError: The format cannot hold these arrays, or the file cannot be written.
    """
    destination, values = as_path(path, "the output"), named_values(arrays)
    if (suffix := destination.suffix.lower()) != ".npy" and open_node(arrays) is None:
        raise ArgumentError(f"arrays must come in a dict by name, not a {type(arrays).__name__}")
    write = {".safetensors": safetensors.write, ".npy": npy.write}.get(suffix, npy.write_archive)
    with writing(destination) as file:
        write(file, {name: arguments.host_array(value, name) for name, value in values.items()})


def from_literal(value: Any, spec: TensorSpec) -> Array:
    """A number, or nested lists of them, as the dtype of `spec` if each fits it."""
    items, scalar = np.array(value, object), spec._replace(shape=())
    converted = [arguments.on_host(item, scalar, f"input {spec.name!r}") for item in items.flat]
    return np.array(converted, spec.dtype).reshape(items.shape)


def sample_inputs(
    model: Model,
    given: Mapping[str, Any] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Makes up inputs for `run_flat`: normally distributed floats, and integers that are 0 or 1.

    Args:
        model: The model that will take them.
        given: The inputs that you already have, by name. They are returned as they are.
        dims: A size for each symbolic dimension that `given` does not settle.
        seed: The seed of the random values.

    Returns:
        An array for each name in `model.inputs`.

    Raises:
        ArgumentError: A symbolic dimension is unknown, or has no size.
    """
    if type(seed) is not int or seed < 0:
        raise ArgumentError(f"the seed must be a natural number, not {seed!r}")
    given, random = named({} if given is None else given), np.random.default_rng(seed)
    known = {
        str(size): actual
        for spec in model.inputs
        if spec.name in given
        for size, actual in zip(spec.shape, np.shape(given[spec.name]), strict=False)
        if symbols.names_in(size) == [size]
    } | dict(dims or {})
    if unknown := known.keys() - symbols.variables(model.inputs):
        raise ArgumentError(f"the model has no symbolic size {', '.join(sorted(unknown))}")
    missing = tuple(spec for spec in model.inputs if spec.name not in given)
    if unset := [name for name in symbols.variables(missing) if name not in known]:
        raise ArgumentError(f"the symbolic size {unset[0]} needs a value, as in --dim {unset[0]}=8")
    shapes = symbols.resolve(missing, {name: known[name] for name in symbols.variables(missing)})
    samples = {}
    for spec, shape in zip(missing, shapes, strict=True):
        is_whole = BY_DTYPE[spec.dtype].pjrt[0] in "PSU"
        values = random.integers(0, 2, shape) if is_whole else random.standard_normal(shape)
        samples[spec.name] = np.asarray(values).astype(spec.dtype)
    return {**samples, **given}


def call_with(model: Model, inputs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    names, inputs = [spec.name for spec in model.inputs], named(inputs)
    if any(
        len({spec.name for spec in specs}) < len(specs) for specs in (model.inputs, model.outputs)
    ):
        raise ArgumentError("two inputs or outputs have the same dotted name, so use model.run")
    if unknown := inputs.keys() - names:
        raise ArgumentError(
            f"the model has no input {min(unknown)!r}; it has {', '.join(names[:9])}"
        )
    if missing := [str(spec) for spec in model.inputs if spec.name not in inputs]:
        more = f" and {len(missing) - 4} more" if missing[4:] else ""
        more += "; are its weights missing?" if any("." in name for name in names) else ""
        raise ArgumentError(f"the model also needs the inputs {', '.join(missing[:4])}{more}")
    return model._signature.unflatten([inputs[name] for name in names])


def run_flat(model: Model, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Runs a model on a flat dict of arrays, however its arguments and results are nested.

    Args:
        model: The model to run.
        inputs: An array for each name in `model.inputs`.

    Returns:
        A NumPy array for each name in `model.outputs`.

    Raises:
        ArgumentError: An input is missing, unknown or does not fit.
        ExecutionError: The run failed.
    """
    args, kwargs = call_with(model, inputs)
    results = (array for _, array in leaves(model.run(*args, **kwargs)))
    return {spec.name: array for spec, array in zip(model.outputs, results, strict=True)}
