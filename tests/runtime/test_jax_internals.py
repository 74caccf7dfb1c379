"""A JAX that has dropped something private is reported with a way out."""

import jax
import pytest
from jax._src.lib import _jax
from jaxlib import xla_client

from popxl._base import jax_internals


def test_without_private_cpu_clients(monkeypatch):
    jax.devices("cpu")  # JAX starts its own backend through the same function.
    monkeypatch.delattr(xla_client, "make_cpu_client")
    with pytest.raises(RuntimeError, match="JAX_NUM_CPU_DEVICES=4096"):
        jax_internals.cpu_devices(4096)


def test_without_the_distributed_service(monkeypatch):
    monkeypatch.delattr(_jax, "get_distributed_runtime_service")
    with pytest.raises(RuntimeError, match="no way to run several instances"):
        jax_internals.start_coordinator("127.0.0.1:0", 2, 20)
