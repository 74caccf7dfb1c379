"""Makes the instances of a `poprun` job one MPI world, if the script imports mpi4py.

A process joins a world through the variables that `mpirun` gave it, but `poprun` starts the
instances itself. So the first one to import mpi4py has `mpirun` start a placeholder for each rank,
which writes its variables to the job's folder and then sleeps. Each instance adopts the variables
of its rank, and imports the real mpi4py. A job that never imports mpi4py never runs `mpirun`.

This file is both the `mpi4py` that instances find first and the placeholders' script. It imports
only the standard library, so that placeholders start quickly and stay small.
"""

import fcntl
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

FOLDER = os.path.dirname(os.path.abspath(__file__))
# `poprun` holds this named pipe open, so reading it ends when `poprun` does, however it does.
KEEP_ALIVE = "keep-alive"

_MPI_PREFIXES = ("OMPI_", "OPAL_", "PMIX_", "PRTE_")
_DEFAULTS = {
    # The ranks are all on this host, so they use shared memory and loopback.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    # An instance that fails must exit without waiting for the others, for `poprun` to end them.
    "OMPI_MCA_async_mpi_finalize": "1",
}
_READY = b"placeholder ready"


def _run_placeholder(job: Path) -> None:
    variables = {name: text for name, text in os.environ.items() if name.startswith(_MPI_PREFIXES)}
    (job / f"{os.environ['OMPI_COMM_WORLD_RANK']}.mpi").write_text(json.dumps(variables))
    with (job / KEEP_ALIVE).open("rb") as keep_alive:
        os.write(1, _READY + b"\n")
        keep_alive.read()


def _start_mpirun(job: Path, ranks: int) -> str:
    """Return once every placeholder is ready, with "", or else with the reason why not."""
    command = ["mpirun", "-n", str(ranks), "--oversubscribe", "--bind-to", "none"]
    # In a Slurm allocation, `mpirun` would spread the placeholders over its hosts.
    variables = {name: text for name, text in os.environ.items() if not name.startswith("SLURM_")}
    log = job / "mpirun.log"
    try:
        with log.open("wb") as errors:
            mpirun = subprocess.Popen(
                [*command, sys.executable, "-I", "-S", __file__, job],
                env=_DEFAULTS | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
    except OSError as error:
        return f"`mpirun` cannot be run: {error.strerror}."
    assert mpirun.stdout
    ready = 0
    for line in mpirun.stdout:
        ready += line.count(_READY)
        if ready == ranks:
            return ""
    return f"`mpirun` exited with {mpirun.wait()}:\n{log.read_text(errors='replace')}"


def _join_world() -> None:
    job, ranks = Path(os.environ["POPXL_POPRUN_JOB"]), int(os.environ["POPXL_NUM_INSTANCES"])
    outcome = job / "mpirun.outcome"
    with (job / "mpirun.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not outcome.exists():
            outcome.write_text(_start_mpirun(job, ranks))
    if failure := outcome.read_text():
        raise ImportError(
            f"mpi4py would see only this process, and not all {ranks} instances. Under `poprun` it "
            "needs Open MPI's `mpirun`: install that (`openmpi-bin` on Debian), or start the "
            f"script with your own MPI's launcher in place of `poprun`. {failure}"
        )
    os.environ.update(json.loads((job / f"{os.environ['POPXL_INSTANCE_INDEX']}.mpi").read_text()))


if __name__ == "__main__":
    _run_placeholder(Path(sys.argv[1]))
elif __name__ == "mpi4py":
    if "POPXL_POPRUN_JOB" in os.environ:
        _join_world()
    # An import statement yields whatever `sys.modules` holds once this file has run.
    sys.path[:] = [entry for entry in sys.path if entry != FOLDER]
    del sys.modules["mpi4py"]
    importlib.import_module("mpi4py")
