"""Copies from memory that another library has on a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from pjrtctx._drivers import _native
from pjrtctx._drivers.dlpack import Loan
from pjrtctx._drivers.pjrt.api import Api, ffi
from pjrtctx._types.errors import ExecutionError


def stream_of(api: Api, extension: Any, device: Any) -> int:
    """Returns the stream that the plugin keeps for waiting on other libraries."""
    asked = api.new("Stream_Get_Args", device=device)
    if error := extension.get_stream(asked):
        raise ExecutionError(*api.take_status(error))
    return int(asked.stream)


@contextmanager
def copying(
    api: Api, client: Any, device: Any, stream: int, loan: Loan, element_type: int
) -> Iterator[Any]:
    """Gives the handle of a new buffer, which is filled once `stream` has done its work so far."""
    call, rank = partial(api.call, raises=ExecutionError), len(loan.shape)
    dims, order = ffi.new("int64_t[]", loan.shape), ffi.new("int64_t[]", [*range(rank)][::-1])
    layout = api.new("Buffer_MemoryLayout")  # without which old plugins abort
    layout.tiled.struct_size = ffi.sizeof("Buffer_MemoryLayout_Tiled")
    layout.tiled.minor_to_major, layout.tiled.minor_to_major_size = order, rank
    memory = call("Device_DefaultMemory", device=device).memory
    view = call(
        "Client_CreateViewOfDeviceBuffer",
        client=client,
        device_buffer_ptr=ffi.cast("void *", loan.address),
        dims=dims,
        num_dims=rank,
        element_type=element_type,
        layout=layout,
        memory=memory,
        stream=stream,
        on_delete_callback=ffi.cast("void *", _native.idle_callback()),
    ).buffer
    try:
        yield call("Buffer_CopyToMemory", buffer=view, dst_memory=memory).dst_buffer
    finally:
        call("Buffer_Destroy", buffer=view)
