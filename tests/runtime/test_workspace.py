"""Runs stop faulting their temporaries in."""

import platform

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.programs import store
from tests.runtime.models import finish, start_python

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc", reason="concerns glibc's allocator"
)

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
    # Now and then a block settles in the gap, and a few runs fault until it is made again.
    counts, sizes = zip(*[(faults(session), resident()) for _ in range(60)])
    assert sum(count < pages // 10 for count in counts) >= 15, counts
    attached = max(sizes)
assert resident() < attached - pages // 2
assert resident() < before + (1 << 24) // mmap.PAGESIZE
with session:
    faults(session)
"""


@pytest.mark.long
@pytest.mark.parametrize("input_dtypes", [(), ("float32",), ("float64",)])
def test_temporaries_stay_mapped_until_the_session_detaches(input_dtypes):
    finish(start_python(SCRIPT, *input_dtypes))


SCRAPS = """
import ctypes
from popxl._base import heap
from popxl.runtime.devices.workspace import _make_gap, _merge_scraps

libc, size = heap.libc(), 1 << 26
libc.memalign.argtypes, libc.memalign.restype = [ctypes.c_size_t] * 2, ctypes.c_void_p
gap = _make_gap(size + size // 4)
for _ in range(4):
    # This empties the cache, so that it takes the scraps.
    [libc.malloc(n) for n in range(24, 105, 16) for _ in range(7)]
    block = libc.memalign(64, size)
    libc.free(block)
    _merge_scraps(gap)
    assert block in gap
"""


def test_the_scraps_of_an_aligned_block_do_not_split_the_gap():
    finish(start_python(SCRAPS))


def test_nothing_keeps_the_memory_that_an_unaligned_input_is_copied_to():
    size = 1 << 20
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        stream, last = popxl.h2d_stream((size,), popxl.float32), popxl.variable(np.zeros(size))
        x = ops.host_load(stream)
        echo, previous = store(x), store(last + 0)
        ops.var_updates.copy_var_update_(last, x)
    data = np.ndarray(size, np.float32, raw := np.empty(4 * size + 68, np.uint8), 4)
    assert raw.ctypes.data % 16 == 0
    runs = []
    with popxl.Session(ir) as session:
        for value in (1, 2, 3):
            data[...] = value
            runs.append(session.run({stream: data}))
    for value, outputs in enumerate(runs, 1):
        np.testing.assert_array_equal(outputs[echo], value)
        np.testing.assert_array_equal(outputs[previous], value - 1)
