"""`InferenceSession`, as ONNX Runtime has it."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from pjrtctx._drivers.buffer import Buffer
from pjrtctx._files import paths
from pjrtctx._formats import onnx
from pjrtctx._formats.model_file import Request
from pjrtctx._formats.onnx import variants
from pjrtctx._formats.onnx.source import OnnxSource
from pjrtctx._model.binding import Binding
from pjrtctx._model.loader import Loader
from pjrtctx._model.model import Model, waiters
from pjrtctx._model.runner import Runner
from pjrtctx._process import forking
from pjrtctx._runtime.cache import Cache
from pjrtctx._targets.system import logger
from pjrtctx._types.errors import ArgumentError, Error, ExecutionError
from pjrtctx.onnx import _origin, _providers
from pjrtctx.onnx._errors import translated
from pjrtctx.onnx._metadata import ModelMetadata, NodeArg, Signature
from pjrtctx.onnx._options import RunOptions, SessionOptions, require_own
from pjrtctx.onnx._values import IOBinding, OrtValue

DATA_FOLDER = "session.model_external_initializers_file_folder_path"

Names = Sequence[str] | None

_as_text = np.frompyfunc(lambda x: x if isinstance(x, str | bytes) else str(x), 1, 1)


class InferenceSession:
    """Runs an ONNX model through the methods of ONNX Runtime's class of the same name.

    Its errors are pjrtctx's, and are also caught as ONNX Runtime's classes. It can be pickled:
    as its path while that file is unchanged, and otherwise with the whole model.

    Args:
        path_or_bytes: A path, as for `Platform.load`, or a serialized model.
        sess_options: A `SessionOptions`.
        providers: ONNX Runtime's names. A list that starts with "CPUExecutionProvider" chooses the
            CPU. Anything else chooses the best device, as `Context.auto_platform` does.
        provider_options: A dict for each provider. `device_id` and `use_tf32` have an effect.
        buckets: The bounds to compile for some dimensions, as for `Platform.load`.
        trust_native: Whether to run a bundle's native code, as for `Platform.load`.
        **kwargs: ONNX Runtime's other keywords, which only tune it and are ignored.

    Raises:
        LoadError: The model cannot be read, or has operators that are not supported.
    """

    _address: str | None
    _reference: Any  # how it was last pickled
    _own_attributes: set[str]  # which are made again when it is unpickled

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Any]] | None = None,
        provider_options: Any = None,
        *,
        buckets: Mapping[str, Iterable[int]] | None = None,
        trust_native: bool = False,
        **kwargs: Any,
    ) -> None:
        options = sess_options or SessionOptions()
        self._open(path_or_bytes, options, providers, provider_options, buckets, trust_native)
        if copy := getattr(options, "optimized_model_filepath", None):
            _origin.write_copy(self._binding, copy)

    def __getstate__(self) -> tuple[Any, ...]:
        model = _origin.to_pickle(self._binding, self._address, self._request, self._reference)
        self._reference = model if isinstance(model, _origin.Reference) else None
        added = {name: x for name, x in vars(self).items() if name not in self._own_attributes}
        given = self._sess_options, *self._asked, self._buckets, self._request.trusts
        return (model, *given), added

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._open(*state[0])
        vars(self).update(state[1])

    def run(
        self, output_names: Names, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Runs the model.

        Args:
            output_names: The outputs to return, or None for all of them.
            input_feed: An array, an OrtValue or nested lists for each input, by name. A sequence is
                a list, and a map is a dict.
            run_options: A `RunOptions`.

        Returns:
            A list with a NumPy array, a list or a dict for each of the outputs.

        Raises:
            ArgumentError: A name is unknown, or an input is missing or does not fit.
            ExecutionError: The run failed.
        """
        if run_options is None and (results := self._by_shortcut(input_feed)) is not None:
            with suppress(KeyError):  # which the long way explains
                return (
                    [results[self._outputs[n]] for n in output_names]
                    if output_names
                    else [*results]
                )
        return self._run(output_names, input_feed, run_options, on_device=False)

    def run_with_ort_values(
        self,
        output_names: Names,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: Any = None,
    ) -> list[OrtValue]:
        """Does what `run` does, and leaves the results on the device."""
        results = self._run(output_names, input_dict_ort_values, run_options, on_device=True)
        pairs = zip(output_names or self._outputs, results, strict=True)
        return [self._value(name, each, self._placement.platform.target) for name, each in pairs]

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Returns at once. Another thread then calls `callback(outputs, user_data, error_text)`."""

        def finish(run: Any) -> None:
            error = run.exception()
            callback([] if error else run.result(), user_data, str(error or ""))

        waiters().submit(self.run, output_names, dict(input_feed), run_options).add_done_callback(
            finish
        )

    def io_binding(self) -> IOBinding:
        """Returns an empty IOBinding."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Runs the model on what is bound. `iobinding.get_outputs()` then has the results."""
        inputs, outputs = iobinding._inputs, iobinding._outputs
        if not outputs:
            raise ArgumentError("no output is bound")
        uses = Counter(map(id, inputs.values()))  # a run may consume only what it reads once
        caches = {
            past: present
            for past, present in self._caches.items()
            if past in inputs and inputs[past] is outputs.get(present)
            if not inputs[past]._is_shared and uses[id(inputs[past])] == 1
        }
        try:
            results = self._run(list(outputs), inputs, run_options, True, donated=list(caches))
        except ExecutionError as error:
            for past, present in caches.items() if error._results else ():
                inputs[past]._recover(error._results[self._outputs[present]])
            raise
        iobinding._results = []
        with translated(), ExitStack() as assignments:  # all are made, even if one fails
            for (name, target), result in zip(outputs.items(), results, strict=True):
                if isinstance(target, OrtValue):
                    assignments.callback(target._assign, result)
                own = self._value(name, result, target) if isinstance(target, str) else target
                iobinding._results.append(own)

    def get_inputs(self) -> list[NodeArg]:
        """Returns the `name`, `shape` and `type` of each input."""
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        """Returns the `name`, `shape` and `type` of each output."""
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Returns the inputs that have a default, and so may be left out."""
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        """Returns the model's metadata."""
        return self._model_meta

    def get_providers(self) -> list[str]:
        """Returns the name that ONNX Runtime would have for the device in use, then the CPU's."""
        return list(self._placement.providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Returns the options that each provider in use was given."""
        return dict(self._placement.providers)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Moves the session, as if it had been made with these arguments."""
        with translated():
            self._place(providers, provider_options)
            self._model = self._variant((), ())

    def get_session_options(self) -> Any:
        """Returns the options that the session was made with."""
        return self._sess_options

    def disable_fallback(self) -> None:
        """Has no effect, since a session never moves to the CPU after an error."""

    def enable_fallback(self) -> None:
        """Has no effect, since a session never moves to the CPU after an error."""

    def end_profiling(self) -> str:
        """Returns "", since no profile is written. `pjrtctx bench` writes one."""
        return ""

    @cached_property
    def _caches(self) -> dict[str, str]:
        return self._model._runner.plan.caches()

    def _value(self, output: str, result: Any, device: str) -> OrtValue:
        value = OrtValue(result, device)
        value._declared = self._about.declared[output].type
        return value

    def _setting(self, kind: str) -> dict[str, Any]:
        return getattr(self._sess_options, f"_{kind}", {})

    @forking.undisturbed
    def _open(
        self, model: Any, options: Any, providers: Any, own: Any, buckets: Any, trusts: bool
    ) -> None:
        earlier = set(vars(self))  # a subclass's
        self._sess_options: Any = options
        self._buckets, self._lock, self._reference = buckets, forking.Lock(), None
        with translated():
            require_own(options, SessionOptions)
            self._place(providers, own)
            self._read(model, trusts is True)
            self._model = self._variant((), ())
        self._address = _origin.address_of(model)
        self._model_bytes = model if isinstance(model, bytes) else None
        self._model_path = (
            os.fspath(model) if isinstance(model, str | os.PathLike) else self._address
        )
        self._own_attributes = {*vars(self), "_own_attributes", "_caches"} - earlier

    def _place(self, providers: Any, options: Any) -> None:
        threads = getattr(self._sess_options, "intra_op_num_threads", 0)
        self._placement = _providers.place(providers, options, threads)
        self._asked, self._provider_options = (providers, options), dict(self._placement.providers)
        self._providers = list(self._provider_options)
        self._variants: dict[Any, Model] = {}

    def _read(self, model: Any, trusts: bool) -> None:
        platform, data = self._placement.platform, self._setting("entries").get(DATA_FOLDER)
        cache = platform._backend.cache
        if isinstance(model, bytes | _origin.Contents) and not cache.is_named:
            cache = Cache(False)  # people pass bytes to keep a decrypted model off the disk
        given = {} if isinstance(model, _origin.Contents) else self._setting("initializers")
        self._request = Request(platform.target, cache, None, data and Path(data), [*given], trusts)
        path, file = _origin.read(model, self._request)
        stored = {spec.name for spec in cast(OnnxSource, file.source).description.initializers}
        given = {name: array for name, array in given.items() if name in stored}
        self._binding = Binding(path, self._request, given or None, file=file)
        with paths.reading(path):
            self._binding.require(platform.target)
        self._source = cast(OnnxSource, self._binding.file.source)
        self._about = about = self._source.description
        signature = Signature(
            self._source, self._setting("by_name"), self._setting("by_denotation")
        )
        self._inputs_meta = [signature.input(spec.name) for spec in about.inputs]
        self._outputs_meta = [signature.output(spec.name) for spec in about.outputs]
        self._overridable_initializers = list(map(signature.input, about.overridable))
        metadata = dict(about.metadata)
        self._model_meta = ModelMetadata(**about.about._asdict(), custom_metadata_map=metadata)
        self._texts = [each.name for each in self._inputs_meta if each.type == "tensor(string)"]
        self._outputs = {spec.name: at for at, spec in enumerate(about.outputs)}
        self._dtypes = {s.name: s.dtype for s in (*about.initializers, *about.inputs)}
        self._scalars = [spec.name for spec in about.inputs if spec.shape == ()]
        self._optional = {
            s.name: None for s in about.inputs if about.declared[s.name].type.startswith("opt")
        }
        self._fixed = [
            (spec.name, axis, size)
            for spec, described in zip(about.inputs, self._inputs_meta, strict=True)
            for axis, size in enumerate(described.shape)
            if isinstance(size, int) and size != spec.shape[axis]
        ]
        logger.info("the session for %s runs on %s", path, self._placement.device)

    def _variant(self, changed: Sequence[str], donated: Sequence[str]) -> Model:
        """Returns the model with some inputs fed in another way, and some consumed."""
        with forking.undisturbed, self._lock:
            if (key := (tuple(changed), tuple(donated))) not in self._variants:
                binding, (platform, device, options, _) = self._binding, self._placement
                if changed or donated:
                    tensors = [weight.declared() for weight in binding.weights.values()]
                    file = onnx.interpret(
                        variants.with_inputs(self._source.skeleton, changed), tensors
                    )
                    positions = [file.names.index(name) for name in donated]
                    own = Binding(binding.path, self._request, None, positions, file)
                    own.weights = dict(zip(own.weights, binding.weights.values(), strict=True))
                    binding = own
                is_steady = bool(self._sess_options.use_deterministic_compute)
                if is_steady and platform.target in ("cuda", "rocm"):
                    options = replace(options, xla={"xla_gpu_deterministic_ops": True})
                compiler = platform._compiler(None, device, None, options)
                compiler = replace(compiler, own_cache=self._request.cache)
                loader = Loader(binding, compiler, platform._store, self._request.trusts)
                self._variants[key] = Model(Runner(loader, self._buckets, is_steady))
            return self._variants[key]

    def _by_shortcut(self, feed: Mapping[str, Any]) -> tuple[Any, ...] | None:
        """A launcher takes only arrays that are just like those of a call that has been checked."""
        names = self._model._plain_names
        if type(feed) is not dict or len(feed) != len(names) or not names:
            return None
        try:
            return self._model._runner.run(tuple(map(feed.get, names)))
        except Error:
            with translated():
                raise

    def _run(
        self,
        names: Names,
        given: Mapping[str, Any],
        options: Any,
        on_device: bool,
        donated: Sequence[str] = (),
    ) -> list[Any]:
        try:
            if options is not None and require_own(options, RunOptions).terminate:
                raise ExecutionError("the run was not started, because terminate is set")
            if unknown := [name for name in names or () if name not in self._outputs]:
                raise ArgumentError(
                    f"the model has no output {unknown[0]!r}; it has {', '.join(self._outputs)}"
                )
            feed = self._optional | {
                name: x if type(x) is np.ndarray else self._fed(name, x)
                for name, x in given.items()
                if x is not None
            }
            for name in self._texts:
                if isinstance(text := feed.get(name), np.ndarray) and text.dtype.hasobject:
                    feed[name] = np.asarray(_as_text(text), object)
            for name, axis, size in self._fixed:
                if name in feed and getattr(feed[name], "shape", ())[axis : axis + 1] != (size,):
                    raise ArgumentError(f"the options fix axis {axis} of {name!r} at {size}")
            changed = [name for name in self._about.overridable if name in feed]
            changed += [n for n in self._scalars if getattr(feed.get(n), "shape", None) == (1,)]
            model = self._variant(changed, donated) if changed or donated else self._model
            results = model(**feed) if on_device else model.run(**feed)
        except Error:
            with translated():
                raise
        results = results if isinstance(results, tuple) else (results,)
        return [results[self._outputs[name]] for name in names] if names else list(results)

    def _fed(self, name: str, value: Any) -> Any:
        platform, device = self._placement[:2]
        if isinstance(value, OrtValue):
            content = value._content
            is_elsewhere = isinstance(content, Buffer) and content.device is not device
            if is_elsewhere or (value._device != "cpu" and isinstance(content, np.ndarray)):
                value._content = platform.put(content, device)
            return value._content
        dtype = self._dtypes.get(name)
        if isinstance(value, list) and dtype is not None and not dtype.hasobject:
            try:
                return np.array(value, dtype)
            except (ValueError, TypeError, OverflowError) as error:
                raise ArgumentError(f"the lists for {name!r} are not an array: {error}") from None
        return value
