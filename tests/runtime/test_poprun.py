"""Jobs of real processes, which talk over loopback."""

import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from popxl.runtime.distributed import poprun
from tests.runtime.jobs import (
    POPRUN,
    ROOT,
    SUMMING,
    have_ended,
    launch,
    pids_printed,
    reach_state,
    started,
)


def test_two_instances_add_up():
    status, stdout, stderr = launch("--num-instances", 2, sys.executable, "-c", SUMMING, "once")
    assert (status, stdout.count("total 11")) == (0, 2), stderr


@pytest.mark.long
def test_two_instances_run_one_program(tmp_path):
    script = Path(__file__).with_name("instance_checks.py")
    status, stdout, stderr = launch(
        "--num-instances", 2, "--num-replicas", 4, sys.executable, script, tmp_path
    )
    assert (status, stdout.count("every check has held")) == (0, 2), stderr
    assert stderr.count("has 4 rows, but a run takes only num_host_transfers, 2") == 2


@pytest.mark.long
def test_instances_that_disagree_all_raise(tmp_path):
    script = Path(__file__).with_name("agreement_checks.py")
    status, stdout, stderr = launch(
        "--num-instances", 3, "--num-replicas", 6, sys.executable, script, tmp_path
    )
    assert (status, stdout.count("every check has held")) == (0, 3), stderr


@pytest.mark.long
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


@pytest.mark.long
def test_a_killed_instance_ends_the_job():
    with started([*POPRUN, "--num-instances", 2, sys.executable, "-c", SUMMING, "forever"]) as job:
        pids = pids_printed(job, 2, "total 11")
        os.kill(pids[0], signal.SIGKILL)
        _, stderr = job.communicate(timeout=30)
    assert job.returncode == 128 + signal.SIGKILL and "instance 0 got signal 9" in stderr
    assert have_ended(pids)


@pytest.mark.long
def test_a_failure_ends_the_others_and_all_output_is_prefixed(tmp_path):
    script = """
        if [ $POPXL_INSTANCE_INDEX = 0 ]; then
            trap '' TERM; sleep 600 & echo $!; printf unfinished >&2; touch "$0"; wait
        fi
        until [ -e "$0" ]; do sleep 0.05; done
        echo "$POPXL_CACHE_DIR $EXPORTED" >&2; echo hidden; exit 3
    """
    status, stdout, stderr = launch(
        *("--num-instances", 2, "--vipu-partition", "p", "--numa-aware=1", "--host", "localhost"),
        *("--executable-cache-path", "kept", "--only-output-from-instance", 0),
        "--mpi-local-args=-x EXPORTED=too",
        *("--", "sh", "-c", script, tmp_path / "ready"),
        POPXL_LINK_TIMEOUT="1",
    )
    prefix, grandchild = stdout.split()
    assert (status, prefix) == (3, "[0]") and have_ended([grandchild])
    assert stderr.splitlines() == [
        "poprun: ignoring --numa-aware, --vipu-partition: only IPUs need that",
        "[1] kept too",
        "poprun: ending the job, because instance 1 exited with 3",
        "[0] unfinished",
    ]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.long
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
        ("--mpi-local-args=-x true", "-x in --mpi-local-args needs a variable"),
        ("--instance-mpi-local-args=1:-q true", "does not start with an instance"),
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


@pytest.mark.long
def test_a_missing_command_is_named():
    status, _, stderr = launch("./no such command")
    assert status == 127 and "cannot run './no such command'" in stderr


def test_the_instances_are_given_their_own_gpus(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,1,2,5,3")
    assert [share["CUDA_VISIBLE_DEVICES"] for share in poprun._gpu_shares(2)] == ["7,1", "2,5"]
    assert poprun._gpu_shares(6) == [{"JAX_PLATFORMS": "cpu"}] * 6
    assert "run on the CPU" in capsys.readouterr().err


@pytest.mark.long
def test_ctrl_z_suspends_the_whole_job_for_longer_than_the_link_timeout():
    instances = ["--num-instances", 2, sys.executable, "-c", SUMMING, "forever"]
    with started([*POPRUN, *instances], POPXL_LINK_TIMEOUT="2") as job:
        pids = pids_printed(job, 2, "total 11")
        job.send_signal(signal.SIGTSTP)
        assert reach_state([job.pid, *pids], "T")
        time.sleep(3)
        job.send_signal(signal.SIGCONT)
        assert reach_state(pids, "RS")
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(1.5)


def test_each_job_has_a_new_secret_and_meets_where_it_is_told(monkeypatch, capsys):
    monkeypatch.setattr(poprun, "Supervisor", supervisor := mock.MagicMock())
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "127.0.0.2:5000")
    for _ in range(2):
        poprun.main(["-v", "--num-instances", "2", "true"])
    given = [call.args[1] for call in supervisor().__enter__().start.call_args_list]
    assert {variables["POPXL_COORDINATOR"] for variables in given} == {"127.0.0.2:5000"}
    a, b, c, d = (variables["POPXL_JOB_SECRET"] for variables in given)
    assert a == b != c == d and a not in capsys.readouterr().err


@pytest.mark.long
def test_an_instance_that_exits_without_a_word_is_noticed():
    script = """
import os, popdist
from popxl.runtime.distributed import job
popdist.init()
job.exchange("meet") if popdist.getInstanceIndex() else os._exit(0)
"""
    status, _, stderr = launch("--num-instances", 2, sys.executable, "-c", script)
    assert status == 1 and "instance 0 has ended" in stderr


def test_arguments_for_mpirun_set_variables(capsys):
    args = poprun._parse(
        [
            *("--num-instances=2", "--mpi-global-args", "--tag-output -x A=1 -x HOME"),
            *("""--mpi-local-args=-x B='{"c": "d=e"}'""", "--mpi-local-args", "-x EMPTY="),
            *("--instance-mpi-local-args", "1:-x A=2 --allow-run-as-root", "true"),
        ]
    )
    first, second = poprun._settings(args, "127.0.0.1:1", "folder")
    assert (first["A"], second["A"]) == ("1", "2") and "HOME" not in first
    assert (second["B"], second["EMPTY"]) == ('{"c": "d=e"}', "")
    assert ["OMPI_ALLOW_RUN_AS_ROOT" in each for each in (first, second)] == [False, True]
    assert capsys.readouterr().err == "poprun: ignoring --tag-output in --mpi-global-args\n"
