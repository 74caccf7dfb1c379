"""What a run costs besides arithmetic: dispatch, remote entries and memory."""

import itertools

import jax
import numpy as np

import popxl
from benchmarks.measure import memory_mb, time_steps
from popxl import ops

ENTRY = 1024


def stored(t):
    stream = popxl.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream


def run_in_popxl(variables):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        stream = popxl.h2d_stream((4,), popxl.float32)
        x = ops.host_load(stream)
        updated = [ops.add_(popxl.variable(np.zeros(4)), x) for _ in range(variables)]
        output = stored(ops.sum(updated[-1]))
    inputs = {stream: np.ones(4, np.float32)}
    with popxl.Session(ir) as session:
        return time_steps(lambda: session.run(inputs)[output])


def run_in_jax(variables):
    def update(state, x):
        state = [w + x for w in state]
        return state, state[-1].sum()

    jitted = jax.jit(update, donate_argnums=0)
    state, x = [np.zeros(4, np.float32) for _ in range(variables)], np.ones(4, np.float32)

    def step():
        nonlocal state
        state, total = jitted(state, x)
        return np.asarray(total)

    return time_steps(step)


def remote_entries(megabytes, dtype):
    """Swap entries at scattered offsets: plainly, in a loop, and in a branch in a loop."""
    dtype = popxl.dtype.from_name(dtype)
    entries = megabytes * 2**20 // (ENTRY * dtype.as_numpy().itemsize)
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((ENTRY,), dtype, entries)
        stream = popxl.h2d_stream((), popxl.int32)
        offset, row = ops.host_load(stream), popxl.variable(np.ones(ENTRY), dtype)

        def swap(row, offset):
            old = ops.remote_load(buffer, offset)
            ops.remote_store(buffer, offset, row)
            return old

        swapping = ir.create_graph(swap, row, offset)
        keeping = ir.create_graph(lambda row, offset: row, row, offset)

        def swap_if_odd(row, offset):
            odd, inputs = ops.equal(offset % 2, popxl.constant(1)), [row, offset]
            return *ops.conditional(odd, swapping, keeping, inputs, inputs), (offset + 1) % entries

        (row,) = ops.repeat(swapping, 3, swap(row, offset), offset)
        row, _ = ops.repeat(ir.create_graph(swap_if_odd, row, offset), 4, row, offset)
        output = stored(ops.concat([row, ops.remote_load(buffer, offset)]))

    offsets = np.random.default_rng(0).integers(entries // 2, size=(256, 1), dtype=np.int32) * 2
    inputs = itertools.cycle([{stream: offset.reshape(())} for offset in offsets])
    with popxl.Session(ir) as session:
        return time_steps(lambda: session.run(next(inputs))[output].tobytes()[-1])


def variable_memory(megabytes):
    """Create, upload, update and download 16 variables. Only what they add is counted."""

    def cycle(elements):
        ir = popxl.Ir()
        with ir.main_graph:
            for _ in range(16):
                ops.add_(
                    popxl.variable(np.broadcast_to(np.float32(1), elements)), popxl.constant(1.0)
                )
        with popxl.Session(ir) as session:
            session.run()
            session.run()

    cycle(1024)
    before = memory_mb("VmRSS")
    cycle(megabytes * 2**20 // 64)
    return {"added_mb": memory_mb() - before}


def two_copies(megabytes):
    """The floor for `variable_memory`: the data twice, in NumPy."""
    before = memory_mb("VmRSS")
    copies = [np.ones(megabytes * 2**20, np.uint8) for _ in range(2)]
    return {"added_mb": memory_mb() - before, "copies": len(copies)}


def matmul_speed():
    x = jax.numpy.ones((2048, 2048), np.float32)
    product = jax.jit(lambda x: x @ x)
    seconds = time_steps(lambda: product(x).block_until_ready().ndim)["seconds"]
    return {"gflops": 2 * 2048**3 / seconds / 1e9}
