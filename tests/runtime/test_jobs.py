"""Jobs of two processes, on loopback only."""

import os
import socket
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import REPOSITORY, environment, free_port, identity, linux_only, python

from pjrtctx import ArgumentError, Context, CreateOptions, Job, PlatformUnavailable, export

pytestmark = [linux_only, pytest.mark.sampled(2)]

JOIN = """
import os, sys, time
import numpy as np
import pjrtctx
job = pjrtctx.Job.from_environment(timeout=int(os.environ["TIMEOUT"]))
ctx = pjrtctx.Context()
platform = ctx.platform("cpu", pjrtctx.CreateOptions(job=job))
"""


def launch(*command, ranks=(0, 1), timeout=60):
    """As torchrun would. Returns each process's status, output and errors."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port() - 1), "WORLD_SIZE": "2"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen(
            [sys.executable, *command],
            env=environment(**shared, RANK=str(rank), TIMEOUT=str(timeout)),
            **streams,
        )
        for rank in ranks
    ]
    try:
        return [(*each.communicate(timeout=120), each.returncode) for each in processes]
    finally:
        for each in processes:
            each.kill()


@pytest.fixture(scope="module")
def all_reduce(tmp_path_factory):
    mesh = AbstractMesh((2,), ("p",), axis_types=(AxisType.Auto,))
    x = jax.ShapeDtypeStruct((2, 3), np.float32, sharding=NamedSharding(mesh, P("p")))
    both = jax.shard_map(
        lambda x: (jax.lax.psum(x, "p"), -x), mesh=mesh, in_specs=P("p"), out_specs=(P(), P("p"))
    )
    export.save(both, path := tmp_path_factory.mktemp("job") / "m", x)
    return path


def test_each_process_feeds_and_reads_its_own_part(all_reduce):
    code = """
        ctx.print_available_platforms(platform)
        own = np.float32([[1, 2, 3]]) * 10**job.process_index
        total, negated = platform.load(sys.argv[1])(lambda index: own)
        ((index, part),) = negated.shards
        assert index[0].start == job.process_index and (np.asarray(part) == -own).all()
        assert (platform.compile(sys.argv[2]).run(total)[0] == np.asarray(total)).all()
        try:
            np.asarray(negated)
        except pjrtctx.ArgumentError as error:
            print(np.asarray(total), ".shards" in str(error))
        rows = [line.split() for name in ("tcp", "tcp6") for line in open(f"/proc/net/{name}")]
        port = f":{job.host_and_port[1]:04X}"
        listening = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(port)]
        assert listening and all("0100007F:" in address for address in listening), listening
    """
    for rank, (output, errors, status) in enumerate(
        launch("-c", JOIN + textwrap.dedent(code), all_reduce, identity("tensor<1x3xf32>"))
    ):
        assert status == 0, errors
        assert f"remote, in process {1 - rank}" in output
        assert "[[11. 22. 33.]] True" in output


def test_the_tensor_parallel_example_alone_and_in_two_processes(tmp_path):
    example = REPOSITORY / "examples/tensor_parallel"
    subprocess.run([sys.executable, example / "export.py", tmp_path], check=True)
    alone = subprocess.check_output([sys.executable, example / "run.py", tmp_path], text=True)
    for output, errors, status in [(alone, "", 0), *launch(example / "run.py", tmp_path)]:
        assert (status, output.splitlines()[-1]) == (0, "Matches NumPy: True"), errors
    command = "compare", tmp_path / "model.jaxexport", "--weights", tmp_path / "model.safetensors"
    subprocess.run(
        [sys.executable, "-m", "pjrtctx", *command, "--platform=cpu", "--against=jaxlib"],
        check=True,
    )


@pytest.mark.parametrize("rank", [0, 1])
def test_a_peer_that_never_joins_is_named(rank):
    ((_, errors, status),) = launch("-c", JOIN, ranks=[rank], timeout=2)
    assert status == 1, errors
    assert "PlatformUnavailable" in errors
    assert f"process {1 - rank}" in errors


@pytest.mark.parametrize("victim", [0, 1])
def test_a_peer_that_is_killed_during_a_run_is_named(all_reduce, victim):
    code = f"""
        model = platform.load(sys.argv[1])
        for step in range(10**9):
            if step == 3 and job.process_index == {victim}:
                os.kill(os.getpid(), 9)
            model(np.ones((2, 3), np.float32))[0].wait()
    """
    _, errors, status = launch("-c", JOIN + textwrap.dedent(code), all_reduce, timeout=8)[
        1 - victim
    ]
    assert status != 0
    assert ("leader task", "Task 1")[victim] in errors, errors  # XLA's words


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = Job(f"127.0.0.1:{server.getsockname()[1]}", 2, 0)
        with pytest.raises(PlatformUnavailable, match=r"cannot join the job.*in use"):
            Context().platform("cpu", CreateOptions(job=job))


def test_a_gpu_plugin_gets_the_key_value_store(standin):
    library = standin()
    code = f"""
        import sys, pjrtctx
        options = pjrtctx.CreateOptions(job=pjrtctx.Job("127.0.0.1:{free_port()}", 1, 0))
        pjrtctx.Context(plugins={{"cuda": sys.argv[1]}}).platform("cuda", options)
    """
    python(code, library)
    # DEADLINE_EXCEEDED, then NOT_FOUND
    assert (
        "node_id=0 num_nodes=1 same=1 failed=4 failed=5"
        in library.with_suffix(".record").read_text()
    )


@pytest.mark.parametrize(
    ("variables", "coordinator"),
    [
        ("WORLD_SIZE=4 RANK=3 MASTER_ADDR=head MASTER_PORT=1234", "head:1235"),
        (
            "SLURM_NTASKS=4 SLURM_PROCID=3 SLURM_JOB_ID=7 SLURM_STEP_NODELIST=n[03-05,9],m",
            "n03:29508",
        ),
        (
            "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_MCA_orte_hnp_uri=1.0;tcp://127.0.0.9,127.0.0.8:5",
            "127.0.0.9:29501",
        ),
    ],
)
def test_launchers_variables(monkeypatch, variables, coordinator):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(ArgumentError, match="no launcher"):
        Job.from_environment()
    os.environ.update(pair.split("=") for pair in variables.split())
    assert Job.from_environment() == Job(coordinator, 4, 3)


@pytest.mark.parametrize(
    ("coordinator", "bind_address", "hosts"),
    [
        ("localhost:7", None, ["localhost"]),
        ("127.0.1.1:7", None, ["127.0.1.1"]),
        ("[::1]:7", None, ["::1"]),
        ("head:7", None, ["::", "0.0.0.0"]),
        ("head:9", "127.0.0.2:7", ["127.0.0.2"]),
    ],
)
def test_where_the_coordinator_would_listen(coordinator, bind_address, hosts):
    host, port = Job(coordinator, 2, 0, bind_address=bind_address)._listens_on
    assert host in hosts
    assert port == 7


@pytest.mark.parametrize(
    ("variables", "index"),
    [
        ("WORLD_SIZE=4 RANK=3 LOCAL_RANK=1", 1),
        ("WORLD_SIZE=4 RANK=3 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1", None),
        ("SLURM_NTASKS=4 SLURM_PROCID=3 SLURM_LOCALID=2", 2),
        ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=3", 3),
    ],
)
def test_local_ranks(monkeypatch, variables, index):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    assert Job.from_environment("localhost:7").local_index == index
