"""A forked child uses its parent's models on the CPU, whatever the parent was doing."""

import textwrap

import pytest
from support import WHOLE, linux_only, python

pytestmark = linux_only

START = """
import os, signal, sys, threading, time, traceback, warnings
import numpy as np
import pjrtctx, pjrtctx.onnx as ort
from dense import is_right
from support import ADD, floats
warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about forking with threads

def in_child(work):
    if not (pid := os.fork()):
        signal.alarm(100)
        try:
            os._exit(0 if work() else 1)
        except BaseException:
            traceback.print_exc()
            os._exit(2)
    assert (status := os.waitpid(pid, 0)[1]) == 0, status
    return True
"""


def script(code, *args, **variables):
    return python(START + textwrap.dedent(code), *args, **variables)


@pytest.mark.parametrize("executor", ["", "compiled"])
def test_many_forks_under_load(path, executor):
    code = """
    session, done, wrong = ort.InferenceSession(sys.argv[1], buckets={"n": [64]}), [], []
    assert is_right(session)

    def serve(is_loading):
        for rows in iter(lambda: np.random.randint(1, 60) * (not done), 0):
            own = ort.InferenceSession(sys.argv[1], buckets={"n": [64]}) if is_loading else session
            wrong.extend([rows] * (not is_right(own, rows)))

    threads = [threading.Thread(target=serve, args=[n == 0], daemon=True) for n in range(3)]
    [each.start() for each in threads]
    for n in range(int(sys.argv[2])):
        own = lambda: is_right(ort.InferenceSession(sys.argv[1], buckets={"n": [64]}), 2)
        in_child(lambda: is_right(session, 1 + n % 60) and (n % 10 or own()))
    assert all(each.is_alive() for each in threads) and not wrong
    done.append(True)
    [each.join() for each in threads]
    """
    assert script(code, path, 200 if WHOLE else 20, PJRTCTX_EXECUTOR=executor).stderr == ""


def test_a_fork_during_a_compile_does_not_wait_and_the_child_compiles(path, tmp_path):
    code = """
    from pjrtctx._process import helper
    session, waits, receive = ort.InferenceSession(sys.argv[1]), threading.Event(), helper._receive
    parent, go_on = os.getpid(), threading.Event()

    def slowly(pipe):
        if os.getpid() == parent:
            waits.set()
            go_on.wait()
        return receive(pipe)

    helper._receive = slowly
    (thread := threading.Thread(target=is_right, args=[session])).start()
    waits.wait()
    pjrtctx._process.forking.PATIENCE_SECONDS = 1000
    if not (pid := os.fork()):
        os._exit(not is_right(session))
    go_on.set()
    assert os.waitpid(pid, 0)[1] == 0
    thread.join()
    """
    script(code, path, PJRTCTX_EXECUTOR="compiled", PJRTCTX_CACHE_DIR=tmp_path / "empty")


def test_buffers_donation_callbacks_and_threads_in_children_and_grandchildren():
    script("""
    import ml_dtypes
    from concurrent.futures import ThreadPoolExecutor
    from pjrtctx._tools.doctor import CALLBACK
    platform, (a, b) = pjrtctx.Context().platform("cpu"), floats(2, 4)
    negate = platform.compile(CALLBACK, callbacks={"negate": np.negative})
    add, in_place = platform.compile(ADD), platform.compile(ADD, donate=[0])
    odd = [np.arange(-3, 4).astype(ml_dtypes.int4), floats(0, 3), np.array(True), floats(999)]
    kept, gone, state = platform.put(odd), platform.put(a), platform.put(a)
    gone.delete()

    def side_by_side():
        with ThreadPoolExecutor(4) as pool:
            return all((y == a + b).all() for (y,) in pool.map(add.run, [a] * 200, [b] * 200))

    def check():
        assert (np.asarray(unwaited) == a + b).all() and (negate.run(a)[0] == -a).all()
        assert all(np.array_equal(np.asarray(x), y) for x, y in zip(kept, odd)) and gone._deleted
        return side_by_side()

    def donate():
        return (np.asarray(in_place(in_place(state, b)[0], b)[0]) == a + b + b).all()

    assert side_by_side()
    (unwaited,) = add(a, b)
    in_child(lambda: check() and in_child(check) and donate())
    in_child(lambda: in_child(check))
    assert check() and donate()
    """)


def test_a_child_exits_in_good_order_whether_or_not_it_used_the_platform():
    done = script("""
    ctx, (a, b) = pjrtctx.Context(), floats(2, 4)
    add = ctx.platform("cpu").compile(ADD)
    for use in (int, lambda: add(a, b), ctx.close):
        if not (pid := os.fork()):
            use()
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    """)
    assert done.stderr == ""


def test_children_read_the_weights_that_the_parent_packed(path):
    script(
        """
    session = ort.InferenceSession(sys.argv[1])
    (weight,) = session._binding.weights.values()
    in_child(lambda: True)
    (address,) = [each.array.ctypes.data for each in weight._held]

    def check():
        assert is_right(session)
        (program,) = session._model.specialize(n=3)._runner.programs()
        assert [entry.buffer._pin() for _, entry in program.executable._weights] == [address]
        return [each.array.ctypes.data for each in weight._held] == [address] and is_right(session)

    in_child(check)
    """,
        path,
    )


def test_asking_for_the_providers_opens_nothing():
    script("""
    assert ort.get_available_providers() == ["CPUExecutionProvider"]
    ort.install("cpu")
    assert not pjrtctx._drivers.lifetime._process.opened_a_client
    """)
