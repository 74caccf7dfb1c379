"""What whole steps cost once they are compiled for H100s. `-s` shows the ratios to plain JAX."""

import re

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from benchmarks import gpu_decoding, gpu_gpt
from popxl import ops
from popxl.ops import collectives
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
)
from tests.addons import gpt
from tests.targets import streamed_layers
from tests.targets.h100 import ONLY_CUBLAS, compile_jax_for_h100, needs_the_plugin
from tests.targets.test_gpu_cuda import compiled, types_of

pytestmark = [pytest.mark.long, needs_the_plugin]

MOST_KERNELS, MOST_BYTES = 1.05, 0.8
LARGE = 1024  # Elements.
# No activation has the size of a weight.
GPT = gpu_gpt.Sizes(8, 1024, depth=2, vocabulary=8320)
DECODER = gpu_decoding.Sizes(depth=2, vocabulary=8192)


def check_types(result, half):
    """No float64 on a large tensor, and only narrow operands for products, on any branch."""
    every = result.instructions()
    assert not [x.text for x in every if types_of([x]) == {"f64"} and x.elements >= LARGE]
    products = [each for each in every if each.is_a_product]
    assert types_of(x for each in products for x in each.operands[:2]) == {half}


def widened_copies(result, ir):
    """Return the kernels that make a float32 array like a variable out of half precision alone."""
    sizes = {size for weight in ir._program.weights.values() if (size := weight.value.nelms) > 1e5}
    found = []
    for kernel in result.kernels():
        read = [array for operand in kernel.operands for array in operand.arrays]
        for size in sizes:
            dtypes = {dtype for dtype, count in read if count == size}
            if ("f32", size) in kernel.arrays and dtypes and "f32" not in dtypes:
                found.append(kernel.text)
    return found


def check_budget(ours, plain, counts=lambda kernel: True):
    kernels = [sum(map(counts, each.kernels())) for each in (ours, plain)]
    moved = [each.bytes_moved() / 2**20 for each in (ours, plain)]
    print(f"\nKernels: {kernels[0]} / {kernels[1]}. MiB: {moved[0]:.0f} / {moved[1]:.0f}.")
    assert kernels[0] <= MOST_KERNELS * kernels[1] and moved[0] <= MOST_BYTES * moved[1]


@pytest.mark.parametrize(("dtype", "half"), [("bfloat16", "bf16"), ("float16", "f16")])
def test_a_gpt_training_step(dtype, half):
    sizes = GPT._replace(dtype=dtype)
    ir, *_ = gpu_gpt.build(sizes)
    ours = compiled(ir, dumps=True)
    check_types(ours, half)
    assert not widened_copies(ours, ir)
    check_budget(ours, compile_jax_for_h100(*gpu_gpt.jax_step(sizes, "xla")))
    assert re.findall(r"^\d+: (\w+)", ours.thunks, re.MULTILINE) == ["kCommandBuffer"]


def test_a_decoding_step():
    ir, *_ = gpu_decoding.build(DECODER)
    ours = compiled(ir)
    for result in ours, compiled(ir, options=ONLY_CUBLAS):
        check_types(result, "bf16")
        assert not widened_copies(result, ir)
    check_budget(ours, compile_jax_for_h100(*gpu_decoding.jax_step(DECODER)))
    assert ours.bytes_moved() < 1.05 * sum(w.host.nbytes for w in ir._program.weights.values())


def test_a_step_with_remote_layers():
    ir = streamed_layers.in_popxl(popxl.float16)
    ours, plain = compiled(ir), compile_jax_for_h100(*streamed_layers.in_jax(np.float16))
    check_types(ours, "f16")
    assert not widened_copies(ours, ir)
    # Each weight that is loaded a turn ahead is also copied once. Plain JAX waits for its loads.
    check_budget(ours, plain, lambda kernel: kernel.opcode in ("fusion", "custom-call"))
    stores = [sum("dynamic-update" in x.name for x in each.kernels()) for each in (ours, plain)]
    assert stores[0] == stores[1]


# Eight GPUs.


def test_a_gpt_step_that_saturates_on_eight():
    ir, *_ = gpu_gpt.build(GPT._replace(depth=1, dtype="float16"), replicas=8)
    check_types(compiled(ir, "spread", saturates=True), "f16")


def test_a_decoding_step_on_eight():
    ir, *_ = gpu_decoding.build(DECODER._replace(heads=4, groups=1, units=1024), replicas=8)
    check_types(compiled(ir, "spread"), "bf16")


def test_sharded_remote_layers_on_eight(monkeypatch):
    monkeypatch.setattr(addons, "TaskSession", lambda *streams, ir, placement: ir)
    for name, size in {"HIDDEN": 1024, "HEADS": 16, "SEQUENCE": 256, "VOCAB": 1024}.items():
        monkeypatch.setattr(gpt, name, size)
    result = compiled(gpt.build(gpt.Config(popxl.float16, replicas=8)), "spread")
    check_types(result, "f16")
    assert any(each.is_attention for each in result.kernels())


LAYERS, WIDTH = 6, 1024


def parallel_step(is_sharded):
    """Return the step of a residual MLP on 4 x 2 GPUs, perhaps with weights sharded over the 4."""

    def model(x, *weights):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            own = ops.gelu(replicated_all_reduce_identical_inputs(x, group=peers) @ up) @ down
            x = x + replicated_all_reduce_identical_grad_inputs(own, group=peers)
        return x

    def whole(stored, shape):
        return collectives.replicated_all_gather(stored, group=copies).reshape(shape)

    ir, shapes = popxl.Ir(8), [(WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH)] * LAYERS
    with ir.main_graph, popxl.in_sequence():
        peers = ir.replica_grouping(group_size=2)
        copies, x = (
            peers.transpose(),
            ops.host_load(popxl.h2d_stream((4096, WIDTH), popxl.bfloat16)),
        )
        sizes = [np.prod(shape) // 4 if is_sharded else shape for shape in shapes]
        stored = [popxl.variable(np.zeros(size, np.float32), x.dtype) for size in sizes]
        weights = list(map(whole, stored, shapes)) if is_sharded else stored
        graph = ir.create_graph(model, x, *weights)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[1:])
        site = ops.call_with_info(graph, x, *weights)
        grads = ops.call(info.graph, site.outputs[0], inputs_dict=info.inputs_dict(site))
        reduce = getattr(
            collectives, f"replicated_{'reduce_scatter' if is_sharded else 'all_reduce'}"
        )
        for weight, grad in zip(stored, grads, strict=True):
            ops.scaled_add_(weight, reduce(grad, group=copies), b=-0.1)
    return ir


def exchanges(result, opcode, group_size):
    """Return the type of each such collective, and the products between its start and its end."""
    entry, found = result.computations[None], []
    for i, start in enumerate(entry):
        inner = next((x for x in start.within() if x.opcode.startswith(opcode)), None)
        if inner is None or start.opcode.endswith("-done"):
            continue
        (first_group,) = re.findall(r"replica_groups=\{\{([\d,]+)", inner.text)
        if len(first_group.split(",")) == group_size:
            is_async = start.opcode.endswith("-start")
            end = next(j for j, x in enumerate(entry) if start in x.operands) if is_async else i
            products = sum(any(y.is_a_product for y in x.within()) for x in entry[i:end])
            found.append((*types_of(inner.operands), products))
    return found


def check_overlap(found, dtype):
    """They are combined, and all overlap products but for one at an end of the step."""
    print(f"\n{found}")
    assert 1 < len(found) <= 2 * LAYERS / 3 and {each for each, _ in found} == {dtype}
    assert sum(products == 0 for _, products in found) <= 1


def test_the_gradients_all_reduces_are_combined_and_overlap_the_backward_pass():
    result = compiled(parallel_step(is_sharded=False), "spread")
    # Four terms must be summed in float32. The two of tensor parallelism need not be.
    check_overlap(exchanges(result, "all-reduce", 4), "f32")
    assert {dtype for dtype, _ in exchanges(result, "all-reduce", 2)} == {"bf16"}


def test_so_are_the_gathers_of_sharded_weights_and_their_reduce_scatters():
    result = compiled(parallel_step(is_sharded=True), "spread")
    check_overlap(exchanges(result, "all-gather", 4), "bf16")
    check_overlap(exchanges(result, "reduce-scatter", 4), "f32")
