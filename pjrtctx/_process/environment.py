"""Environment variables, such as those that native libraries read as they start."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"

_lock = threading.RLock()


@contextmanager
def default_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets those that the user has not, and removes them again so that JAX never sees them."""
    with _lock:
        added = {name: value for name, value in variables.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                os.environ.pop(name, None)
