import inspect
import subprocess
import sys

import pytest

import popxl_addons as addons

IMPORT = """
import sys

def refuse_processes(event, arguments):
    assert event not in ("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn"), arguments

sys.addaudithook(refuse_processes)
import popxl_addons
from jax._src import xla_bridge

assert not xla_bridge.backends_are_initialized()
assert not {"torch", "wandb", "mpi4py", "cppimport"} & set(sys.modules)
for name in "rts dot_tree named_replica_grouping array_munging remote transforms utils".split():
    assert getattr(popxl_addons, name).__name__ == f"popxl_addons.{name}"
"""


@pytest.mark.long
def test_importing_starts_nothing_and_needs_no_optional_package():
    done = subprocess.run(
        [sys.executable, "-c", IMPORT], capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0, done.stderr


def test_a_function_hides_the_module_of_its_name():
    from popxl_addons.seed_variable import seed_variable
    from popxl_addons.transforms.autodiff import autodiff
    from popxl_addons.transforms.repeat_graph import repeat_graph

    assert addons.seed_variable is seed_variable
    assert addons.transforms.autodiff is addons.autodiff is autodiff
    assert addons.transforms.repeat_graph.repeat_graph is repeat_graph
    assert inspect.ismodule(addons.ops) and addons.ops.host_load is addons.host_load
