"""Jobs that another launcher starts: how they meet, how safely, and what a wait shows."""

import contextlib
import shutil
import socket
import subprocess
import sys

import jax
import pytest

from popxl._base import jax_internals
from popxl.runtime.distributed import poprun
from tests.runtime.jobs import PATIENCE, SUMMING, free_port, launch, started

HAS_TLS = "jax_mtls_cert_file" in jax.config.values
ONCE = [sys.executable, "-c", SUMMING, "once"]
LOOPBACK_GLOO = """
import functools
from jax._src.lib import _jax
gloo = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
"""


def variables_in(text):
    return dict(pair.split("=") for pair in text.split())


@pytest.mark.long
def test_every_launcher_leads_to_the_job_and_past_a_proxy():
    port = free_port()
    launchers = [
        "SLURM_JOB_ID=5 SLURM_STEP_NODELIST=127.0.0.1 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=4"
        " SLURM_PROCID=0 SLURM_LOCALID=0",
        "OMPI_MCA_orte_hnp_uri=4096.0;tcp://127.0.0.1:1 OMPI_COMM_WORLD_SIZE=4"
        " OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_LOCAL_RANK=1",
        "OMPI_VERSION=5.0.7 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=2"
        f" OMPI_COMM_WORLD_LOCAL_RANK=2 POPXL_COORDINATOR=127.0.0.1:{port}",
        f"POPXL_NUM_INSTANCES=4 POPXL_INSTANCE_INDEX=3 POPXL_COORDINATOR=localhost:{port}",
    ]
    with contextlib.ExitStack() as stack:
        proxy = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        common = {
            "https_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}",
            "no_proxy": "",
            "JAX_COORDINATOR_PORT": str(port),
            "POPXL_JOB_SECRET": "since their job ids differ",
        }
        instances = [
            stack.enter_context(started(ONCE, **variables_in(text), **common)) for text in launchers
        ]
        for instance in instances:
            stdout, stderr = instance.communicate(timeout=PATIENCE)
            assert instance.returncode == 0 and "total 1111" in stdout, stderr
            assert all(line.startswith("popxl: Waiting") for line in stderr.splitlines())
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="It uses a second loopback address.")
def test_each_wait_is_shown_and_the_coordinator_binds_where_it_is_told():
    script = """
import popdist
from popxl.runtime import stopwatch
from popxl.runtime.distributed import job
stopwatch._FIRST_LOGGED_AFTER_SECONDS = 0.1
wait_for_the_test = input if popdist.getInstanceIndex() else str
popdist.init()
wait_for_the_test()
job.exchange("have tea")
"""
    command, port = [sys.executable, "-c", script], free_port()
    job = {"POPXL_NUM_INSTANCES": "2", "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.2:{port}"}
    elsewhere = {"POPXL_INSTANCE_INDEX": "0", "POPXL_COORDINATOR": f"127.0.0.1:{port}"}
    with started(command, **job, **elsewhere) as lost:
        assert any("Waiting for all 2 instances to join" in line for line in lost.stderr)
        while not accepts("127.0.0.2", port):
            assert lost.stderr.readline()
        assert not accepts("127.0.0.1", port)

    job["POPXL_COORDINATOR"] = f"127.0.0.2:{port}"
    with (
        started(command, **job, POPXL_INSTANCE_INDEX="0") as first,
        started(command, **job, POPXL_INSTANCE_INDEX="1") as second,
    ):
        assert any("popxl: Waiting for instance 1 to have tea..." in line for line in first.stderr)
        print(file=second.stdin, flush=True)
        assert (first.wait(PATIENCE), second.wait(PATIENCE)) == (0, 0)


@pytest.mark.long
def test_a_task_of_another_job_is_refused_and_the_job_goes_on():
    step = variables_in("SLURM_STEP_NODELIST=node7 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=0")
    step["JAX_COORDINATOR_PORT"] = str(free_port())
    with started(ONCE, **step, SLURM_JOB_ID="5", SLURM_PROCID="0") as first:
        status, _, stderr = launch(launcher=ONCE, **step, SLURM_JOB_ID="6", SLURM_PROCID="1")
        assert status == 1 and "belongs to another job" in stderr
        status, stdout, stderr = launch(launcher=ONCE, **step, SLURM_JOB_ID="5", SLURM_PROCID="1")
        assert (status, first.wait(PATIENCE)) == (0, 0) and "total 11" in stdout, stderr


@pytest.mark.long
def test_a_script_may_set_up_jax_itself():
    setup = """
import os, jax
address, rank = os.environ["POPXL_COORDINATOR"], int(os.environ["POPXL_INSTANCE_INDEX"])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
"""
    job = {"POPXL_NUM_INSTANCES": "2", "POPXL_COORDINATOR": f"127.0.0.1:{free_port()}"}
    command = [sys.executable, "-c", LOOPBACK_GLOO + setup + SUMMING, "once"]
    with started(command, **job, POPXL_INSTANCE_INDEX="0") as first:
        status, stdout, stderr = launch(launcher=command, **job, POPXL_INSTANCE_INDEX="1")
        assert (status, first.wait(PATIENCE)) == (0, 0) and "total 11" in stdout, stderr


def accepts(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@pytest.mark.parametrize(
    "setting", ["jax_distributed_verify_secure_credentials", "jax_mtls_cert_file"]
)
def test_security_that_cannot_be_had_is_refused(setting, monkeypatch, capsys):
    with pytest.raises(RuntimeError, match="secure coordinator"):
        jax_internals.tls_credentials({}, {setting: "true"})
    assert jax_internals.tls_credentials({}, {setting: False}) == {}
    monkeypatch.setenv(setting.upper(), "1")
    assert poprun.main(["--num-instances", "2", "true"]) == 2
    assert "secure coordinator" in capsys.readouterr().err


@pytest.mark.long
def test_an_instance_refuses_to_start_without_the_security_that_is_required():
    status, _, stderr = launch(
        launcher=ONCE,
        **variables_in("POPXL_NUM_INSTANCES=2 POPXL_INSTANCE_INDEX=0"),
        POPXL_COORDINATOR=f"127.0.0.1:{free_port()}",
        JAX_DISTRIBUTED_VERIFY_SECURE_CREDENTIALS="true",
    )
    assert status == 1 and "secure coordinator" in stderr


@pytest.mark.long
@pytest.mark.skipif(not (HAS_TLS and shutil.which("openssl")), reason="It needs TLS in JAX.")
def test_with_mutual_tls_only_those_with_a_certificate_join(tmp_path):
    def credentials(name):
        key, certificate = str(tmp_path / f"{name}.key"), str(tmp_path / f"{name}.pem")
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=job -addext"
        files = ["-keyout", key, "-out", certificate]
        subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1", *files], check=True)
        return {"JAX_MTLS_CERT_FILE": certificate, "JAX_MTLS_KEY_FILE": key}

    ours = credentials("ours")
    ours["JAX_MTLS_CA_FILE"] = ours["JAX_MTLS_CERT_FILE"]
    status, stdout, stderr = launch("--num-instances", 2, *ONCE, **ours)
    assert (status, stdout.count("total 11")) == (0, 2), stderr

    forged = " ".join(f"-x {name}={path}" for name, path in credentials("theirs").items())
    options = "--num-instances", 2, "--instance-mpi-local-args", f"1:{forged}"
    status, stdout, stderr = launch(*options, *ONCE, **ours)
    assert (status, stdout) == (1, "") and stderr.count("JAX_MTLS_* files") >= 2, stderr
