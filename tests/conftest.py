import os

import jax
import pytest

from popxl._base import fallback
from popxl._base.jax_internals import local_gpus
from popxl.runtime import session
from popxl.runtime.devices import selection


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="send every Session to a real GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "on_a_cpu: is about the CPU target, so `--gpu` skips it")
    if not config.getoption("--gpu"):
        # The tests assume a CPU. The variable is for the processes that they start.
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
        return
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        gpus = local_gpus()
    except RuntimeError as error:
        raise pytest.UsageError(f"These tests need a GPU. {error}") from None
    if not gpus:
        raise pytest.UsageError(
            "These tests need a GPU, but JAX finds none. Without one, `make test-cuda` compiles "
            "for an H100."
        )


@pytest.fixture(autouse=True)
def sessions_go_to_the_gpu_if_asked(request, monkeypatch):
    if not request.config.getoption("--gpu"):
        return
    if request.node.get_closest_marker("on_a_cpu"):
        pytest.skip("This test is about the CPU target.")
    device_for, device_count = session.device_for, selection._device_count

    def device_count_or_skip(program, placement, gpus):
        if 0 < gpus < (needed := device_count(program, placement, 0)):
            pytest.skip(f"The placement needs {needed} GPUs.")
        return device_count(program, placement, gpus)

    monkeypatch.setattr(session, "device_for", lambda kind, ipus: device_for("gpu", ipus))
    monkeypatch.setattr(selection, "_device_count", device_count_or_skip)


@pytest.fixture(autouse=True)
def skipped_rewrites(monkeypatch):
    """A rewrite that fails only warns and leaves the values right, so no other check sees it."""
    names, skip = [], fallback.skip
    monkeypatch.setattr(fallback, "skip", lambda *why: (names.append(why[0]), skip(*why)))
    yield names
    assert names == []
