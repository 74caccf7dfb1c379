"""The script that each of 2 instances of 2 replicas runs."""

import os
import socket
import stat
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal, assert_raises_regex

import popart
import popdist
import popxl
from popxl import ops
from popxl.ops import collectives
from popxl.runtime.distributed import job
from tests.mixture_of_experts import check_against_torch
from tests.programs import load, run, store

RANK = popdist.getInstanceIndex()
OWN = slice(2 * RANK, 2 * RANK + 2)
FOLDER = Path(sys.argv[1])


def plain_programs_stay_local():
    # Only one instance does this, before the job is joined and again after.
    if RANK == 1:
        total = run(collectives.replicated_all_reduce, np.int32([1, 2]), replicas=2, placement=2)
        assert_array_equal(total, [3, 3])


def everything_is_global_but_the_streams(placement):
    ir = popxl.Ir("popdist")
    ir.num_host_transfers = 2
    across, within = ir.replica_grouping(2, 2), ir.replica_grouping(1, 2)
    with ir.main_graph, popxl.in_sequence():
        stream, x = load(np.int32(0))
        results = [
            store(collectives.replicated_all_reduce(x, group=across)),
            store(collectives.replicated_all_gather(ops.host_load(stream))),
        ]
        grouped = popxl.variable([100, 200], replica_grouping=within)
        everyone = popxl.variable(0, retrieval_mode="all_replicas")
        sharded, shard = popxl.replica_sharded_variable(np.arange(7))
        for target in (grouped, everyone):
            ops.add_(target, x)
        ops.add_(shard, x)
        buffer = popxl.remote_buffer((), popxl.int32, 2)
        remote = popxl.remote_variable([10, 20], buffer, 1, replica_grouping=across)
        ops.remote_store(buffer, 1, ops.remote_load(buffer, 1) * x)

    data = np.int32([[1, 2, 3, 4], [5, 6, 7, 8]])
    with popxl.Session(ir, "cpu", placement=placement) as session:
        outputs = session.run({stream: data[:, OWN]})
    assert_array_equal(outputs[results[0]][0], [4, 6])
    assert_array_equal(outputs[results[1]][0], [data[1]] * 2)
    assert_array_equal(session.get_tensor_data(grouped), [101, 203])
    assert_array_equal(session.get_tensor_data(everyone), [1, 2, 3, 4])
    assert_array_equal(session.get_tensor_data(sharded), [1, 2, 4, 5, 7, 8, 10])
    assert_array_equal(session.get_tensor_data(remote), [10, 40])


def experts_may_be_in_other_instances():
    for placement, assignment in (("folded", [0, 0, 0, 0]), ("spread", [0, 1, 0, 1])):
        ir = popxl.Ir("popdist")
        check_against_torch(ir, ir.replica_grouping_from_assignments(assignment), placement, OWN)


def streams_may_be_empty():
    ir, empty = popxl.Ir("popdist"), np.zeros((2, 0, 3), np.float32)
    with ir.main_graph:
        stream, x = load(empty[0])
        output = store(x + 1)
    with popxl.Session(ir, placement="spread") as session:
        assert session.run({stream: empty})[output].shape == empty.shape


def the_rows_of_all_instances_are_trimmed_with_one_warning():
    ir, rows = popxl.Ir("popdist"), np.arange(10, dtype=np.int32).reshape(5, 2)
    ir.num_host_transfers = 2
    with ir.main_graph, popxl.in_sequence():
        stream, x = load(np.int32(0))
        output = store(x * 100 + ops.host_load(stream))
    with popxl.Session(ir, "cpu") as session:
        for _ in range(2):
            assert_array_equal(session.run({stream: rows[:4]})[output][0], [2, 103])
        with assert_raises_regex(ValueError, "has 5 rows"):
            session.run({stream: rows})


def lookup():
    ir = popxl.Ir("popdist")
    with ir.main_graph:
        buffer = popxl.remote_buffer((3000,), popxl.float64, 2)
        weight = popxl.remote_variable(np.arange(3000) / 7, buffer, 1, downcast=False)
        offsets, offset = load(np.int32(0))
        rows = store(ops.remote_load(buffer, offset))
    return ir, weight, offsets, rows


def a_fault_in_one_raises_in_all():
    ir, weight, offsets, rows = lookup()
    job._LARGEST_MESSAGE_BYTES = 1 << 13
    with popxl.Session(ir, "cpu") as session:
        with assert_raises_regex(popart.popart_runtime_error, "is 9, which is out of range"):
            session.run({offsets: np.int32([0, 1, 0, 9])[OWN]})
        assert_array_equal(session.run({offsets: np.int32([0, 1])})[rows][:, 7], [0, 1])
    assert_array_equal(session.get_tensor_data(weight), np.arange(3000) / 7)


def the_cache_is_shared():
    os.environ["POPXL_CACHE_DIR"] = str(FOLDER / "cache")
    popxl.Session(lookup()[0])
    ir, _, offsets, rows = lookup()
    with popxl.Session(ir) as second:
        assert_array_equal(second.run({offsets: np.int32([1, 0])})[rows][:, 7], [1, 0])
    assert second.report().cache_hit and len(os.listdir(FOLDER / "cache")) == 1


def calls_that_differ_are_reported():
    with popxl.Session(lookup()[0]) as session, assert_raises_regex(RuntimeError, "same calls"):
        session.save_variables(FOLDER / "never") if RANK else popxl.Session(lookup()[0])


def the_instances_lock_together_or_not_at_all():
    os.environ |= {"POPXL_DEVICE_LOCK_DIR": str(FOLDER / "locks"), "POPXL_DEVICE_TIMEOUT": "0.2"}
    session = popxl.Session(lookup()[0], "ipu_hw")
    with session:
        pass
    if RANK == 1:  # As if it were on a second host, which another job has.
        os.environ["POPXL_DEVICE_LOCK_DIR"] = str(FOLDER / "other locks")
        own, os.environ["POPXL_POPRUN_JOB"] = os.environ["POPXL_POPRUN_JOB"], "rival"
        rival = popart.DeviceManager().acquireAvailableDevice()  # noqa: F841
        os.environ["POPXL_POPRUN_JOB"] = own
    with assert_raises_regex(RuntimeError, "Could not attach"):
        session.__enter__()
    assert not session.is_attached


def listening_hosts(pid):
    """Return the address of each TCP socket on which one of this job's processes listens."""
    links = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        if descriptor.exists() and stat.S_ISSOCK(descriptor.stat().st_mode):
            links.add(str(descriptor.stat().st_ino))
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    listening = [row[1].split(":")[0] for row in rows if row[3] == "0A" and row[9] in links]
    return [np.frombuffer(bytes.fromhex(text), ">u4").astype("=u4").tobytes() for text in listening]


def only_loopback_is_listened_on():
    loopback = socket.inet_aton("127.0.0.1")
    allowed = {loopback, socket.inet_pton(socket.AF_INET6, "::ffff:127.0.0.1")}
    if sys.platform == "linux":
        hosts = listening_hosts(os.getpid())
        assert hosts and set(hosts) <= allowed, hosts
        assert listening_hosts(os.getppid()) == []


def entry_points_share_their_state():
    ir = popxl.Ir("popdist")
    with ir.entry_point("add"):
        stream, x = load(np.int32(0))
        total = popxl.variable(0, retrieval_mode="all_replicas")
        total += x
    with ir.entry_point("sum", num_host_transfers=2, lazy=True), popxl.in_sequence():
        sums = store(collectives.replicated_all_reduce(total))
        ops.host_store(sums, total)
    with popxl.Session(ir, placement="folded") as session:
        for runs in (1, 2):
            session.run({stream: np.int32([1, 2, 3, 4])[OWN]}, entry_point="add")
            expected = runs * np.int32([[10] * 4, [1, 2, 3, 4]])
            assert_array_equal(session.run(entry_point="sum")[sums], expected[:, OWN])
    assert_array_equal(session.get_tensor_data(total), [2, 4, 6, 8])


def the_debugger_sees_every_instance():
    ir = popxl.Ir("popdist")
    ir.options.enableFloatingPointChecks = True
    with ir.main_graph, popxl.in_sequence():
        stream, x = load(np.float32(0))
        total = popxl.variable(0.0)
        with popxl.name_scope("roots"):
            root = ops.sqrt(x)
        total += collectives.replicated_all_reduce(root)
    data = np.float32([1, 4, 9, -1])
    with popxl.Session(ir, placement="folded") as session:
        with assert_raises_regex(popart.exception, "(?s)`sqrt` .* NaN.*on replica 3, in the scope"):
            session.run({stream: data[OWN]})
        roots = session.watch([root], {stream: data[OWN]})[root]
        assert_array_equal(roots, np.float32([[1], [2], [3], [np.nan]])[OWN])
        assert session.profile({stream: abs(data)[OWN]}).by_scope["roots"].seconds > 0
        session.run({stream: abs(data)[OWN]})
    assert session.get_tensor_data(total) == 7


def instances_may_leave_a_loop_apart():
    def step(go_on, left, x, group):
        total = collectives.replicated_all_reduce(x, group=group)
        return ops.greater(left, 1), left - 1, total + 1

    for size, turns, expected in ((1, [1, 2, 3, 4], [1, 2, 3, 4]), (2, [1, 3, 1, 3], [1, 7, 1, 7])):
        ir = popxl.Ir("popdist")
        with ir.main_graph:
            stream, left = load(np.int32(0))
            arguments = popxl.constant(True), left, left * 0
            graph = ir.create_graph(step, *arguments, ir.replica_grouping(size, size))
            result = store(ops.repeat_while(graph, *arguments)[2])
        with popxl.Session(ir, placement="folded") as session:
            assert_array_equal(session.run({stream: np.int32(turns)[OWN]})[result], expected[OWN])


def an_instance_that_has_ended_is_reported():
    ir, _, offsets, _ = lookup()
    session = popxl.Session(ir).__enter__()
    session.run({offsets: np.int32([0, 0])})
    if RANK == 1:
        for _ in range(2):
            with assert_raises_regex(RuntimeError, "instance 0 has ended"):
                session.save_variables(FOLDER / "never")
        with assert_raises_regex(popart.popart_runtime_error, "instance 0 has ended"):
            session.run({offsets: np.int32([0, 0])})


if __name__ == "__main__":
    plain_programs_stay_local()
    for each in ("spread", "folded"):
        everything_is_global_but_the_streams(each)
    for check in (
        plain_programs_stay_local,
        streams_may_be_empty,
        the_rows_of_all_instances_are_trimmed_with_one_warning,
        experts_may_be_in_other_instances,
        entry_points_share_their_state,
        instances_may_leave_a_loop_apart,
        a_fault_in_one_raises_in_all,
        the_debugger_sees_every_instance,
        the_cache_is_shared,
        calls_that_differ_are_reported,
        the_instances_lock_together_or_not_at_all,
        only_loopback_is_listened_on,
        an_instance_that_has_ended_is_reported,
    ):
        check()
    print("every check has held")
