"""Kernels in a process that idles, forks, ends, has threads, or did not compile them."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import popxl
from tests.runtime.jobs import launch
from tests.runtime.models import finish, start_python
from tests.targets.native.decoder import Decoder

pytestmark = pytest.mark.on_a_cpu

PRELUDE = """
import os, sys, numpy as np, popxl, pytest
from popxl.targets.cpu.native import library
from tests.targets.native.decoder import Decoder

def kernels():
    return sorted({name.split("_")[1] for name in library._linked})
"""
KERNELS = "['along', 'copy', 'share', 'sum', 'wait']\n"


def output_of(script, *arguments, status=0, **variables):
    return finish(start_python(PRELUDE + script, *arguments, **variables), status)[0]


def test_an_idle_process_uses_no_cpu():
    model = Decoder()
    with popxl.Session(model.ir, "cpu") as session:
        model.check(session, 20)
        time.sleep(0.3)  # The threads of NumPy's BLAS spin for longer than ours.
        start = time.process_time()
        time.sleep(0.2)
        assert time.process_time() - start < 0.01


@pytest.mark.long
def test_more_threads_than_there_can_be_jobs_on_offer_each_run_a_session():
    def work(seed):
        model = Decoder(seed=seed)
        with popxl.Session(model.ir, "cpu") as session:
            together.wait(120)
            model.check(session, 50)
        model.check_caches(session)

    together = threading.Barrier(10)
    with ThreadPoolExecutor(together.parties) as threads:
        list(threads.map(work, range(together.parties)))


@pytest.mark.long
def test_a_forked_child_is_refused_and_ends_without_harming_its_parent():
    script = """
model = Decoder()
with popxl.Session(model.ir, "cpu") as session:
    for _ in range(3):
        model.check(session)  # The helpers are still looking for work.
        if os.fork() == 0:
            sys.exit("spawn" not in str(pytest.raises(RuntimeError, model.check, session).value))
        assert os.wait()[1] == 0
    model.check(session)
model.check_caches(session)
print(kernels())
"""
    assert output_of(script) == KERNELS


@pytest.mark.long
def test_a_process_ends_with_its_own_status_while_helpers_look_for_work():
    script = """
from popxl.targets.cpu.native import pool

pool._LINGER_NANOSECONDS, model = 10**9, Decoder()
session = popxl.Session(model.ir, "cpu").__enter__()
model.check(session)
sys.exit(7)
"""
    output_of(script, status=7)


@pytest.mark.long
def test_a_cached_executable_brings_its_kernels_to_a_new_process(tmp_path):
    script = """
if sys.argv[1] == "again":
    library.compiled = None
model = Decoder(seed=len(sys.argv[1]))
with popxl.Session(model.ir, "cpu") as session:
    model.check(session)
print(session.report().cache_hit, kernels())
"""
    outputs = [output_of(script, x, POPXL_CACHE_DIR=str(tmp_path)) for x in ("once", "again")]
    assert outputs == [f"False {KERNELS}", f"True {KERNELS}"]


@pytest.mark.long
def test_without_vendor_kernels_llvm_is_never_loaded_even_for_the_cache(tmp_path):
    script = """
for setting in "0", "1", "0":
    os.environ["POPXL_VENDOR_KERNELS"], model = setting, Decoder(2)
    with popxl.Session(model.ir, "cpu") as session:
        model.check(session)
    model.check_caches(session)
    print(session.report().cache_hit, "llvmlite" in sys.modules)
"""
    assert (
        output_of(script, POPXL_CACHE_DIR=str(tmp_path)) == "False False\nFalse True\nTrue True\n"
    )


@pytest.mark.long
def test_without_llvmlite_the_plain_form_runs():
    script = """
sys.modules["llvmlite"], model = None, Decoder()
with popxl.Session(model.ir, "cpu") as session:
    model.check(session)
print(kernels())
"""
    stdout, stderr = finish(start_python(PRELUDE + script))
    assert stdout == "[]\n" and stderr.count("native kernels") == 1, stderr


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="It relies on where Linux puts a mapping.")
def test_kernels_link_when_the_only_small_holes_in_the_address_space_are_far_apart():
    script = """
import mmap
from popxl._base.heap import libc

def reserved(size):
    return libc().mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

def among_holes(objects, link=library.link):
    far = reserved(40 << 30)
    while reserved(mmap.PAGESIZE) > far:
        pass
    for i in range(1, 10):
        libc().munmap(far + i * (4 << 30), 2 * mmap.PAGESIZE)
    link(objects)

library.link = among_holes
from tests.targets.native.test_product import *
test_every_number_of_a_narrow_type_is_read_as_itself(FLOAT8[0])
test_any_size_gives_numpys_sums("host", FLOAT8[0], [1, 2, 3], "kn")
print(kernels())
"""
    assert "'sum'" in output_of(script)


@pytest.mark.long
def test_two_instances_keep_their_entries_by_address():
    script = """
for placement in "folded", "spread":
    model = Decoder("popdist")
    with popxl.Session(model.ir, "cpu", placement=placement) as session:
        model.check(session)
        session.weights_to_host()
        model.check_caches(session)
        session.weights_from_host()
        session.watch(model.total, model.inputs(session, np.float32(1), 99))
        model.check(session)
    model.check_caches(session)
print(kernels())
"""
    job = "--num-instances", 2, "--num-replicas", 4, sys.executable, "-c", PRELUDE + script
    status, stdout, stderr = launch(*job)
    assert (status, stdout.count(KERNELS)) == (0, 2), stderr
