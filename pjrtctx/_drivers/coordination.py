"""Joining XLA's coordination service, which comes with jaxlib."""

import atexit
from contextlib import suppress
from functools import cache
from typing import Any

from pjrtctx._drivers import roll_call
from pjrtctx._process import jax_internals
from pjrtctx._types.errors import PlatformUnavailable
from pjrtctx._types.job import Job


class Membership:
    """This process's place in a job. `client` has the job's key-value store."""

    def __init__(self, job: Job) -> None:
        self.job, self._service = job, None
        deadlines = {"heartbeat_timeout": job.timeout, "shutdown_timeout": job.timeout}
        try:
            self.address = roll_call.attend(job)
            if job.process_index == 0:
                host, port = job._listens_on
                self._service = jax_internals.coordination_service(
                    f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
                    job.process_count,
                    cluster_register_timeout=job.timeout,
                    **deadlines,
                )
            self.client: Any = jax_internals.coordination_client(
                job.coordinator, job.process_index, init_timeout=job.timeout, **deadlines
            )
            self.client.connect()
        except (OSError, RuntimeError) as error:
            raise PlatformUnavailable(
                f"cannot join the job at {job.coordinator}: {error}"
            ) from None
        atexit.register(self._leave)

    def _leave(self) -> None:
        """Waits for the others, who would take a process that just vanished for a failed one."""
        with suppress(RuntimeError):
            self.client.shutdown()
        if self._service is not None:
            self._service.shutdown()


join = cache(Membership)  # a process joins once, whichever platforms it tries
