"""jaxlib's private names, which move between releases. None of them starts JAX's backends."""

import ctypes
import threading
from functools import lru_cache
from typing import Any

from pjrtctx._process import jax_internals
from pjrtctx._process.environment import LOG_LEVEL, default_variables
from pjrtctx._types.dtypes import Array

# The plugin logs errors only. Importing jax would set that level for good.
with default_variables({LOG_LEVEL: "2"}), jax_internals.required():
    import jax  # jaxlib's arrays are unusable without it
    from jax._src import sharding_impls
    from jaxlib import _jax, xla_client

RawClient = Any
RawDevice = Any
RawArray = Any
RawExecutable = Any
Place = tuple[Any, list[RawDevice]]  # what an upload needs to know of a device

Failure: type[Exception] = _jax.JaxRuntimeError

_array_type = lru_cache(maxsize=256)(jax.core.ShapedArray)


def versions() -> dict[str, str | tuple[int, ...]]:
    stablehlo = tuple(map(int, jax_internals.stablehlo.get_current_version().split(".")))
    return {"jaxlib_version": jax.lib.__version__, "stablehlo_current_version": stablehlo}


def make_client(device_count: int, member: Any) -> RawClient:
    if member is None:
        return xla_client.make_cpu_client(num_devices=device_count)
    minutes = -(-member.job.timeout // 60)
    return xla_client.make_cpu_client(
        num_devices=device_count,
        distributed_client=member.client,
        node_id=member.job.process_index,
        num_nodes=member.job.process_count,
        collectives=_jax.make_gloo_tcp_collectives(member.client, hostname=member.address),
        get_local_topology_timeout_minutes=minutes,
        get_global_topology_timeout_minutes=minutes,
    )


def register_ffi(name: str, handler: int) -> None:
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(handler))
    xla_client.register_custom_call_target(name, capsule, platform="cpu", api_version=1)


def place(device: RawDevice) -> Place:
    return sharding_impls.make_single_device_sharding(device), [device]


def upload(array: Array, where: Place) -> RawArray:
    (sharding, devices), type = where, _array_type(array.shape, array.dtype)
    copying = _jax.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL
    with jax.transfer_guard_host_to_device("allow"):
        # The flags are committed, force_copy and enable_x64. As keywords they double the time.
        return _jax.batched_device_put(type, sharding, [array], devices, True, True, copying, True)


def download(array: RawArray) -> Array:
    # np.asarray would leave a view cached on the array, and a view prevents donation.
    with jax.transfer_guard_device_to_host("allow"):
        view, copied = array._single_device_array_to_np_array_did_copy()
    result: Array = view if copied and view.flags.writeable else view.copy()
    return result


def compile(client: RawClient, bytecode: bytes, options: bytes, devices: Any) -> RawExecutable:
    return client.compile_and_load(
        bytecode, list(devices), _jax.CompileOptions.ParseFromString(options)
    )


def deserialize(client: RawClient, native: bytes, options: bytes, devices: Any) -> Any:
    parsed = _jax.CompileOptions.ParseFromString(options)
    return client.deserialize_executable(native, xla_client.DeviceList(devices), parsed)


def statistics(executable: RawExecutable) -> dict[str, Any]:
    memory = executable.get_compiled_memory_stats()
    sizes = {name: getattr(memory, name) for name in dir(memory) if name.endswith("_size_in_bytes")}
    return {**executable.cost_analysis(), **sizes}


def shardings(executable: RawExecutable) -> tuple[list[bytes], list[bytes]]:
    inputs, outputs = executable.get_parameter_shardings(), executable.get_output_shardings()
    return _serialized(inputs), _serialized(outputs)


def _serialized(messages: Any) -> list[bytes]:
    return [message.SerializeToString() for message in messages or ()]


def execute(
    executable: RawExecutable, arguments: list[RawArray], devices: Any, count: int, wait: bool
) -> list[RawArray]:
    """The first local device's `count` arguments come first, and so do its results."""
    if len(devices) > 1:  # jaxlib wants one array, and is content to hear that its parts are alike
        alike = sharding_impls.GSPMDSharding.get_replicated(devices)
        arguments = [
            _jax.ArrayImpl(arguments[at].aval, alike, arguments[at::count], True, True)
            for at in range(count)
        ]
    _jax.collect_garbage()  # each run leaves some, which only uploads and Python's collector free
    # Runs wait for those before them on the same stream, so each thread gets its own.
    with xla_client.execution_stream_id(threading.get_native_id()):
        results = executable.execute_sharded(arguments, wait)  # with tokens
    if wait:
        results.consume_token().block_until_ready()
    by_device = zip(*results.disassemble_into_single_device_arrays(), strict=True)
    return [part for parts in by_device for part in parts]
