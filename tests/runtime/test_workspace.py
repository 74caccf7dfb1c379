"""Runs stop faulting their temporaries in."""

import platform

import pytest

from tests.runtime.models import finish, start_python

SCRIPT = """
import mmap, resource
import numpy as np
import popxl
from popxl import ops
from tests.programs import store

def faults(session):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    assert session.run()[total] == 4096
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

def resident():
    return int(open("/proc/self/statm").read().split()[1])

ir = popxl.Ir()
with ir.main_graph:
    x = popxl.variable(np.ones((4096, 1)))
    (grown,) = ops.repeat(ir.create_graph(lambda t: t * 64, x + x.T), 2, x * x.T)
    total = store(grown[5, 7])
with popxl.Session(ir) as session:
    pages = session.report().temporary_bytes // mmap.PAGESIZE
    assert pages * mmap.PAGESIZE > 1 << 25
    counts = [faults(session) for _ in range(12)]
    assert min(counts) < pages // 10, counts
    attached = resident()
assert resident() < attached - pages // 2
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="concerns glibc's allocator")
@pytest.mark.long
def test_temporaries_stay_mapped_until_the_session_detaches():
    finish(start_python(SCRIPT))
