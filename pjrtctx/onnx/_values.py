"""`OrtValue` and `IOBinding`, with which data stays on the device between runs."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from pjrtctx._drivers import dlpack
from pjrtctx._drivers.buffer import Buffer
from pjrtctx._graph.element_types import DTYPES
from pjrtctx._types.dtypes import DType
from pjrtctx._types.errors import ArgumentError
from pjrtctx._types.spec import describe
from pjrtctx.onnx._addresses import CardMemory, memory_at


class OrtValue:
    """A tensor that a session takes or gives. It holds a NumPy array, or a Buffer on the device."""

    _declared = ""  # the type of a result, as its model names it

    def __init__(self, content: Any, device: str = "cpu", is_shared: bool = False) -> None:
        # The memory of a shared one is also the user's, so results are written into it.
        self._content, self._device, self._is_shared = content, device, is_shared

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """On the CPU this shares the array's memory. Another device gets a copy at first use."""
        array = np.asarray(numpy_obj)
        return (
            cls(array, is_shared=True) if device_type == "cpu" else cls(array.copy(), device_type)
        )

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Any, onnx_element_type: int) -> Self:
        """Takes the array's bits for elements of that type."""
        return cls.ortvalue_from_numpy(data.view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Self:
        """Returns a tensor of zeros."""
        return cls(np.zeros(shape, _dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any) -> Self:
        """Takes another library's array."""
        if isinstance(data, Buffer):
            return cls(data, data.device.target)
        array = data if isinstance(data, np.ndarray) else None
        with suppress(Exception):  # NumPy knows whether it may write, but knows fewer types
            array = np.from_dlpack(data) if array is None else array
        array = dlpack.view(data) if array is None else array
        if data.__dlpack_device__()[0] != dlpack.HOST[0]:  # a copy, which no result may go into
            array.flags.writeable = False
        return cls(array, is_shared=True)

    def numpy(self) -> Any:
        """Waits, and returns the values on the host. On the CPU they are a live view."""
        if self._device == "cpu" and self.is_tensor():
            self._content, self._is_shared = np.asarray(self._content), True
        is_elsewhere = isinstance(self._content, Buffer | CardMemory)
        return np.asarray(self._content) if is_elsewhere else self._content

    def data_ptr(self) -> int:
        """Returns the address of a tensor on the CPU, which from then on stays where it is."""
        if isinstance(self._content, CardMemory):
            return self._content.address
        if self._device != "cpu":
            raise ArgumentError("memory on a device has no lasting address; share it by DLPack")
        self._content, self._is_shared = np.require(self.numpy(), requirements="C"), True
        return int(self._content.ctypes.data)

    def update_inplace(self, data: Any) -> None:
        """Replaces the values by those of an array, or an OrtValue, of the same size and type."""
        new, shape = np.array(data._content if isinstance(data, OrtValue) else data), self.shape()
        self._assign(new.reshape(shape) if new.size == math.prod(shape) else new)

    def shape(self) -> list[int]:
        """Returns the size of each axis."""
        return list(self._content.shape)

    def element_type(self) -> int:
        """Returns ONNX's number for the type of the elements."""
        return next((n for n, dtype in DTYPES.items() if dtype == self._content.dtype), 8)

    def data_type(self) -> str:
        """Returns a name such as "tensor(float)"."""
        if not self.is_tensor():
            return self._declared
        names = {"float32": "float", "float64": "double", "object": "string"}
        return f"tensor({names.get(name := self._content.dtype.name, name)})"

    def tensor_size_in_bytes(self) -> int:
        """Returns the size of the elements."""
        return int(math.prod(self._content.shape) * self._content.dtype.itemsize)

    def device_name(self) -> str:
        """Returns "cpu", or the device that the value was made for."""
        return self._device

    def has_value(self) -> bool:
        """Returns False for an optional that is empty."""
        return self._content is not None

    def is_tensor(self) -> bool:
        """Returns whether this is a tensor, and not a sequence or a map."""
        return hasattr(self._content, "shape")

    def is_tensor_sequence(self) -> bool:
        """Returns whether this is a sequence."""
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        """Returns False, since pjrtctx has no sparse values."""
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return (self.numpy() if self._is_in_numpy() else self._content).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._content.__dlpack_device__()

    def _is_in_numpy(self) -> bool:
        """NumPy cannot give narrow floats by DLPack, so a Buffer of those shares a snapshot."""
        return self._device == "cpu" and self._content.dtype.isbuiltin == 1

    def _recover(self, result: Any) -> None:
        """Takes a failed run's result, if the run consumed the old values."""
        if getattr(self._content, "_deleted", False):
            self._content = result

    def _assign(self, new: Any) -> None:
        old = self._content
        if self._is_shared and isinstance(old, np.ndarray) and not old.flags.writeable:
            raise ArgumentError("an OrtValue over memory that we cannot write to cannot be changed")
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            self._content = new if getattr(old, "_deleted", False) else old  # the run consumed it
            raise ArgumentError(
                f"an OrtValue of {describe(old.shape, old.dtype)} cannot hold "
                f"{describe(new.shape, new.dtype)}"
            )
        if self._is_shared:
            old[...] = new
        else:
            self._content = new


class IOBinding:
    """The inputs and outputs of `run_with_iobinding`.

    An OrtValue that is bound as both, such as a cache, is updated in place on the device.
    """

    def __init__(self, session: Any) -> None:
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue | str] = {}  # where each goes, or on which device
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Binds an array, which each run reads anew."""
        self._inputs[name] = OrtValue.ortvalue_from_numpy(arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds memory on the CPU or on an NVIDIA card by its address. Each run reads it anew."""
        self._inputs[name] = _at_address(device_type, device_id, element_type, shape, buffer_ptr)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an OrtValue."""
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Asks for an output. With `buffer_ptr`, it is written to that memory."""
        self._outputs[name] = (
            _at_address(device_type, device_id, element_type, shape or (), buffer_ptr)
            if buffer_ptr
            else device_type
        )

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Asks for an output, in an OrtValue of its shape and type."""
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """Returns the last run's outputs, in the order in which they were bound."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Returns the last run's outputs as new NumPy arrays."""
        return [np.array(x._content) if x.is_tensor() else x._content for x in self._results]

    def clear_binding_inputs(self) -> None:
        """Forgets the inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forgets the outputs."""
        self._outputs, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """Waits for every stream of a card on which memory is bound by its address."""
        values = *self._inputs.values(), *self._outputs.values()
        bound = (each._content for each in values if isinstance(each, OrtValue))
        for memory in {x.card: x for x in bound if isinstance(x, CardMemory)}.values():
            memory.wait_for_every_stream()

    def synchronize_outputs(self) -> None:
        """Waits for the last run."""
        for each in self._results:
            if isinstance(each._content, Buffer):
                each._content.wait()


def _dtype(element_type: Any) -> DType:
    return DTYPES[element_type] if isinstance(element_type, int) else np.dtype(element_type)


def _at_address(
    device: str, card: int, element_type: Any, shape: Sequence[int], address: int
) -> OrtValue:
    memory = memory_at(device, card, _dtype(element_type), shape, address)
    return OrtValue(memory, device if isinstance(memory, CardMemory) else "cpu", is_shared=True)
