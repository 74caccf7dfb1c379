"""Runs stop faulting their temporaries in."""

import platform

import pytest

from tests.runtime.models import finish, start_python

SCRIPT = """
import mmap, resource, sys
import numpy as np
import popxl
from popxl import ops
from tests.programs import store

def faults(session):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    assert session.run(inputs)[total] == 4096
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

def resident():
    return int(open("/proc/self/statm").read().split()[1])

def unaligned_ones(shape, dtype):
    raw = np.empty(np.prod(shape) * 8 + 128, np.uint8)
    array = np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64 + 16)
    array[...] = 1
    return array

ir, inputs = popxl.Ir(), {}
with ir.main_graph:
    x = popxl.variable(np.ones((4096, 1)))
    for dtype in sys.argv[1:]:
        stream = popxl.h2d_stream((4096, 2048), popxl.float32)
        inputs[stream] = unaligned_ones(stream.shape, dtype)
        x = x * ops.host_load(stream)[:, :1]
    (grown,) = ops.repeat(ir.create_graph(lambda t: t * 64, x + x.T), 2, x * x.T)
    total = store(grown[5, 7])
session = popxl.Session(ir)
before = resident()
with session:
    pages = session.report().temporary_bytes // mmap.PAGESIZE
    assert pages * mmap.PAGESIZE > 1 << 25
    counts = [faults(session) for _ in range(12)]
    assert min(counts) < pages // 10, counts
    attached = resident()
assert resident() < attached - pages // 2
assert resident() < before + (1 << 24) // mmap.PAGESIZE
with session:
    faults(session)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="concerns glibc's allocator")
@pytest.mark.long
@pytest.mark.parametrize("input_dtypes", [(), ("float32",), ("float64",)])
def test_temporaries_stay_mapped_until_the_session_detaches(input_dtypes):
    finish(start_python(SCRIPT, *input_dtypes))
