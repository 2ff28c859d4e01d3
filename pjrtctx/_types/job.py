"""One process's part in a job of several."""

import ipaddress
import os
import re
from dataclasses import KW_ONLY, dataclass
from typing import Self

from pjrtctx._types.errors import ArgumentError

DEFAULT_PORT = 29501  # one above torchrun's

# Each launcher's variables for the number of processes and this one's index, first in the whole
# job and then on this machine.
_LAUNCHERS = (
    ("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")),
    ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_NTASKS_PER_NODE", "SLURM_LOCALID"),
)


@dataclass(frozen=True)
class Job:
    """One process's part in a job of several processes, which share their devices.

    Attributes:
        coordinator: The "host:port" at which the other processes reach process 0.
        process_count: The number of processes in the job.
        process_index: The number of this process, from 0.
        timeout: The seconds that another process gets to arrive or to answer.
        bind_address: The "host:port" on which process 0 listens. By default it listens on every
            interface, unless `coordinator` is "localhost" or a loopback address.
        local_index: The number of this process among those on its machine. If it is given, the
            process opens only the GPU of that number, unless `visible_devices` says otherwise.

    Raises:
        ArgumentError: An address is not "host:port", or a number is out of range.
    """

    coordinator: str
    process_count: int
    process_index: int
    _: KW_ONLY
    timeout: int = 60
    bind_address: str | None = None
    local_index: int | None = None

    def __post_init__(self) -> None:
        _split("coordinator", self.coordinator)
        _split("bind_address", self.coordinator if self.bind_address is None else self.bind_address)
        numbers = self.process_count, self.process_index, self.timeout, self.local_index or 0
        if not all(type(number) is int and 0 <= number < 2**31 - 2 for number in numbers):
            raise ArgumentError(f"a Job's count, indices and timeout must be whole, not {numbers}")
        if self.process_index >= self.process_count or not self.timeout:
            raise ArgumentError(f"{self} needs an index below its count, and a timeout above 0")

    @property
    def host_and_port(self) -> tuple[str, int]:
        """The two parts of `coordinator`."""
        return _split("coordinator", self.coordinator)

    @property
    def _listens_on(self) -> tuple[str, int]:
        """A machine's own name is no guide, because Debian resolves it to 127.0.1.1."""
        if self.bind_address is not None:
            return _split("bind_address", self.bind_address)
        host, port = self.host_and_port
        import socket

        everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        return host if is_loopback(host) else everywhere, port

    @classmethod
    def from_environment(
        cls, coordinator: str | None = None, *, timeout: int = 60, bind_address: str | None = None
    ) -> Self:
        """Returns the job that the variables of torchrun, Open MPI or Slurm describe.

        Raises:
            ArgumentError: No launcher has set its variables, or it names no coordinator.
        """
        for names in _LAUNCHERS:
            count, index, local_count, local_index = (os.environ.get(name, "") for name in names)
            if count.isdecimal() and index.isdecimal():
                shares_machine = local_index.isdecimal() and local_count != "1"
                return cls(
                    coordinator or _coordinator(),
                    int(count),
                    int(index),
                    timeout=timeout,
                    bind_address=bind_address,
                    local_index=int(local_index) if shares_machine else None,
                )
        listed = ", ".join(" and ".join(names[:2]) for names in _LAUNCHERS)
        raise ArgumentError(f"no launcher has set its variables, which are one of: {listed}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _split(field: str, address: str) -> tuple[str, int]:
    parts = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})", str(address))
    if not parts or not 0 < int(parts[2]) < 2**16:
        raise ArgumentError(f"Job.{field} must be host:port, not {address!r}")
    return parts[1].strip("[]"), int(parts[2])


def _coordinator() -> str:
    variable = os.environ.get
    if host := variable("MASTER_ADDR"):
        taken = variable("MASTER_PORT", "")  # torchrun's own store listens there
        port = int(taken) + 1 if taken.isdecimal() else DEFAULT_PORT
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    if nodes := variable("SLURM_STEP_NODELIST") or variable("SLURM_JOB_NODELIST"):
        first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # node[03-07],other
        job = variable("SLURM_JOB_ID", "")  # so that jobs on one node differ
        return f"{first}:{DEFAULT_PORT + (int(job) % 2000 if job.isdecimal() else 0)}"
    if launcher := re.search(r"tcp://([\d.]+)", variable("OMPI_MCA_orte_hnp_uri", "")):
        return f"{launcher[1]}:{DEFAULT_PORT}"
    raise ArgumentError(
        "the launcher does not say where process 0 is; pass coordinator='host:port'"
    )
