"""Scripts that use mpi4py, under `poprun` and under a real `mpirun`, on one host."""

import importlib.util
import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from popxl._base.instance import Instance
from popxl.runtime.distributed import job
from tests.runtime.jobs import POPRUN, SUMMING, have_ended, launch

PYTHON = [sys.executable, "-c"]
TWO_INSTANCES = [*POPRUN, "--num-instances", "2", *PYTHON]
LOCAL_MPIRUN = "mpirun -n 2 --oversubscribe --mca oob_tcp_if_include lo --mca btl self,vader"

needs_mpi4py = pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="No mpi4py.")
needs_mpirun = pytest.mark.skipif(
    not shutil.which("mpirun")
    or (os.geteuid() == 0 and "OMPI_ALLOW_RUN_AS_ROOT" not in os.environ),
    reason="`mpirun` is missing, or would refuse to run as root.",
)

SHARING_A_FILE = """
import pathlib, sys, time
from mpi4py import MPI
import popdist

world, file = MPI.COMM_WORLD, pathlib.Path(sys.argv[2])
assert (world.rank, world.size) == (popdist.getInstanceIndex(), 2)
if world.rank == 0:
    time.sleep(0.5)
    file.write_text("filled")
world.Barrier()
# One string, since `mpirun` may put another rank's output between the arguments of `print`.
print(f"{file.read_text()} {world.allreduce(world.rank + 1)}")
"""


@pytest.mark.long
@needs_mpi4py
@needs_mpirun
@pytest.mark.parametrize(
    "launcher", [TWO_INSTANCES, [*LOCAL_MPIRUN.split(), *PYTHON]], ids=["poprun", "mpirun"]
)
def test_the_instances_are_one_mpi_world(launcher, tmp_path):
    script = SHARING_A_FILE + SUMMING
    status, stdout, stderr = launch(script, "once", tmp_path / "data", launcher=launcher)
    assert (status, stdout.count("filled 3"), stdout.count("total 11")) == (0, 2, 2), stderr


@pytest.mark.long
@needs_mpi4py
@needs_mpirun
def test_a_failure_ends_those_at_a_barrier_and_mpirun_too():
    script = """
import os
from mpi4py import MPI
os.system(f"pgrep -P {os.getpid()} -x 'mpirun|prterun'")
MPI.COMM_WORLD.Barrier()
MPI.COMM_WORLD.Barrier() if MPI.COMM_WORLD.rank else exit(3)
"""
    status, stdout, stderr = launch(script, launcher=TWO_INSTANCES, POPXL_LINK_TIMEOUT="1")
    _, mpirun = stdout.split()
    assert status == 3 and have_ended([mpirun]), stderr


@pytest.mark.long
@needs_mpi4py
@pytest.mark.parametrize("reason", ["`mpirun` cannot be run", "no slots today"])
def test_without_a_working_mpirun_the_script_stops_with_the_way_out(reason, tmp_path):
    if "mpirun" not in reason:
        (tmp_path / "mpirun").write_text(f"#!/bin/sh\necho {reason} >&2; exit 1")
        (tmp_path / "mpirun").chmod(0o755)
    script = "from mpi4py import MPI; print('went on')"
    status, stdout, stderr = launch(script, launcher=TWO_INSTANCES, PATH=str(tmp_path))
    assert (status, stdout) == (1, "") and "openmpi-bin" in stderr and reason in stderr


def test_an_mpi_that_sees_one_process_is_refused_on_joining(monkeypatch):
    world = SimpleNamespace(size=1)
    mpi = SimpleNamespace(COMM_WORLD=world, Is_initialized=lambda: True, Is_finalized=lambda: False)
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", mpi)
    with pytest.raises(RuntimeError, match="mpi4py sees only this process"):
        job._check_mpi_world(Instance(instances=2))
