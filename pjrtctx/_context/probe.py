"""Trying a plugin in a child process before this one loads it."""

import os
from dataclasses import replace
from pathlib import Path

from pjrtctx._context import child, trial
from pjrtctx._context.report import TargetReport
from pjrtctx._process import records
from pjrtctx._targets import system
from pjrtctx._targets.target import Hardware, Target
from pjrtctx._types.options import CreateOptions

COMMON_VARIABLES = ("XLA_", "PJRT_", "LD_")


def variables(target: Target) -> dict[str, str]:
    """Those that may change how the target's plugin behaves."""
    prefixes = (*COMMON_VARIABLES, *target.variable_prefixes)
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(prefixes) or target.name.upper() in name.split("_")
    }


def conditions(
    target: Target, plugin: str, hardware: Hardware | None, options: CreateOptions
) -> dict[str, str]:
    """A success holds for as long as all of these stay the same."""
    return {
        "target": target.name,
        "plugin": system.file_identity(Path(plugin)),
        "companions": records.encode([*map(system.file_identity, target.companions(plugin))]),
        "hardware": repr(hardware),
        "variables": records.encode(variables(target)),
        "options": records.encode(options),
    }


def run(target: Target, plugin: str, options: CreateOptions, timeout: float) -> TargetReport:
    outcome = child.call(trial.self_test, target, plugin, timeout, options=options)
    report = TargetReport(target=target.name, status="failed", plugin=plugin, reason=outcome.ending)
    if outcome.answer is not None:
        answered = records.decode(TargetReport, outcome.answer)
        # An orderly exit is part of the trial: it releases the device.
        report = report if answered.status == "ready" and outcome.ending else answered
    failed = report.status == "failed"
    return replace(report, reason=outcome.explain(report.reason)) if failed else report
