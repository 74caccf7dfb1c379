"""Jobs of real processes, which talk over loopback."""

import contextlib
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from popxl.runtime.distributed import poprun

ROOT = Path(__file__).parents[2]
POPRUN = [sys.executable, "-m", "popxl.runtime.distributed.poprun"]
PATIENCE = 90

SUMMING = """
import os, sys, time
import numpy as np
import popdist, popxl
from tests.programs import load, store

rank, ir = popdist.getInstanceIndex(), popxl.Ir("popdist")
with ir.main_graph:
    stream, x = load(np.int32(0))
    total = store(popxl.ops.collectives.replicated_all_reduce(x))
with popxl.Session(ir) as session:
    print("total", session.run({stream: np.int32(10**rank)})[total], os.getpid(), flush=True)
    while sys.argv[1] == "forever":
        session.run({stream: np.int32(0)})
time.sleep(rank / 2)  # Instance 0 is done first, and the others must not notice.
"""


@contextlib.contextmanager
def started(command, **variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        list(map(str, command)),
        env=os.environ | {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def launch(*arguments):
    with started([*POPRUN, *arguments]) as process:
        stdout, stderr = process.communicate(timeout=PATIENCE)
    return process.returncode, stdout, stderr


def pids_printed(process, count, marker):
    """Return the number that ends each of the next `count` lines with `marker`, by instance."""
    lines = (line for line in process.stdout if marker in line)
    return [int(line.split()[-1]) for line in sorted(next(lines) for _ in range(count))]


def have_ended(pids):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        listing = ["ps", "-o", "stat=", "-p", ",".join(map(str, pids))]
        if all(s[0] == "Z" for s in subprocess.getoutput(" ".join(listing)).split()):
            return True
        time.sleep(0.05)
    return False


def test_two_instances_run_one_program(tmp_path):
    script = Path(__file__).with_name("instance_checks.py")
    status, stdout, stderr = launch(
        "--num-instances", 2, "--num-replicas", 4, sys.executable, script, tmp_path
    )
    assert (status, stdout.count("every check has held")) == (0, 2), stderr


def test_two_instances_train_to_the_weights_of_one(tmp_path, monkeypatch):
    pytest.importorskip("sklearn")
    script, two, one = ROOT / "examples" / "digits.py", tmp_path / "two.npz", tmp_path / "one.npz"
    training = [script, "--epochs", "2", "--save"]
    status, _, stderr = launch(
        "--num-instances=2", "--num-replicas=4", sys.executable, *training, two
    )
    assert status == 0, stderr
    monkeypatch.setattr(sys, "argv", [*map(str, [*training, one]), "--replicas", "4"])
    runpy.run_path(str(script), run_name="__main__")
    with np.load(one) as expected, np.load(two) as found:
        assert found.files == expected.files != []
        for name in expected.files:
            np.testing.assert_allclose(found[name], expected[name], atol=1e-5)


def test_a_killed_instance_ends_the_job():
    with started([*POPRUN, "--num-instances", 2, sys.executable, "-c", SUMMING, "forever"]) as job:
        pids = pids_printed(job, 2, "total 11")
        os.kill(pids[0], signal.SIGKILL)
        _, stderr = job.communicate(timeout=30)
    assert job.returncode == 128 + signal.SIGKILL and "instance 0 got signal 9" in stderr
    assert have_ended(pids)


def test_a_failure_ends_the_others_and_all_output_is_prefixed(tmp_path):
    script = """
        if [ $POPXL_INSTANCE_INDEX = 0 ]; then
            trap '' TERM; sleep 600 & echo $!; printf unfinished >&2; touch "$0"; wait
        fi
        until [ -e "$0" ]; do sleep 0.05; done
        echo "$POPXL_CACHE_DIR" >&2; echo hidden; exit 3
    """
    status, stdout, stderr = launch(
        *("--num-instances", 2, "--vipu-partition", "p", "--numa-aware=1", "--host", "localhost"),
        *("--executable-cache-path", "kept", "--only-output-from-instance", 0),
        *("--", "sh", "-c", script, tmp_path / "ready"),
    )
    prefix, grandchild = stdout.split()
    assert (status, prefix) == (3, "[0]") and have_ended([grandchild])
    assert stderr.splitlines() == [
        "poprun: ignoring --numa-aware, --vipu-partition: only IPUs and MPI need that",
        "[1] kept",
        "poprun: ending the job, because instance 1 exited with 3",
        "[0] unfinished",
    ]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_instance_outlives_the_launcher(number, status):
    if number == signal.SIGKILL and sys.platform != "linux":
        pytest.skip("Only Linux tells a process that its parent has died.")
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with started([*POPRUN, "--num-instances", 2, "sh", "-c", "echo $$; exec sleep 600"]) as job:
            pids = pids_printed(job, 2, "]")
            job.send_signal(number)
            assert job.wait(30) == status and have_ended(pids)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--num-instances 2", "give a command"),
        ("--num-instances 0 true", "'0' is not a number from 1"),
        ("--num-instances 2 --num-replicas 3 true", "3 replicas cannot be shared equally"),
        ("--num-instance 2 true", "unrecognized arguments: --num-instance"),
        ("--only-output-from-instance 1 true", "there is no instance 1"),
        ("--host localhost,elsewhere true", "use srun or mpirun"),
    ],
)
def test_bad_arguments_start_nothing(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        poprun.main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        "--print-topology",
        "--offline-mode --numa-aware 1 --update-partition No --remove-partition=yes",
        "--mpi-global-args --tag-output -vv -H localhost --verbose",
    ],
)
def test_ignored_options_leave_the_command_whole(options, capsys):
    command = ["python", "train.py", "--offline-mode", "--num-replicas", "3"]
    args = poprun._parse(["--num-instances", "2", *options.split(), *command])
    assert (args.command, args.num_replicas) == (command, 2)
    assert options.split()[0] in capsys.readouterr().err


def test_a_missing_command_is_named():
    status, _, stderr = launch("./no such command")
    assert status == 127 and "cannot run './no such command'" in stderr


def test_the_instances_are_given_their_own_gpus(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,1,2,5,3")
    assert [share["CUDA_VISIBLE_DEVICES"] for share in poprun._gpu_shares(2)] == ["7,1", "2,5"]
    assert poprun._gpu_shares(6) == [{"JAX_PLATFORMS": "cpu"}] * 6
    assert "run on the CPU" in capsys.readouterr().err


def test_slurm_and_open_mpi_and_plain_variables_all_lead_to_the_job():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    launchers = [
        "SLURM_JOB_ID=5 SLURM_STEP_NODELIST=localhost"
        " SLURM_NTASKS=3 SLURM_PROCID=0 SLURM_LOCALID=0",
        "OMPI_MCA_orte_hnp_uri=4096.0;tcp://127.0.0.1:1 OMPI_COMM_WORLD_SIZE=3"
        " OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_LOCAL_RANK=1",
        f"POPXL_NUM_INSTANCES=3 POPXL_INSTANCE_INDEX=2 POPXL_COORDINATOR=localhost:{port}",
    ]
    with contextlib.ExitStack() as stack:
        instances = [
            stack.enter_context(
                started(
                    [sys.executable, "-c", SUMMING, "once"],
                    **dict(pair.split("=") for pair in variables.split()),
                    JAX_COORDINATOR_PORT=port,
                    no_grpc_proxy="127.0.0.1",
                )
            )
            for variables in launchers
        ]
        for instance in instances:
            stdout, stderr = instance.communicate(timeout=PATIENCE)
            assert (instance.returncode, stderr) == (0, "") and "total 111" in stdout
