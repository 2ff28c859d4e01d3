"""Every step from each target's hardware to a right answer."""

import json
import os
import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import numpy as np

from pjrtctx._context import child, probe, trial
from pjrtctx._context.context import Context
from pjrtctx._context.report import TargetReport
from pjrtctx._model.platform import Platform
from pjrtctx._process import helper
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.cache import Cache
from pjrtctx._targets.gpu import Gpu
from pjrtctx._targets.target import Target
from pjrtctx._tools import caches
from pjrtctx._types.errors import Error, ExecutionError
from pjrtctx._types.options import CompileOptions, CreateOptions

PACKAGES = (
    "pjrtctx",
    "numpy",
    "ml-dtypes",
    "jax",
    "onnx",
    "xla-",
    "libtpu",
    "libneuron",
    "nvidia-",
    "rocm",
)
CALLBACK = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.custom_call @negate(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}"""


def diagnose(ctx: Context) -> dict[str, Any]:
    """Tries each plugin afresh in a child process, step by step, as `pjrtctx doctor` does.

    Returns:
        A dict with the steps and the remedy for each of the `targets`, the state of the `cache`,
        and the versions and variables that a bug report needs. `healthy` is true unless present
        hardware fails.
    """
    targets, variables = (
        [],
        {n: v for n, v in os.environ.items() if n.startswith(("PJRTCTX_", "TF_CPP_"))},
    )
    for report in ctx.report():
        target = ctx._candidates[report.target].target
        variables |= probe.variables(target)
        steps = list(_steps(target, report, ctx._probe_timeout))
        passed = all(step["passed"] for step in steps)
        remedy = "" if passed else report.remedy or _remedy(target, report, steps)
        targets.append(
            {"target": target.name, "status": report.status, "steps": steps, "remedy": remedy}
        )
    versions = {"python": platform.python_version(), "system": platform.platform()}
    installed = ((str(each.name), each.version) for each in metadata.distributions())
    versions |= sorted(
        (n, v) for n, v in installed if n.lower().replace("_", "-").startswith(PACKAGES)
    )
    return {
        "healthy": all(not each["remedy"] or each["status"] == "no_hardware" for each in targets),
        "targets": targets,
        "cache": caches.status(ctx),
        "versions": versions,
        "variables": dict(sorted(variables.items())),
    }


def _step(name: str, passed: object, detail: str | None) -> dict[str, Any]:
    return {"step": name, "passed": bool(passed), "detail": detail or ""}


def _steps(target: Target, report: TargetReport, timeout: float) -> Iterator[dict[str, Any]]:
    if report.status == "no_hardware":
        yield _step("hardware", False, report.reason)
        return
    yield _step("hardware", True, report.hardware or "not checked")
    yield _step("plugin", report.plugin, report.plugin or report.reason)
    if report.plugin is None:
        return
    if (
        report.hardware
        and (found := target.find_hardware())
        and found.locked
        and report.status != "ready"
    ):
        yield _step("permission", False, report.reason)
        return
    if target.is_exclusive and target.is_held_here():
        yield _step("devices", True, "this process holds them, so a child cannot examine them")
        return
    outcome = child.call(examine, target, report.plugin, 3 * timeout)
    yield from json.loads(outcome.answer or "[]")
    if outcome.ending:
        yield _step("child process", False, outcome.explain(outcome.ending))


def _remedy(target: Target, report: TargetReport, steps: list[dict[str, Any]]) -> str:
    failed = next(step for step in steps if not step["passed"])
    if failed["step"] == "graphs on":
        return "Compile with CompileOptions(graphs=False)"
    return ". ".join(target.remedies(report.plugin or "", failed["detail"]))


def examine(target: Target, plugin: str) -> list[dict[str, Any]]:
    """What the child runs."""
    os.environ.update(target.trial_variables())
    options, steps, name = CreateOptions(), [], "load"
    try:
        driver = target.load(plugin, options)
        version = driver.plugin.api_version
        steps.append(
            _step(name, True, "PJRT API {}.{}".format(*version) if version else "built in")
        )
        name = "devices"
        backend = Backend(target, driver, *target.open(driver, options), Cache(False), options)
    except Error as error:
        return [*steps, _step(name, False, str(error))]
    listed = "; ".join(f"{d} {d.kind} {d.ineligible or ''}".strip() for d in backend.found)
    steps.append(_step(name, backend.devices, listed or "none"))
    for name, check in _checks(backend) if backend.devices else ():
        try:
            steps.append(_step(name, True, check()))
        except Error as error:
            steps.append(_step(name, False, str(error)))
    return steps


def _checks(backend: Backend) -> Iterator[tuple[str, Callable[[], str | None]]]:
    def known_answer(graphs: bool | None) -> Callable[[], None]:
        # XLA makes no graph of a single kernel unless it is told to.
        xla = {"xla_gpu_graph_min_graph_size": 1} if graphs else {}
        return lambda: trial.run_known_answer(backend, CompileOptions(graphs=graphs, xla=xla))

    def callback() -> str | None:
        if not backend.registry.works:
            return "not available on this target"
        x = np.arange(4, dtype=np.float32)
        (y,) = Platform(backend).compile(CALLBACK, callbacks={"negate": np.negative}).run(x)
        if not np.array_equal(y, -x):
            raise ExecutionError(f"a callback negated {x} to {y}")
        return None

    if not helper.can_compile():
        yield "compiler", lambda: "not installed, so no program was tried"
        return
    yield "known answer", known_answer(None)
    yield "callback", callback
    if isinstance(backend.target, Gpu):
        yield from (("graphs off", known_answer(False)), ("graphs on", known_answer(True)))
