"""`Context`: chooses among the targets, and owns the platforms that it opens."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Self, TextIO

from pjrtctx._context import discovery
from pjrtctx._context.discovery import Candidate
from pjrtctx._context.opener import Opener
from pjrtctx._context.report import TargetReport, format_inventory
from pjrtctx._drivers.interface import Plugin
from pjrtctx._drivers.lifetime import refuse_if_stalled
from pjrtctx._model.platform import Platform
from pjrtctx._process import forking
from pjrtctx._runtime.cache import Cache
from pjrtctx._targets.system import logger
from pjrtctx._types.errors import ArgumentError, PlatformUnavailable
from pjrtctx._types.options import CreateOptions


class Context:
    """Finds the machine's devices and their plugins, and opens at most one platform per target.

    The targets are "cpu", "cuda", "rocm", "tpu", "neuron" and any that `plugins` adds. A platform
    outlives its context unless the context is closed, as it is at the end of a `with` block.

    Args:
        plugins: The path of a plugin's library for some targets, in place of the installed ones.
            `{"cpu": "jaxlib"}` chooses jaxlib's built-in client.
        cache: The folder for compiled programs, True for the default folder, or False for none.
        probe_timeout: The seconds that an accelerator's plugin gets to run a small test program.

    Raises:
        ArgumentError: An argument is invalid.
    """

    def __init__(
        self,
        *,
        plugins: Mapping[str, str | os.PathLike[str]] | None = None,
        cache: bool | str | os.PathLike[str] = True,
        probe_timeout: float = 30.0,
    ) -> None:
        if not isinstance(probe_timeout, int | float) or not 0 < probe_timeout < math.inf:
            raise ArgumentError(f"probe_timeout must be a number of seconds, not {probe_timeout!r}")
        self._named = discovery.named_plugins(plugins)
        self._cache, self._probe_timeout = Cache(cache), probe_timeout
        self._opener = Opener(self._cache, probe_timeout)
        self._platforms: dict[str, Platform] = {}
        self._attempts: dict[str, tuple[CreateOptions, TargetReport]] = {}  # the latest of each
        self._lock = forking.Lock()
        self._closed = False

    def auto_platform(self, options: CreateOptions | None = None) -> Platform:
        """Opens the first target that works, of tpu, neuron, cuda, rocm, other vendors' and cpu.

        It warns if it passes over hardware that is present. The environment variable
        `PJRTCTX_PLATFORM` overrides the choice.

        Args:
            options: How to open the platform.

        Raises:
            PlatformUnavailable: Not even the CPU can be opened, or the context is closed.
            ArgumentError: The target is already open with other options.
        """
        return self._select([], options)

    def platform_by_preferences(
        self, targets: Iterable[str], options: CreateOptions | None = None
    ) -> Platform:
        """Does what `auto_platform` does, but tries the given targets first.

        Args:
            targets: Names of targets, the most wanted first, such as `["rocm", "cpu"]`.
            options: How to open the platform.

        Raises:
            PlatformUnavailable: A name is unknown, or no target can be opened.
            ArgumentError: The target is already open with other options.
        """
        if isinstance(targets, str) or not isinstance(targets, Iterable):
            raise ArgumentError(f"targets must be a list, such as ['cuda'], not {targets!r}")
        return self._select(list(targets), options)

    def platform(self, target: str, options: CreateOptions | None = None) -> Platform:
        """Opens one target, or returns its platform if it is open. It never falls back.

        Args:
            target: The target's name, such as "cuda".
            options: How to open the platform.

        Raises:
            PlatformUnavailable: The target cannot be opened. The message has a remedy.
            ArgumentError: The target is already open with other options.
        """
        self._check_open()
        with self._lock:
            if platform := self._open(target, options):
                return platform
            raise _unavailable(self._attempts[target][1])

    def plugin(self, target: str) -> Plugin:
        """Returns a description of the target's plugin, which a process loads once and for good.

        Raises:
            PlatformUnavailable: The plugin is absent, or does not work.
        """
        self._check_open()
        with self._lock:
            candidate = self._candidate(target)
            if target in self._platforms:
                return self._platforms[target]._backend.plugin
            report = self._opener.vet(candidate, CreateOptions(), may_probe=True)
            if report.status not in ("ready", "unprobed") or report.plugin is None:
                raise _unavailable(report)
            return candidate.target.load(report.plugin, CreateOptions()).plugin

    def report(self, probe: bool = True) -> tuple[TargetReport, ...]:
        """Returns the state of each target, in order of preference. It leaves no new platform open.

        Args:
            probe: Whether to try the plugins. If not, a target that has not been tried before has
                the status "unprobed".
        """
        self._check_open()
        with self._lock:
            return tuple(self._report(candidate, probe) for candidate in self._candidates.values())

    def print_available_platforms(
        self, selected: Platform | None = None, file: TextIO | None = None
    ) -> None:
        """Prints each target's status, plugin and devices, or the reason that it is unavailable.

        Args:
            selected: A platform to mark as the chosen one.
            file: Where to print. The default is standard output.
        """
        if not isinstance(selected, Platform | None):
            raise ArgumentError(f"selected must be a Platform, not {selected!r}")
        print(format_inventory(self.report(), selected.target if selected else None), file=file)

    def memory_usage(self) -> int:
        """Returns the bytes in use on the open platforms' devices. The CPU keeps no count."""
        self._check_open()
        devices = [device for each in list(self._platforms.values()) for device in each.devices]
        return sum(device.memory_stats().get("bytes_in_use", 0) for device in devices)

    def close(self) -> None:
        """Waits for work in flight, and releases every platform, model and buffer."""
        clients = [platform._backend.client for platform in list(self._platforms.values())]
        refuse_if_stalled(clients)
        self._closed = True
        for client in clients:
            client.close()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _candidates(self) -> dict[str, Candidate]:
        return discovery.discover(self._named)

    def _candidate(self, target: str) -> Candidate:
        if not isinstance(target, str) or target not in self._candidates:
            known = ", ".join(self._candidates)
            raise PlatformUnavailable(f"there is no target {target!r}; the targets are {known}")
        return self._candidates[target]

    def _check_open(self) -> None:
        if self._closed:
            raise PlatformUnavailable("the context is closed; make a new Context")

    def _select(self, preferred: list[str], options: CreateOptions | None) -> Platform:
        self._check_open()
        if forced := os.environ.get("PJRTCTX_PLATFORM", "").strip().lower():
            try:
                return self.platform(forced, options)
            except PlatformUnavailable as error:
                raise PlatformUnavailable(f"PJRTCTX_PLATFORM is {forced}, but {error}") from None
        with self._lock:
            for target in preferred:
                self._candidate(target)
            failures: list[TargetReport] = []
            for target in dict.fromkeys([*preferred, *self._candidates]):
                if self._has_failed(target, options) and target != "cpu":
                    continue
                if platform := self._open(target, options):
                    self._explain(platform, failures)
                    return platform
                failures.append(self._attempts[target][1])
                if target == "cpu":
                    break
            raise _unavailable(failures[-1])

    def _would_select(self, target: str | None) -> str:
        """Returns the target if it should work, or the best one. It opens no device here."""
        target = target or os.environ.get("PJRTCTX_PLATFORM", "").strip().lower()
        for each in [self._candidate(target)] if target else self._candidates.values():
            report = self._opener.vet(each, CreateOptions(), may_probe=True)
            if report.status in ("ready", "unprobed"):
                return report.target
        raise _unavailable(report)

    def _has_failed(self, target: str, options: CreateOptions | None) -> bool:
        if target in self._platforms or target not in self._attempts:
            return False
        return options in (None, self._attempts[target][0])

    def _explain(self, platform: Platform, failures: list[TargetReport]) -> None:
        for report in failures:
            logger.info("passed over %s", report)
        logger.info("selected %r", platform)
        if surprises := [r for r in failures if r.hardware or self._candidates[r.target].named]:
            reasons = "".join(f"\n  {report}" for report in surprises)
            message = f"using {platform.target}, because an accelerator is unavailable:{reasons}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    @forking.undisturbed
    def _open(self, target: str, options: CreateOptions | None) -> Platform | None:
        candidate = self._candidate(target)
        if not isinstance(options, CreateOptions | None):
            raise ArgumentError(f"options must be CreateOptions, not {type(options).__name__}")
        if target not in self._platforms:
            wanted = options or CreateOptions()
            report, backend = self._opener.open(candidate, wanted)
            self._attempts[target] = wanted, report
            if backend is None:
                return None
            self._platforms[target] = Platform(backend)
            if self._closed:  # by another thread, meanwhile
                self.close()
        elif options not in (None, opened := self._attempts[target][0]):
            raise ArgumentError(
                f"{target} is already open with other options: {opened}. "
                "Pass none to get that platform, or make another Context"
            )
        elif refusal := self._platforms[target]._backend.client.refusal:
            raise PlatformUnavailable(refusal)
        return self._platforms[target]

    def _report(self, candidate: Candidate, probe: bool) -> TargetReport:
        if attempt := self._attempts.get(candidate.target.name):
            return attempt[1]
        report = self._opener.vet(candidate, CreateOptions(), probe)
        if probe and report.status == "unprobed":  # it is trusted, so try it here
            report, backend = self._opener.open(candidate, CreateOptions())
            if backend is not None:
                backend.client.close()
        return report


def _unavailable(report: TargetReport) -> PlatformUnavailable:
    return PlatformUnavailable(f"cannot open {report}")
