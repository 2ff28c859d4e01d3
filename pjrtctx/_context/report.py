"""What is known of each target, and how it reads."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pjrtctx._drivers.device import DeviceInfo

Status = Literal["ready", "no_hardware", "no_plugin", "ineligible", "failed", "unprobed"]


@dataclass(frozen=True, kw_only=True)
class TargetReport:
    """The state of one target, as `Context.report` gives it.

    Attributes:
        target: The target's name.
        status: "ready" if it can be opened, or else what stands in the way.
        reason: Why it is not ready, in the plugin's words if it was tried.
        remedy: What the user can do about that.
        plugin: The path of the plugin's library.
        hardware: The evidence that the hardware is present, such as a device file.
        devices: Its devices, including those that are not eligible.
    """

    target: str
    status: Status
    reason: str = ""
    remedy: str = ""
    plugin: str | None = None
    hardware: str | None = None
    devices: tuple[DeviceInfo, ...] = ()

    def __str__(self) -> str:
        return ". ".join(
            filter(None, (f"{self.target}: {self.reason or self.status}", self.remedy))
        )


def format_inventory(reports: Iterable[TargetReport], selected: str | None) -> str:
    lines = ["Platforms, in order of preference:"]
    for report in reports:
        chosen = report.target == selected
        summary = report.reason or report.hardware or ""
        status = report.status.replace("_", " ")
        heading = f"{'*' if chosen else ' '} {report.target:<7} {status:<12} {summary}"
        lines.append(heading.rstrip() + "  (selected)" * chosen)
        details = [f"plugin: {report.plugin}"] if report.plugin else []
        details += map(_describe, report.devices)
        if report.remedy and report.status != "no_hardware":
            details.append(f"remedy: {report.remedy}")
        lines += (f"    {detail}" for detail in details)
    return "\n".join(lines)


def _describe(device: DeviceInfo) -> str:
    facts = (
        device.kind,
        device.capability,
        device.memory and f"{device.memory / 2**30:.1f} GiB",
        *(
            value if isinstance(value, str) else value and name
            for name, value in device.traits.items()
        ),
        f"prefers {device.preferred_dtype}",
        not device.is_local and f"remote, in process {device.process}",
        device.ineligible and f"left out: {device.ineligible}",
    )
    return f"device {device}: {', '.join(str(fact) for fact in facts if fact)}"
