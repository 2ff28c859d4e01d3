"""Waits until every process of a job is there, at the address that XLA's service then takes.

XLA's own wait cannot be interrupted, and ends the process if a peer does not come.
"""

import socket
import time
from contextlib import ExitStack, suppress

from pjrtctx._types.job import Job, is_loopback

RETRY_SECONDS, GREETING_SECONDS = 0.1, 2
ALL_PRESENT = "all present"


def attend(job: Job) -> str:
    """Returns this machine's address on the way to the coordinator. Raises OSError."""
    deadline = time.monotonic() + job.timeout
    address, verdict = (_answer if job.process_index else _call)(job, deadline)
    if verdict != ALL_PRESENT:
        raise TimeoutError(verdict or "process 0 left")
    return address


def _call(job: Job, deadline: float) -> tuple[str, str]:
    family, _, _, _, address = socket.getaddrinfo(*job._listens_on, type=socket.SOCK_STREAM)[0]
    missing, peers = {_greeting(job, n): n for n in range(1, job.process_count)}, []
    with ExitStack() as stack:
        with socket.create_server(
            address, family=family, backlog=job.process_count, dualstack_ipv6=address[0] == "::"
        ) as server:
            while missing and (left := deadline - time.monotonic()) > 0:
                server.settimeout(left)
                with suppress(OSError):
                    peers.append(stack.enter_context(server.accept()[0]))
                    peers[-1].settimeout(GREETING_SECONDS)
                    missing.pop(peers[-1].recv(64), None)
        verdict = _absence(job, list(missing.values())) if missing else ALL_PRESENT
        reached_at = [peer.getsockname()[0].removeprefix("::ffff:") for peer in peers]
        own = min(reached_at, key=is_loopback, default=job.host_and_port[0])
        for peer in peers:
            with suppress(OSError):
                peer.sendall(f"{own} {verdict}".encode())
    return own, verdict


def _answer(job: Job, deadline: float) -> tuple[str, str]:
    while time.monotonic() < deadline:
        try:
            connection = socket.create_connection(job.host_and_port, GREETING_SECONDS)
        except OSError:
            time.sleep(RETRY_SECONDS)
            continue
        with connection:
            connection.sendall(_greeting(job, job.process_index))
            connection.settimeout(job.timeout + GREETING_SECONDS)
            outward, _, verdict = connection.recv(1000).decode(errors="replace").partition(" ")
            own = connection.getsockname()[0]
            # On process 0's machine, the way to it may be one that other machines do not have.
            return outward if is_loopback(own) else own, verdict
    return "", _absence(job, [0])


def _greeting(job: Job, index: int) -> bytes:
    return f"{index} of {job.process_count}".encode()


def _absence(job: Job, missing: list[int]) -> str:
    names = ", ".join(f"process {index}" for index in missing[:20])
    return f"{names} of {job.process_count} did not come within {job.timeout} s"
