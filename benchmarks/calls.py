"""What a call costs, beside JAX and ONNX Runtime, on the platform that would be selected."""

import importlib.util
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from timing import race, report

import pjrtctx

CALLS = 5000


def add(a: jax.Array, b: jax.Array) -> jax.Array:
    return a + b


def onnx_add() -> Callable[..., object]:
    import onnxruntime
    from onnx import parser

    graph = parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 17]>
        add (float[8] a, float[8] b) => (float[8] c) { c = Add(a, b) }
    """)
    return onnxruntime.InferenceSession(graph.SerializeToString()).run


def load(
    platform: pjrtctx.Platform, function: Callable[..., object], *args: object, **keywords: object
) -> pjrtctx.Model:
    exported = jax.export.export(jax.jit(function), platforms=[platform.target])(*args)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.jaxexport")
        path.write_bytes(exported.serialize())
        return platform.load(path, **keywords)


def tiny_calls(platform: pjrtctx.Platform) -> None:
    a, b = np.random.default_rng(0).random((2, 8), np.float32)
    theirs = jax.jit(add)
    ours, model = platform.compile(theirs.lower(a, b).as_text()), load(platform, add, a, b)
    (our_a, our_b), (jax_a, jax_b) = platform.put((a, b)), jax.device_put((a, b))
    np.testing.assert_array_equal(ours.run(a, b)[0], theirs(a, b))

    on_device = {
        "Executable": lambda: ours(our_a, our_b)[0].wait(),
        "Model": lambda: model(our_a, our_b).wait(),
        "JAX": lambda: theirs(jax_a, jax_b).block_until_ready(),
    }
    through_numpy = {
        "Executable": lambda: ours.run(a, b),
        "Model": lambda: model.run(a, b),
        "JAX": lambda: np.asarray(theirs(a, b)),
    }
    if importlib.util.find_spec("onnxruntime"):
        session = onnx_add()
        through_numpy["ONNX Runtime"] = lambda: session(None, {"a": a, "b": b})
    for work, peers in (("on the device", on_device), ("NumPy to NumPy", through_numpy)):
        times = race(peers, CALLS)
        for face, other in (("Executable", "Model"), ("Model", "Executable")):
            report(
                f"add 8 floats, {work}", {face: 0} | {n: t for n, t in times.items() if n != other}
            )

    before = resident_bytes()
    for call in (on_device["Executable"], through_numpy["Executable"]):
        for _ in range(500_000):
            call()
    print(
        f"one million calls: resident memory grew by {(resident_bytes() - before) / 1024:.0f} KiB"
    )


def bound_weights(platform: pjrtctx.Platform) -> None:
    def total(weights: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        return sum(weights.values(), x)

    x = np.ones(8, np.float32)
    for count in (2, 200):
        weights = {f"w{n}": x * n for n in range(count)}
        model, theirs = load(platform, total, weights, x, weights=weights), jax.jit(total)
        ours, on_device = platform.put(x), jax.device_put((weights, x))
        peers = {
            "pjrtctx": lambda: model(ours).wait(),  # noqa: B023
            "JAX": lambda: theirs(*on_device).block_until_ready(),  # noqa: B023
        }
        steps = python_steps(peers["pjrtctx"])
        report(f"{count} bound weights, {steps} Python steps", race(peers, CALLS // 5))


def many_leaves(platform: pjrtctx.Platform) -> None:
    x, peers = np.ones(8, np.float32), {}
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    shapes = {
        "nested": lambda leaf: (leaf, [{"keys": leaf, "values": leaf} for _ in range(24)]),
        "flat": lambda leaf: (leaf,) * 49,
    }
    for name, shape, leaf in (*((n, n, x) for n in shapes), ("symbolic", "nested", symbolic)):
        model = load(platform, lambda *args: sum(jax.tree.leaves(args)), *shapes[shape](leaf))
        args = shapes[shape](platform.put(x))
        peers[name] = lambda model=model, args=args: model(*args).wait()
    times = race(peers, CALLS // 5)
    for name in ("nested", "symbolic"):
        report("a call with 49 arrays", {name: times[name], "flat": times["flat"]})


def python_steps(function: Callable[[], object]) -> int:
    """The calls, lines and returns that the interpreter goes through."""
    events = []

    def trace(frame: object, event: str, argument: object) -> object:
        events.append(event)
        return trace

    sys.settrace(trace)
    function()
    sys.settrace(None)
    return len(events)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


if __name__ == "__main__":
    with pjrtctx.Context() as context:
        selected = context.auto_platform()
        print(f"{selected!r}, jax {jax.__version__} on {jax.devices()[0].device_kind}")
        tiny_calls(selected)
        bound_weights(selected)
        many_leaves(selected)
