"""Small programs for the tests of the Session."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import popxl
from popxl import ops
from popxl._base.jax_internals import cpu_devices
from tests.programs import load, store

DTYPES = [
    popxl.dtype.from_name(name)
    for names in (
        "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float8_143 float8_152",
        "bfloat16 float16 float32 float64 complex64 complex128",
    )
    for name in names.split()
]


def device_arrays():
    """Return the live arrays of the Sessions that use one CPU device."""
    return cpu_devices(1)[0].client.live_arrays()


def sample(dtype, shape, seed=0):
    """Return data that uses every byte of `dtype`, and has no NaN."""
    size = int(np.prod(shape)) * dtype.as_numpy().itemsize
    raw = np.random.default_rng(seed).integers(0, 2 if dtype is popxl.bool else 0x70, size)
    return raw.astype(np.uint8).view(dtype.as_numpy()).reshape(shape)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def mapped(path, data, mode="r+"):
    """Return a memmap of a new file that holds `data`."""
    data.tofile(path)
    return np.memmap(path, data.dtype, mode, shape=data.shape)


class Summer(NamedTuple):
    """A program that adds its input to `total` and sends that back, and adds 1 to `count`."""

    ir: popxl.Ir
    x: popxl.HostToDeviceStream
    y: popxl.DeviceToHostStream
    total: popxl.Tensor
    count: popxl.Tensor

    def step(self, session, amount=1):
        x = np.full(session._full_input_shape(self.x.shape), amount, np.float32)
        return session.run({self.x: x})[self.y]


def summer(initial=None, replicas=1, then=lambda amount: None):
    """Return a `Summer`. `then` adds further ops."""
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        total = popxl.variable(np.zeros(2, "f") if initial is None else initial, name="total")
        count = popxl.variable(0, name="count")
        x, amount = load(np.zeros(total.shape, np.float32), "x")
        total += amount
        count += 1
        then(amount)
        return Summer(ir, x, store(total), total, count)


KINDS = ("plain", "remote", "sharded", "remote sharded")


def growing(kind, data, amount, **options):
    """Add a variable of one of the `KINDS`, to which each run adds `amount`."""
    grouping = options.get("replica_grouping")
    if kind == "plain":
        handle = t = popxl.variable(data, **options)
    elif kind == "sharded":
        handle, t = popxl.replica_sharded_variable(data, **options)
    elif kind == "remote":
        shape = data.shape[1:] if grouping and grouping.num_groups > 1 else data.shape
        buffer = popxl.remote_buffer(shape, popxl.float32, entries=2)
        handle = popxl.remote_variable(data, buffer, 1, **options)
    else:
        buffer = popxl.replica_sharded_buffer(data.shape, popxl.float32, grouping, entries=2)
        handle = popxl.remote_replica_sharded_variable(data, buffer, 1, **options)
    if kind.startswith("remote"):
        ops.remote_store(buffer, 1, ops.remote_load(buffer, 1) + amount)
    else:
        t += amount
    return handle


def faulty(initial=None):
    """Return a `Summer` that has a fault, after it has added, if its input is 4 or more."""

    def store_at(amount):
        buffer = popxl.remote_buffer((2,), popxl.float32, entries=4)
        ops.remote_store(buffer, ops.cast(amount[0], popxl.int32), amount)

    return summer(initial, then=store_at)


def start_python(source, *arguments, **environment):
    """Start a script that can import the tests' helpers."""
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    return subprocess.Popen(
        [sys.executable, "-c", source, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    """Wait for a script, and return what it wrote to stdout and stderr."""
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err
