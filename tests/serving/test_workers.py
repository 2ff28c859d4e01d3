"""Real servers and pools, whose application knows only of onnxruntime."""

import copy
import http.client
import json
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import onnx
import pytest
from dense import WEIGHTS, is_right
from support import environment, free_port, linux_only, python

import pjrtctx.onnx as ort
from pjrtctx import LoadError

RIGHT = ["pjrtctx", ["CPUExecutionProvider"], True]
GUNICORN = "gunicorn --workers 2 --bind 127.0.0.1:PORT dense:wsgi()"
SERVERS = {
    "gunicorn": GUNICORN,
    "preloaded": f"{GUNICORN} --preload",
    "uvicorn": "uvicorn --workers 2 --host 127.0.0.1 --port PORT --lifespan off dense:asgi",
}


def ask(port):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/")
        return json.loads(connection.getresponse().read())


@linux_only
@pytest.mark.parametrize("server", SERVERS)
def test_a_server_with_two_workers(path, tmp_path, server):
    arguments = SERVERS[server].replace("PORT", str(port := free_port())).split()
    command, workers = [sys.executable, "-m", "pjrtctx.onnx", "-m", *arguments], set()
    variables = environment(MODEL=str(path), HOME=str(tmp_path), XDG_RUNTIME_DIR=str(tmp_path))
    with subprocess.Popen(command, env=variables) as process, ThreadPoolExecutor(4) as pool:
        try:
            deadline = time.monotonic() + 120
            while len(workers) < 2 and time.monotonic() < deadline and process.poll() is None:
                with suppress(ConnectionRefusedError):
                    for *answer, worker in pool.map(ask, [port] * 8):
                        assert answer == RIGHT
                        workers.add(worker)
                time.sleep(0.05)
        finally:
            process.terminate()
    assert len(workers) == 2


@linux_only
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_each_kind_of_pool(path, method):
    code = """
        import json, multiprocessing, sys, dense, pjrtctx.onnx
        from concurrent.futures import ProcessPoolExecutor
        from functools import partial
        pjrtctx.onnx.install("cpu")
        session, context = dense.session(), multiprocessing.get_context(sys.argv[1])
        with context.Pool(2) as pool:
            assert all(pool.map(partial(dense.is_right, session), [1, 2, 3]))
            target = "__import__('pjrtctx').onnx._providers._overrides"
            assert pool.apply(eval, [target]) == ["cpu"]
        with ProcessPoolExecutor(2, context) as pool:
            print(json.dumps([each[:3] for each in pool.map(dense.answer, [4, 5])]))
    """
    assert json.loads(python(code, method, MODEL=path).stdout) == [RIGHT] * 2


@pytest.mark.frameworks
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loader(path, method):
    code = """
        import sys, dense, pjrtctx.onnx, torch
        pjrtctx.onnx.install()
        assert dense.is_right(dense.session())
        ways = {"num_workers": 2, "multiprocessing_context": sys.argv[1], "batch_size": None}
        loader = torch.utils.data.DataLoader(range(1, 7), collate_fn=dense.answer, **ways)
        answers = [*loader, *loader]
        print(len({each.pop() for each in answers}), *{repr(each) for each in answers})
    """
    assert python(code, method, MODEL=path).stdout.strip() == f"4 {RIGHT}"


def test_the_launcher_reaches_subprocesses_and_keeps_their_sitecustomize(path, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.is_customised = True")
    inner = "import sys, dense; assert sys.is_customised and 'pjrtctx' not in sys.modules; "
    inner += "print(dense.answer()[:3])"
    (tmp_path / "main.py").write_text(
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {inner!r}], check=True)"
    )
    variables = environment(MODEL=str(path))
    variables["PYTHONPATH"] += f":{tmp_path}"
    command = [sys.executable, "-m", "pjrtctx.onnx", tmp_path / "main.py"]
    assert subprocess.check_output(command, env=variables, text=True).strip() == str(RIGHT)


@pytest.mark.parametrize("executor", ["", "compiled"])
def test_workers_that_share_a_cache_compile_each_program_once(path, tmp_path, executor):
    code = """
        import sys, pjrtctx.onnx
        from dense import is_right
        from pjrtctx._model.plans import improver
        from pjrtctx._runtime.compiler import Compiler
        improver.STAKE, build = 0, Compiler._build
        Compiler._build = lambda *given: print("compiled") or build(*given)
        session = pjrtctx.onnx.InferenceSession(sys.argv[1], buckets={"n": [8]})
        while not session._model._runner.programs():
            assert is_right(session)
    """
    variables = {"PJRTCTX_CACHE_DIR": tmp_path / "shared", "PJRTCTX_EXECUTOR": executor}
    with ThreadPoolExecutor(3) as pool:
        done = list(pool.map(lambda _: python(code, path, **variables).stdout, range(3)))
    assert "".join(done).split() == ["compiled"]


class Named(ort.InferenceSession):
    def __init__(self, path, name):
        self.before = name
        super().__init__(path)
        self.after = name


def test_a_session_is_pickled_as_its_path_while_the_file_is_the_same(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    pickled = pickle.dumps(Named(path.name, "mine"))
    monkeypatch.chdir(path.anchor)
    path.write_bytes(path.read_bytes())  # as on another machine
    again = pickle.loads(pickled)
    assert len(pickled) < WEIGHTS.nbytes / 10
    assert (again.before, again.after, is_right(again)) == ("mine", "mine", True)

    path.write_bytes(path.read_bytes().replace(WEIGHTS.tobytes(), (-WEIGHTS).tobytes()))
    with pytest.raises(LoadError, match="not the model that the session was pickled with"):
        pickle.loads(pickled)
    assert is_right(pickle.loads(pickle.dumps(again)))
    path.unlink()
    assert is_right(copy.deepcopy(again))


def test_a_pickled_session_keeps_its_bytes_its_options_and_its_initializers(path):
    model = onnx.load(path)
    model.graph.initializer[0].raw_data = bytes(WEIGHTS.nbytes)
    onnx.save(model, path)
    options = ort.SessionOptions()
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(given := WEIGHTS.copy()))
    options.add_free_dimension_override_by_name("n", 3)
    sessions = [ort.InferenceSession(each, options) for each in (path, path.read_bytes())]
    given[...] = np.nan
    for again in pickle.loads(pickle.dumps(sessions)):
        assert is_right(again)
        assert again.get_outputs() == [ort.NodeArg("y", [3, 128], "tensor(float)")]
