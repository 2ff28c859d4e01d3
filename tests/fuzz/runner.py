"""Runs programs in a child process, so that a crash is only a finding, and shrinks what fails."""

import multiprocessing
import tempfile
from pathlib import Path

import numpy as np

from fuzz.graph import case, in_order, widened
from fuzz.symbolic import SymbolicCase, symbolic_difference
from pjrtctx import CompileOptions, Context, Error

PATIENCE_SECONDS = 60


def difference(platform, folder, program, **options):
    """What is wrong with the results of a `Case`, or None."""
    if isinstance(program, SymbolicCase):
        return symbolic_difference(platform, folder, program)
    (path := Path(folder, "model.mlir")).write_text(program.text)
    if platform.target != "cpu":
        options["matmul_precision"] = "highest"
    try:
        model = platform.load(
            path, weights=program.weights or None, options=CompileOptions(**options)
        )
        results = model.run(*program.arguments)
    except Error as error:
        return f"refused: {str(error)[:300]}"
    results = results if isinstance(results, tuple) else [results]
    for actual, expected in zip(results, program.expected, strict=True):
        same_type = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if not same_type or not _agree(widened(actual), widened(expected), program.tolerance):
            return f"wrong: {actual.ravel()[:12]} should be {expected.ravel()[:12]}"
    return None


def _agree(actual, expected, tolerance):
    if not tolerance:
        return np.array_equal(actual, expected, equal_nan=True)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    return np.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def _serve(connection, plugins, difference, target):
    with Context(plugins=plugins, cache=False) as ctx, tempfile.TemporaryDirectory() as folder:
        platform = ctx.auto_platform() if target == "auto" else ctx.platform(target)
        while program := connection.recv():
            connection.send(difference(platform, folder, program))


class Runner:
    def __init__(self, plugins, difference, target="cpu"):
        self._arguments, self._child = (plugins, difference, target), None

    def check(self, program):
        if self._child is None:
            spawn = multiprocessing.get_context("spawn")
            self._connection, theirs = spawn.Pipe()
            self._child = spawn.Process(target=_serve, args=(theirs, *self._arguments), daemon=True)
            self._child.start()
            theirs.close()
        self._connection.send(program)
        try:
            if self._connection.poll(PATIENCE_SECONDS):
                return self._connection.recv()
            finding = "hung: it gave no answer"
        except (EOFError, OSError):
            finding = "crashed: the process ended"
        self._child.kill()
        self._child = None
        return finding

    def finds(self, finding, program):
        """Whether the program fails in the same way."""
        return (self.check(program) or "")[:5] == finding[:5]

    def close(self):
        if self._child is not None:
            self._connection.send(None)
            self._child.join()

    def shrink(self, results, finding):
        """Returns earlier results, and turns operations into leaves, while it still fails."""

        def still_fails(candidate):
            return self.finds(finding, case(candidate))

        for node in in_order(results):
            if node.role == "operation" and still_fails([node]):
                results = [node]
                break
        for node in reversed(in_order(results)):
            if node in results or node not in in_order(results):
                continue
            before = node.role, node.operands
            for role in ("argument", "constant"):
                if role == node.role:
                    break
                node.role, node.operands = role, []
                if still_fails(results):
                    break
                node.role, node.operands = before
        return results
