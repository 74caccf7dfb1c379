"""Time each op alone, with and without its gradient, against PyTorch on one core."""

import argparse
import fnmatch
import os
import statistics
import time

import numpy as np
import torch

import popxl
from benchmarks.op_table import cases
from popxl import ops

SIZES, DTYPES = ("large", "small"), ("float32", "float16", "bfloat16")
GOAL = 1.5


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def sample(operand, dtype, rng):
    values = rng.uniform(operand.low, operand.high, operand.shape)
    dtype = operand.dtype or dtype
    return np.asarray(values if dtype.is_floating_point else np.floor(values)).astype(dtype._native)


def variable(array):
    dtype = popxl.dtype.as_dtype(array.dtype)
    return popxl.variable(array.view(dtype.as_numpy()), dtype)


def as_tensor(array):
    """PyTorch takes its indices as int64."""
    name = "int64" if array.dtype.kind in "iu" else array.dtype.name
    return torch.from_numpy(array.astype(np.float64)).to(getattr(torch, name))


def with_gradients(case, operands, rng):
    """Return the results and the gradients, and the gradient that they start from."""
    graph = popxl.gir().create_graph(case.build, *operands)
    wanted = [t for t, x in zip(graph.inputs, case.operands, strict=True) if x.has_gradient]
    info = popxl.transforms.autodiff(graph, graph.outputs[:1], wanted)
    site = ops.call_with_info(graph, *operands)
    result = site.outputs[0]
    seed = rng.uniform(-1, 1, result.shape).astype(result.dtype._native)
    grads = ops.call(info.graph, variable(seed), inputs_dict=info.inputs_dict(site))
    return [result, *grads], seed


def in_popxl(case, arrays, has_gradient, rng):
    """Return the Ir, the variables that keep its results, and the gradient that it starts from."""
    ir, seed = popxl.Ir(), None
    with ir.main_graph, popxl.in_sequence():
        operands = [*map(variable, arrays)]
        if has_gradient:
            results, seed = with_gradients(case, operands, rng)
        else:
            results = as_list(case.build(*operands))
        if case.is_in_place:
            return ir, operands[:1], seed
        kept = [variable(np.zeros(t.shape, t.dtype._native)) for t in results]
        for target, result in zip(kept, results, strict=True):
            ops.var_updates.copy_var_update_(target, result)
    return ir, kept, seed


def in_torch(case, arrays, seed):
    """Return the step. As in popxl, each result is a dense array of its own, and never a view."""
    operands = [*map(as_tensor, arrays)]
    pairs = zip(operands, case.operands, strict=True)
    wanted = [t.requires_grad_() for t, x in pairs if x.has_gradient and seed is not None]
    seed = None if seed is None else as_tensor(seed)
    given = {t.untyped_storage().data_ptr() for t in (*operands, seed) if t is not None}

    def results():
        found = as_list(case.peer(*operands))
        return [found[0], *torch.autograd.grad(found[0], wanted, seed)] if wanted else found

    def step():
        found = results()
        for i in views:
            found[i] = found[i].detach().clone(memory_format=torch.contiguous_format)
        return found

    first = results()
    views = [
        i
        for i, t in enumerate(first)
        if not t.is_contiguous() or t.untyped_storage().data_ptr() in given
        if not case.is_in_place
    ]
    return step, first


def require_agreement(case, ours, theirs):
    """The gradients of ties differ, and PyTorch rounds more often, so this check is rough."""
    ours, theirs = ours.astype(np.float64), theirs.detach().double().numpy()
    # After `np.linalg.norm`, BLAS's threads would spin, and add to the CPU time of both.
    error, size = (np.sqrt(np.square(x).sum()) for x in (ours - theirs.reshape(ours.shape), ours))
    assert error <= 0.03 * size, f"popxl and PyTorch disagree on {case.name}"


def least_times(steps, seconds):
    """Return the least CPU time of each step. They take turns, in batches of at least 2 ms."""

    def batch(step, count):
        start = time.process_time()
        for _ in range(count):
            step()
        return (time.process_time() - start) / count

    counts = [max(1, int(2e-3 / batch(step, 1))) for step in steps]
    times, end = [], time.process_time() + seconds
    while len(times) < 3 or time.process_time() < end:
        times.append([min(batch(*each), batch(*each)) for each in zip(steps, counts, strict=True)])
    return np.min(times, 0)


def is_differentiable(case, dtype):
    if not any(operand.has_gradient for operand in case.operands):
        return False
    with popxl.Ir().create_empty_graph():
        inputs = [popxl.graph_input(x.shape, x.dtype or dtype) for x in case.operands]
        return as_list(case.build(*inputs))[0].dtype.is_floating_point


def measure(case, dtype, has_gradient, seconds=0.1):
    rng = np.random.default_rng(0)
    arrays = [sample(operand, dtype, rng) for operand in case.operands]
    ir, kept, seed = in_popxl(case, arrays, has_gradient, rng)
    step, expected = in_torch(case, arrays, seed)
    with popxl.Session(ir, "cpu") as session:
        session.run()
        if case.is_compared:
            result = session.get_tensor_data(kept[0]).view(kept[0].dtype._native)
            require_agreement(case, result, expected[0])
        return least_times([session.run, step], seconds).tolist()


def sweep(patterns, size, dtypes):
    """Print a line for each case as it is timed, and return the ratios of each dtype by name."""
    print(f"\n| {size.capitalize()}, µs in popxl / PyTorch | {' | '.join(dtypes)} |")
    print("|---" * (1 + len(dtypes)) + "|")
    types, ratios = [getattr(popxl, name) for name in dtypes], {name: {} for name in dtypes}
    for same in zip(*(cases(size, dtype) for dtype in types), strict=True):
        for has_gradient in [False, True][: 1 + is_differentiable(same[0], types[0])]:
            name, cells = same[0].name + "-grad" * has_gradient, []
            if not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
                continue
            for case, dtype in zip(same, types, strict=True):
                ours, theirs = measure(case, dtype, has_gradient)
                ratio = ratios[dtype.name][name] = ours / theirs
                mark = "**" * (ratio > GOAL)
                cells.append(f"{ours * 1e6:.0f} / {theirs * 1e6:.0f} = {mark}{ratio:.2f}{mark}")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return ratios


def summarise(size, dtype, ratios):
    over = sorted((name for name in ratios if ratios[name] > GOAL), key=ratios.get, reverse=True)
    worst = ", ".join(f"{name} {ratios[name]:.1f}" for name in over[:8])
    mean = statistics.geometric_mean(ratios.values())
    print(f"| {size} | {dtype} | {mean:.2f} | {len(over)} of {len(ratios)} | {worst} |")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.single_ops", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="such as sin, 'pad-*' or '*-grad'")
    parser.add_argument("--size", choices=SIZES, action="append")
    parser.add_argument("--dtype", choices=DTYPES, action="append")
    args = parser.parse_args()
    # XLA starts a thread for each core that the process may use.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    results = {size: sweep(args.names, size, args.dtype or DTYPES) for size in args.size or SIZES}
    print(f"\n| Size | Type | Geometric mean | Over {GOAL} | Worst |\n|---|---|---|---|---|")
    for size, by_dtype in results.items():
        for dtype, ratios in by_dtype.items():
            if not ratios:
                parser.error(f"no case is named like {' or '.join(args.names)}")
            summarise(size, dtype, ratios)


if __name__ == "__main__":
    main()
