"""The uses of private JAX API. If JAX has dropped one, that is reported with a way out."""

import jax
import numpy as np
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
        jax_internals.start_store("127.0.0.1:0", 2)


def test_without_its_labels_a_program_keeps_its_device_and_its_donation():
    device = jax_internals.cpu_devices(2)[1]
    x = jax.device_put(np.float32([1, 2]), device)
    lowered = jax.jit(lambda x: x + x, donate_argnums=0, out_shardings=x.sharding).lower(x)
    labels = "sdy.sharding ", "jax.result_info "
    assert all(label in lowered.as_text() for label in labels)

    jax_internals.drop_labels(lowered)

    assert not any(label in lowered.as_text() for label in labels)
    doubled = lowered.compile()(x)
    assert x.is_deleted()
    assert doubled.committed
    assert doubled.devices() == {device}
    np.testing.assert_array_equal(doubled, [2, 4])
