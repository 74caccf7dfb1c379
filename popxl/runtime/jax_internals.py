"""Every use of what is not public JAX API."""

import functools
from typing import Any

import jax


def cpu_devices(count: int) -> list[Any]:
    """Return `count` CPU devices, whatever flags the process started with."""
    own = jax.local_devices(backend="cpu")
    if len(own) >= count:
        return own[:count]
    # A client has threads, so sizes are rounded up and each is made once.
    return _private_cpu_client(1 << (count - 1).bit_length()).devices()[:count]


@functools.cache
def _private_cpu_client(devices: int) -> Any:
    try:
        from jaxlib import xla_client

        return xla_client.make_cpu_client(num_devices=devices)
    except (ImportError, AttributeError, TypeError) as error:
        raise RuntimeError(
            f"jax {jax.__version__} offers no way to add CPU devices to a running process. Pass "
            f'`placement="folded"`, or set JAX_NUM_CPU_DEVICES={devices} before starting Python.'
        ) from error
