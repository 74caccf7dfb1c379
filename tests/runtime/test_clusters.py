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
wait_for_the_test()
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
        if not (3, 12) <= sys.version_info < (3, 12, 3):  # These start no thread in `atexit`.
            assert any("Waiting for the other instances to end" in line for line in first.stderr)
        print(file=second.stdin, flush=True)
        assert (first.wait(PATIENCE), second.wait(PATIENCE)) == (0, 0)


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
def test_the_coordinator_speaks_mutual_tls(tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=job -addext"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1", *files], check=True)
    handshake = """
import os, socket, ssl
host, port = os.environ["POPXL_COORDINATOR"].split(":")
context = ssl.create_default_context(cafile=os.environ["JAX_MTLS_CA_FILE"])
context.load_cert_chain(os.environ["JAX_MTLS_CERT_FILE"], os.environ["JAX_MTLS_KEY_FILE"])
context.set_alpn_protocols(["h2"])
print(context.wrap_socket(socket.create_connection((host, port)), server_hostname=host).version())
"""
    status, stdout, stderr = launch(
        *("--num-instances", 2, sys.executable, "-c", SUMMING + handshake, "once"),
        JAX_MTLS_CERT_FILE=certificate,
        JAX_MTLS_KEY_FILE=key,
        JAX_MTLS_CA_FILE=certificate,
    )
    assert (status, stdout.count("total 11"), stdout.count("TLSv1")) == (0, 2, 2), stderr
