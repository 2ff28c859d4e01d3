"""Takes one target from its hardware check to an open backend, or to the reason why not."""

import os
from dataclasses import replace

from pjrtctx._context import trial
from pjrtctx._context.discovery import Candidate
from pjrtctx._context.report import TargetReport
from pjrtctx._drivers.lifetime import FORKED
from pjrtctx._process import records
from pjrtctx._runtime.backend import Backend
from pjrtctx._runtime.cache import Cache
from pjrtctx._targets.target import Hardware, Target
from pjrtctx._types.errors import PlatformUnavailable
from pjrtctx._types.options import CreateOptions

# Plugins that have had a client in this process. A child could not share an exclusive device.
_opened_here: set[tuple[str, str]] = set()
# For those that cannot have another after a fork, the process that had the first.
_owners: dict[tuple[str, str], int] = {}


class Opener:
    def __init__(self, cache: Cache, probe_timeout: float) -> None:
        self._cache, self._probe_timeout = cache, probe_timeout
        self._passed: dict[str, TargetReport] = {}  # for when the cache is off or read-only

    def vet(self, candidate: Candidate, options: CreateOptions, may_probe: bool) -> TargetReport:
        """Loads nothing here. The status is `unprobed` where no probe is needed or allowed."""
        target = candidate.target
        hardware, plugins = target.find_hardware(), candidate.plugins()
        report = TargetReport(
            target=target.name,
            status="unprobed",
            plugin=next(iter(plugins), None),
            hardware=hardware and hardware.description,
        )
        if hardware is None and target.has_hardware_check and not candidate.named:
            return replace(
                report, status="no_hardware", reason=target.absent, remedy=target.hardware_remedy
            )
        if hardware and hardware.locked and not candidate.named:
            return replace(
                report,
                status="failed",
                reason=f"{hardware.locked} exists, but this user cannot open it",
                remedy="Join the group that owns it (often render or video) and log in again, "
                "or pass the device to the container",
            )
        if not plugins:
            reason = "its plugin is not installed"
            return replace(report, status="no_plugin", reason=reason, remedy=target.install_remedy)
        for plugin in plugins:
            if not target.needs_probe() or (target.name, plugin) in _opened_here:
                return replace(report, plugin=plugin)
        # A child would compete for the device with this process, or with the others of its job.
        may_probe &= not target.is_held_here() and not (options.job and target.is_exclusive)
        alone = replace(target.for_this_process(options), job=None)
        outcome = self._probe(target, plugins, hardware, alone, may_probe)
        return _completed(outcome, report, target) if outcome else report

    def open(
        self, candidate: Candidate, options: CreateOptions
    ) -> tuple[TargetReport, Backend | None]:
        target, vetted = candidate.target, self.vet(candidate, options, may_probe=True)
        if vetted.status not in ("ready", "unprobed") or vetted.plugin is None:
            return vetted, None
        if _owners.get(key := (target.name, vetted.plugin), os.getpid()) != os.getpid():
            raise PlatformUnavailable(f"cannot open {target.name}: {FORKED}")
        report, backend = trial.attempt(target, vetted.plugin, options, self._cache)
        if backend is not None:
            _opened_here.add(key)
            if not backend.client.survives_fork:
                _owners[key] = os.getpid()
        return _completed(report, vetted, target), backend

    def _probe(
        self,
        target: Target,
        plugins: list[str],
        hardware: Hardware | None,
        options: CreateOptions,
        may_probe: bool,
    ) -> TargetReport | None:
        """The first plugin that is known or found to work; failing that, the first failure."""
        from pjrtctx._context import probe  # which a machine with only a CPU never needs

        keys = {
            plugin: Cache.key("probe", probe.conditions(target, plugin, hardware, options))
            for plugin in plugins
        }
        for key in keys.values():
            if key in self._passed:
                return self._passed[key]
            if remembered := self._cache.get(key):
                return records.decode(TargetReport, remembered)
        failures = []
        for plugin in plugins if may_probe else ():
            try:
                report = probe.run(target, plugin, options, self._probe_timeout)
            except OSError as error:
                reason = f"no child process could be started to try the plugin: {error}"
                report = TargetReport(target=target.name, status="failed", reason=reason)
            if report.status == "ready":
                self._passed[keys[plugin]] = report
                self._cache.put(keys[plugin], records.encode(report).encode())
                return report
            failures.append(report)
        return next(iter(failures), None)


def _completed(outcome: TargetReport, located: TargetReport, target: Target) -> TargetReport:
    """Adds the hardware and the remedy to the outcome of a trial."""
    remedies = []
    if outcome.status == "ineligible":
        remedies = ["Use another device, or ask for less in CreateOptions"]
    elif outcome.status != "ready" and "XLA_FLAGS" in outcome.reason:
        remedies = [f"Correct XLA_FLAGS={os.environ.get('XLA_FLAGS')!r}, or use CompileOptions.xla"]
    elif "cannot join the job" in outcome.reason:
        remedies = [
            "Start every process, with one coordinator address that process 0 can listen on"
        ]
    elif outcome.status != "ready":
        remedies = target.remedies(outcome.plugin or "", outcome.reason)
    return replace(outcome, hardware=located.hardware, remedy=". ".join(remedies))
