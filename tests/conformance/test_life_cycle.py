import gc
import os

import numpy as np
import pytest
from support import ADD, floats

from pjrtctx import PlatformUnavailable

pytestmark = pytest.mark.sampled(4)

A, B = floats(2, 4)

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def test_owners_stay_alive(open_platform):
    executable = open_platform()[1].compile(ADD)
    gc.collect()
    (result,) = executable(A, B)
    del executable
    gc.collect()
    np.testing.assert_array_equal(result, A + B)


def test_use_after_close_raises_and_leaves_other_contexts_alone(open_platform, platform):
    ctx, closed = open_platform()
    executable, buffer = closed.compile(ADD), closed.put(A)
    (result,) = executable.run(A, B)
    ctx.close()
    ctx.close()
    uses = [ctx.auto_platform, ctx.report, buffer.wait, lambda: np.asarray(buffer)]
    uses += [lambda: executable(A, B), lambda: closed.put(A), lambda: closed.compile(ADD)]
    for use in uses:
        with pytest.raises(PlatformUnavailable, match="closed"):
            use()
    np.testing.assert_array_equal(result, A + B)
    np.testing.assert_array_equal(platform.compile(ADD).run(A, B)[0], A + B)


def test_closing_under_running_threads(script):
    done = script("""
        from concurrent.futures import ThreadPoolExecutor
        ctx, platform = connect()
        add, (a, b) = platform.compile(ADD), floats(2, 4)

        def work():
            while True:
                assert (np.asarray(add(platform.put(a), b)[0]) == a + b).all()

        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(work) for _ in range(4)]
            time.sleep(0.2)
            ctx.close()
        print({type(future.exception()).__name__ for future in futures})
    """)
    assert done.stdout.strip() == "{'PlatformUnavailable'}"


SQUARE = '''
    square = platform.compile("""
    func.func @main(%m: tensor<1000x1000xf32>) -> tensor<1000x1000xf32> {
      %p = stablehlo.dot %m, %m : (tensor<1000x1000xf32>, tensor<1000x1000xf32>)
          -> tensor<1000x1000xf32>
      return %p : tensor<1000x1000xf32>
    }""")
    matrix = platform.put(np.eye(1000, dtype=np.float32))
'''


def test_exit_with_work_in_flight_is_silent_and_keeps_the_status(script):
    code = f"""
    ctx, platform = connect(){SQUARE}
    results = [square(matrix) for _ in range(10)]
    view = np.from_dlpack(matrix, device="cpu")
    sys.exit(7)
    """
    done = script(code, status=7)
    assert (done.stdout, done.stderr) == ("", "")


@posix_only
def test_after_a_fork_only_the_cpus_plugin_works_and_the_others_raise(script, choice):
    done = script("""
        import warnings
        warnings.simplefilter("ignore")  # Python's own, about forking with threads
        a, b = floats(2, 4)

        def in_child(*uses):
            if pid := os.fork():
                assert os.waitpid(pid, 0)[1] == 0
                return
            for use in uses:
                try:
                    print(bool((use() == a + b).all()), flush=True)
                except pjrtctx.PlatformUnavailable as error:
                    print("spawn" in str(error) and "refused", flush=True)
            sys.exit()

        in_child(lambda: connect()[1].compile(ADD).run(a, b)[0])
        ctx, platform = connect()
        add, buffer = platform.compile(ADD), platform.put(a)
        opened = lambda: platform, lambda: connect()[1]
        anew = (lambda each=each: each().compile(ADD).run(a, b)[0] for each in opened)
        in_child(lambda: add.run(a, b)[0], lambda: np.asarray(buffer) + b, *anew)
        print(bool((add.run(a, b)[0] == a + b).all()))
    """)
    survives = choice[0] == "cpu" and not choice[1]
    assert done.stdout.split() == ["True", *["True" if survives else "refused"] * 4, "True"]


@posix_only
@pytest.mark.parametrize("work", ["loop.run(10**12)", "platform.compile(huge)", "queue()"])
def test_one_ctrl_c_is_enough(script, work):
    code = f"""
    import signal, threading
    ctx, platform = connect(){SQUARE}
    loop = platform.compile(LOOP)
    type = "tensor<4xf32>"
    steps = "".join(
        f"%v{{n + 1}} = stablehlo.reverse %s{{n}}, dims = [0] : {{type}}\\n"
        f"%s{{n + 1}} = chlo.digamma %v{{n + 1}} : {{type}} -> {{type}}\\n" for n in range(3000))
    steps += f"return %s3000 : {{type}}"
    huge = f"func.func @main(%s0: {{type}}) -> {{type}} {{{{ {{steps}} }}}}"

    def queue():
        while True:
            square(matrix)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        with ctx:
            {work}
    except KeyboardInterrupt:
        sys.exit(3)
    """
    assert script(code, status=3, timeout=60).stderr == ""


@posix_only
@pytest.mark.sampled(1)
@pytest.mark.parametrize("work", ["interruptibly(platform._backend.client, linger)", "calling()"])
def test_exit_leaves_abandoned_threads_inside_jaxlib_alone(script, work):
    code = f"""
    import signal
    from pjrtctx._compiler.ir import mlir
    from pjrtctx._runtime.interrupts import interruptibly

    def visit(operation):
        os.kill(os.getpid(), signal.SIGINT)
        while True:
            time.sleep(0.001)

    def linger():
        with mlir.new_context():
            mlir.ir.Module.parse(ADD).operation.walk(visit)

    class SlowToEnd:
        def __del__(self, sleep=time.sleep):
            sleep(0.2)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.slow, (ctx, platform) = SlowToEnd(), connect()
    call = "stablehlo.custom_call @f() {{has_side_effect = true}} : () -> ()"
    program = "func.func @main() {{ %s return }}" % call
    calling = platform.compile(program, callbacks={{"f": linger}})
    try:
        {work}
    except KeyboardInterrupt:
        sys.exit(3)
    """
    assert script(code, status=3, timeout=60).stderr == ""


def test_waits_block_and_do_not_spin(script):
    code = f"""
    ctx, platform = connect(){SQUARE}
    square.run(matrix)
    for _ in range(20):
        (matrix,) = square(matrix)
    wall, spent = time.monotonic(), time.thread_time()
    matrix.wait()
    print(time.thread_time() - spent < 0.01 + (time.monotonic() - wall) / 4)
    """
    assert script(code).stdout.strip() == "True"
