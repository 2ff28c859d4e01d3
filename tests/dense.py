"""A one-layer model's check, and the applications and jobs that serve it in other processes."""

import json
import os
from functools import cache

import numpy as np

WEIGHTS = np.random.default_rng(0).standard_normal((128, 128), "f") / 11


def is_right(session, rows=3):
    x = np.random.default_rng(rows).standard_normal((rows, 128), "f")
    expected = np.tanh(np.einsum("ij,jk", x, WEIGHTS))  # OpenBLAS can hang a fork under load
    return bool(np.allclose(session.run(None, {"x": x})[0], expected, atol=1e-4))


@cache
def session():
    import onnxruntime

    return onnxruntime.InferenceSession(os.environ["MODEL"])


def answer(rows=3):
    runtime = type(session()).__module__.partition(".")[0]
    return [runtime, session().get_providers(), is_right(session(), rows), os.getpid()]


def wsgi():
    is_right(session())  # as servers warm up

    def application(_, start_response):
        start_response("200 OK", [])
        return [json.dumps(answer()).encode()]

    return application


async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": json.dumps(answer()).encode()})
