"""Every operator in the table by itself, through `InferenceSession.run`, beside ONNX Runtime.

A small case is a node from onnx's own tests or from the graphs in tests/data, so a new operator
gets one from its test. A large case comes from operator_cases.py, or is a small one with more rows.
Usage: operators.py [PATTERN]
"""

import re
import statistics
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import workloads
from onnx.backend.test.loader import load_model_tests
from operator_cases import OPSETS, Case, Fed, single, written
from timing import onnx_runtime

import pjrtctx.onnx
from pjrtctx._graph.operators import TABLE, known_inputs

LARGE = 2**18  # elements
MOST_TRIES = 12  # of the tests of one operator, since ONNX Runtime lacks some of their forms
SECONDS, ROUNDS = 0.01, 3  # of calls in each turn, and the turns
RANDOM_KEYS = {("", name) for domain, name in TABLE if domain == "pjrtctx" and onnx.defs.has(name)}


def peer(model: onnx.ModelProto):
    (runtime := onnx_runtime()).set_default_logger_severity(4)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = workloads.THREADS, 4
    return runtime.InferenceSession(model.SerializeToString(), options)


def tests() -> Iterator[tuple[onnx.ModelProto, dict]]:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for each in load_model_tests(kind="node"):
            if len(each.model.graph.node) == 1:
                names = (value.name for value in each.model.graph.input)
                yield each.model, dict(zip(names, each.data_sets[0][0], strict=False))
    for path in sorted(Path(__file__).parents[1].glob("tests/data/onnx/*/*/model.onnx")):
        with np.load(path.with_name("case.npz")) as saved:
            yield onnx.load(path), {key[3:]: saved[key] for key in saved if key.startswith("in_")}


def nodes_of(model: onnx.ModelProto, feed: dict) -> Iterator[Case]:
    """Yields each node that reads only inputs and weights. What decides a shape is stored."""
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    values = {"": None, **stored} | {
        name: np.asarray(x) for name, x in feed.items() if isinstance(x, np.ndarray | np.generic)
    }
    newest = OPSETS | {"ai.onnx.ml": 5}
    opsets = [
        onnx.helper.make_opsetid(
            x.domain, min(x.version, 26 if not x.domain else newest.get(x.domain, 1))
        )
        for x in model.opset_import
    ]
    for node in model.graph.node:
        if values.keys() >= set(node.input):
            known = known_inputs(node.domain, node.op_type)
            inputs = [
                Fed(values[name]) if name in feed and at not in known else values[name]
                for at, name in enumerate(node.input)
            ]
            with suppress(ValueError, KeyError):  # a type that onnx cannot store
                yield single(f"{node.op_type}, small", node, inputs, opsets)


def by_operator() -> Iterator[tuple[tuple[str, str], list[Case]]]:
    """Yields each operator in the table, and the small cases that there are for it."""
    found = defaultdict(list)
    for each in (each for test in tests() for each in nodes_of(*test)):
        (node,) = each.model.graph.node
        found[node.domain, node.op_type].append(each)
    for key in sorted({key for key in TABLE if key[0] != "pjrtctx"} | RANDOM_KEYS):
        yield key, found[key]


def enlarged(small: Case) -> Iterator[Case]:
    """Yields the case with more rows in each input that has as many as the first, or only there."""
    first = next(iter(small.feed.values()), np.zeros(()))
    has_body = any(each.HasField("g") for each in small.model.graph.node[0].attribute)
    if first.ndim and first.size and not has_body:
        count = -(-LARGE // first.size) // (64 if first.dtype.hasobject else 1) + 1
        for grows in (lambda x: x.shape[:1] == first.shape[:1], lambda x: x is first):
            once, twice, feed = (
                {n: np.concatenate([x] * times) if grows(x) else x for n, x in small.feed.items()}
                for times in (1, 2, count)
            )
            with suppress(Exception):  # ONNX Runtime's classes have no common base
                sizes = [np.size(peer(small.model).run(None, each)[0]) for each in (once, twice)]
                if sizes[1] <= 2 * sizes[0]:  # or its result would fill the memory
                    yield Case(small.name.replace("small", "enlarged"), small.model, feed)


def first_that_runs(cases) -> Case | None:
    for each in list(cases)[:MOST_TRIES]:
        with suppress(Exception):
            peer(each.model).run(None, each.feed)
            return each
    return None


def seconds(call) -> float:
    times, end = [], time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end or len(times) < 2:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def ratio(one: Case) -> float:
    """Our session gets its program at once, and then chooses between its executors as it would."""
    ours = pjrtctx.onnx.InferenceSession(one.model.SerializeToString())
    call = partial(ours.run, None, one.feed)
    for _ in range(3):
        call()
    ours._model._runner.catch_up()
    for _ in range(30):
        call()
    our_time = statistics.median(seconds(call) for _ in range(ROUNDS))
    call = partial(
        peer(one.model).run, None, one.feed
    )  # whose threads spin for as long as it lives
    their_time = statistics.median(seconds(call) for _ in range(ROUNDS))
    print(f"{one.name}: {our_time / their_time:.2f} of {their_time * 1e6:.0f} µs", flush=True)
    return our_time / their_time


def main(pattern: str) -> None:
    groups, missing = {"small": [], "real": list(written()), "enlarged": []}, []
    has_large = {each.name.split()[0] for each in groups["real"]}
    for (_, name), cases in by_operator():
        if not re.search(pattern, name):
            continue
        if small := first_that_runs(cases):
            groups["small"].append(small)
        if small and name not in has_large and (large := first_that_runs(enlarged(small))):
            groups["enlarged"].append(large)
        missing += [name] * (not small and name not in has_large)
    results = {
        group: {each.name: ratio(each) for each in cases if re.search(pattern, each.name)}
        for group, cases in groups.items()
    }
    print("With no case that ONNX Runtime runs by itself:", *missing)
    for group, ratios in filter(lambda pair: pair[1], results.items()):
        mean, slow = statistics.geometric_mean(ratios.values()), sum(x > 2 for x in ratios.values())
        worst = max(ratios, key=ratios.get)
        print(
            f"{len(ratios)} {group} cases: geometric mean {mean:.2f}, {slow} above 2, "
            f"worst {ratios[worst]:.1f} ({worst})"
        )


if __name__ == "__main__":
    main(*sys.argv[1:] or [""])
