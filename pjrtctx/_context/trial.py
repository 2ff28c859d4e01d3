"""Opening a plugin and judging its devices, in this process or in the probe's child."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from pjrtctx._context.report import TargetReport
from pjrtctx._model.platform import Platform
from pjrtctx._process import helper
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.cache import Cache
from pjrtctx._targets.target import Target
from pjrtctx._types.errors import Error, ExecutionError
from pjrtctx._types.options import CompileOptions, CreateOptions

# Small as it is, it needs the compiler, the assembler, a kernel launch and both transfers.
KNOWN_ANSWER = """
func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<4xf32> {
  %sum = stablehlo.add %a, %b : tensor<4xf32>
  return %sum : tensor<4xf32>
}"""


def attempt(
    target: Target, plugin: str, options: CreateOptions, cache: Cache, *, known_answer: bool = False
) -> tuple[TargetReport, Backend | None]:
    report = TargetReport(target=target.name, status="ready", plugin=plugin)
    try:
        driver = target.load(plugin, options)
        backend = Backend(target, driver, *target.open(driver, options), cache, options)
        report = replace(report, plugin=backend.plugin.path, devices=backend.found)
        if not backend.devices:
            objections = "; ".join(f"{d.kind} ({d}): {d.ineligible}" for d in backend.found)
            if objections:
                return replace(report, status="ineligible", reason=objections), None
            return replace(report, status="no_hardware", reason="the plugin has no devices"), None
        if known_answer and helper.can_compile():
            run_known_answer(backend, CompileOptions())
    except Error as error:
        return replace(report, status="failed", reason=str(error)), None
    return report, backend


def run_known_answer(backend: Backend, options: CompileOptions) -> None:
    a, b = np.array([[1, 2, 3, 4], [10, -20, 0.5, 4096]], np.float32)
    (answer,) = Platform(backend).compile(KNOWN_ANSWER, options=options).run(a, b)
    if not np.array_equal(answer, a + b):
        raise ExecutionError(f"the plugin gave a wrong answer: {a} + {b} = {answer}")


def self_test(target: Target, plugin: str, options: dict[str, Any]) -> TargetReport:
    """What the probe's child runs."""
    os.environ.update(target.trial_variables())
    return attempt(target, plugin, CreateOptions(**options), Cache(False), known_answer=True)[0]
