"""How JAX is started. That happens once in a process, so most tests start one."""

import importlib.util
import signal

import jax
import pytest

import popxl
from popxl._base import jax_internals
from tests.runtime.models import finish, start_python, summer

PRELUDE = """
import os, sys, time, jax, numpy as np, pytest, popxl
from tests.programs import run
from tests.runtime.models import summer
"""


without_gpu_plugins = pytest.mark.skipif(
    importlib.util.find_spec("jax_plugins") is not None, reason="JAX may find a real GPU here."
)


def output_of(script, *arguments, status=0, **variables):
    return finish(start_python(PRELUDE + script, *arguments, **variables), status)


@pytest.mark.long
@without_gpu_plugins
def test_starting_logs_nothing_and_leaves_no_trace_and_a_forked_child_is_refused():
    script = """
import logging
logging.basicConfig(level=logging.INFO)
before = dict(os.environ)
model = summer(replicas=2)
session = popxl.Session(model.ir, "ipu_hw", placement="spread")
with session:
    assert dict(os.environ) == before
    logging.getLogger("jax._src.xla_bridge").info("later lines get through")
    for call in (lambda: popxl.Session(model.ir), lambda: model.step(session)):
        if os.fork() == 0:
            os._exit("spawn" not in str(pytest.raises(RuntimeError, call).value))
        assert os.wait()[1] == 0
"""
    _, stderr = output_of(script, JAX_PLATFORMS="", PYTHONWARNINGS="ignore")
    assert stderr == "INFO:jax._src.xla_bridge:later lines get through\n"


@pytest.mark.long
def test_a_child_that_is_forked_before_jax_starts_can_run():
    script = """
if os.fork() == 0:
    print(run(lambda x: x + 1, np.int32(1)))
else:
    os.wait()
"""
    assert output_of(script)[0] == "2\n"


@pytest.mark.long
@pytest.mark.parametrize("failure", ["loud", "quiet", "plugin"])
@without_gpu_plugins
def test_a_gpu_backend_that_fails_is_reported_every_time(failure, tmp_path):
    script = """
from jax._src import hardware_utils
from jax.extend.backend import register_backend_factory

def broken():
    raise RuntimeError("the driver is too old")

hardware_utils.has_visible_nvidia_gpu = lambda: True
if sys.argv[1] == "plugin":
    import jax_plugins.broken
    jax_plugins.broken.initialize = broken
else:
    register_backend_factory("cuda", broken, priority=400, fail_quietly=sys.argv[1] == "quiet")
for device in ("ipu_hw", "gpu", "ipu_hw"):
    with pytest.raises(RuntimeError, match="(?s)failed to start.*the driver is too old"):
        popxl.Session(summer().ir, device)
assert run(lambda x: x + 1, np.int32(1)) == 2
os.environ["CUDA_VISIBLE_DEVICES"] = ""
popxl.Session(summer().ir, "ipu_hw")
"""
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / "broken.py").write_text("def initialize(): pass")
    path = f"import sys; sys.path.append({str(tmp_path)!r})"
    finish(start_python(path + PRELUDE + script, failure, JAX_PLATFORMS=""))


def test_only_a_missing_backend_means_that_there_is_no_gpu(monkeypatch):
    def failing(backend):
        raise RuntimeError("Backend 'cuda' failed to initialize: out of memory")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(jax, "local_devices", failing)
    with pytest.raises(RuntimeError, match="out of memory"):
        popxl.Session(summer().ir, "ipu_hw")


LATE_REPLICA = """
popxl._base.jax_internals.NO_TIMEOUT_SECONDS = int(sys.argv[1])

def late(x):
    x = x * jax.numpy.asarray(jax.device_put(1.0))  # This starts JAX while the op is traced.
    return jax.pure_callback(lambda x: time.sleep(float(x)) or x, x, x)

def build(x):
    return popxl.ops.collectives.replicated_all_reduce(popxl.custom_op(late)(x))

print(run(build, np.float32([0, 4]), replicas=2, placement="spread"))
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("own_limit", "status"),
    [("", -signal.SIGABRT), ("--xla_cpu_collective_call_terminate_timeout_seconds=60", 0)],
)
def test_a_collective_waits_for_as_long_as_we_say_unless_the_user_does(own_limit, status):
    """Our limit is cut to a second here, which shows that it is the one in force."""
    assert jax_internals.NO_TIMEOUT_SECONDS > 24 * 3600
    flags = f"--xla_cpu_collective_call_warn_stuck_timeout_seconds=1 {own_limit}"
    no_core_file = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    stdout, stderr = output_of(no_core_file + LATE_REPLICA, 1, status=status, XLA_FLAGS=flags)
    assert "of 1 seconds exceeded" in stderr if status else stdout == "[4. 4.]\n"
