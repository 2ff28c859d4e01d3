"""The folder that the launcher puts on PYTHONPATH, so that Python's subprocesses get pjrtctx."""
