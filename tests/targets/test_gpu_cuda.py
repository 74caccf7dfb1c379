"""What XLA's CUDA compiler makes of our programs, for an H100. Nothing here runs them."""

import importlib.util
import mmap
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.ops import collectives
from popxl.targets import target_for
from popxl.targets.gpu import options
from tests.lowering.test_limits import MAX_NESTING, in_a_branch, nested
from tests.ops import test_table as table
from tests.programs import PLACEMENTS, load, store
from tests.targets.attentions import training
from tests.targets.gpu_programs import ENTRIES, FLOAT8, Bump, program
from tests.targets.h100 import ONLY_CUBLAS, compile_for_h100, needs_the_plugin

pytestmark = [pytest.mark.long, needs_the_plugin]

BFLOAT16 = popxl.bfloat16.as_numpy()
X = np.ones(1 << 14, np.float32)
MATRIX = np.ones((1024, 1024), np.float16)


def compiled(ir, placement=None, **settings):
    """Compile `ir`, and check what holds for every program."""
    result = compile_for_h100(ir, placement, **settings)
    for call in result.library_calls():
        assert not any("f8e" in each.type for each in (call, *call.operands)), call.text
    # `S(5)` marks the host's memory. A buffer stays there, and only single entries of it move.
    for each in result.instructions():
        reads_a_buffer = any(re.match(r"\w+\[(?!1[],]).*S\(5\)", x.type) for x in each.operands)
        assert not reads_a_buffer or re.fullmatch(IN_PLACE, each.opcode), each.text
    return result


IN_PLACE = r"tuple|bitcast|opt-barrier|(fusion|async)-start|dynamic-(update-)?slice(-start)?"


def types_of(instructions):
    return {re.match(r"\(*(\w+)", each.type)[1] for each in instructions}


# Every op.


def by_dtypes(row):
    return [*{tuple(a.dtype for a in case.operands): case for case in row.cases}.values()]


def in_float16(row):
    return [case for case in by_dtypes(row) if any(a.dtype == np.float16 for a in case.operands)]


def build_cases(row, cases):
    """Add the op and its gradient to the current graph."""
    for case in cases:
        tensors = [load(a.view(table.popxl_dtype(a).as_numpy()))[1] for a in case.operands]
        graph = table.graph_of(popxl.gir(), row, case)
        is_differentiable = table.is_differentiable(row) and table.has_gradient(row, case)
        info = table.differentiate(graph, row, case) if is_differentiable else None
        site = ops.call_with_info(graph, *tensors)
        results = list(site.outputs)
        if info:
            results += ops.call(info.graph, results[0], inputs_dict=info.inputs_dict(site))
        for t in results:
            store(t)


@pytest.mark.parametrize("row", table.ROWS, ids=lambda row: row.op.__name__)
def test_an_op_and_its_gradient_compile(row):
    ir, cases = popxl.Ir(), by_dtypes(row)
    with ir.main_graph, popxl.in_sequence():
        build_cases(row, cases[:2] + cases[2:][-1:])
    compiled(ir)


@pytest.mark.parametrize("row", [*filter(in_float16, table.ROWS)], ids=lambda row: row.op.__name__)
def test_an_op_and_its_gradient_compile_with_saturation(row):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        build_cases(row, in_float16(row)[:1])
    compiled(ir, saturates=True)


@pytest.mark.parametrize("placement", ["spread", "mixed"])
def test_collectives_compile(placement):
    ir = popxl.Ir(4)
    with ir.main_graph:
        pairs = ir.replica_grouping(stride=2, group_size=2)
        for dtype in (*FLOAT8, popxl.float16, popxl.bfloat16, popxl.float32, popxl.int16):
            x = ops.host_load(popxl.h2d_stream((64, 64), dtype))
            store(collectives.replicated_all_gather(x))
            store(collectives.replicated_reduce_scatter(x, group=pairs))
            store(collectives.replicated_all_reduce(x, "add"))
            store(collectives.replicated_all_reduce(x, "max", pairs))
            store(collectives.all_to_all(x, 0, 1, pairs))
            store(collectives.permute(x, [(0, 1), (1, 2), (3, 0)]))
        store(collectives.replicated_all_reduce(load(X > 0)[1], "or"))
    assert any("all-gather" in call.opcode for call in compiled(ir, placement).library_calls())


@pytest.mark.parametrize("depth", [2, MAX_NESTING])
def test_nested_branches_compile_and_deep_ones_are_not_recorded(depth):
    result = compiled(program(lambda x: nested(in_a_branch, depth, x), X[0], replicas=2), "folded")
    assert ("xla_gpu_enable_command_buffer" in result.options) == (depth > 2)


@pytest.fixture
def examples(monkeypatch, tmp_path):
    """GPT-2's fine-tuning with a small model. `ir_of` stops it at its Session."""
    from tests.examples.test_gpt2 import finetune, gpt2, save_tiny_model

    pretrained = gpt2.Pretrained.load(save_tiny_model(tmp_path / "gpt2", layers=1))

    class Built(Exception):
        pass

    def stop(ir, *arguments, **settings):
        raise Built(ir)

    def ir_of(function, *arguments):
        with pytest.raises(Built) as caught:
            function(*arguments)
        return caught.value.args[0]

    monkeypatch.setattr(popxl, "Session", stop)
    return SimpleNamespace(model=pretrained, training=finetune, ir_of=ir_of)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_decoder_with_a_cache_compiles(quantize, tmp_path):
    from popxl_models import Decoder, Span
    from popxl_models._attention import Cache
    from tests.models.tiny import save_model

    ir = popxl.Ir(3)
    with ir.main_graph, popxl.in_sequence():
        decoder = Decoder(save_model(tmp_path), quantize=quantize, split=True)
        layers, heads, size = decoder.cache_shape
        cache = Cache(layers, (2, heads, 256, size), decoder.dtype, remote=False)
        tokens, start = (load(np.zeros(shape, np.int32))[1] for shape in [(2, 4), (2,)])
        store(decoder.logits(decoder.hidden(tokens, Span(4, cache, start))))
    assert compiled(ir, "spread").instructions("all-reduce-start")


def test_the_gpt2_training_step_compiles(examples):
    settings = examples.training.parse_arguments(["text", "--length", "32"])
    ir = examples.ir_of(examples.training.train, examples.model, None, settings)
    assert "S(5)" in compiled(ir, "mixed").hlo


# Values.


@pytest.mark.parametrize(
    "consume", [lambda y, x: ops.sum(y), ops.matmul, ops.sub], ids=["sum", "matmul", "sub"]
)
@pytest.mark.parametrize("narrow", [popxl.bfloat16, popxl.float16, popxl.int8])
def test_a_cast_and_back_stays(narrow, consume):
    def build(x):
        return consume(ops.cast(ops.cast(x, narrow), popxl.float32), x)

    result = compiled(program(build, X.reshape(128, 128)))
    name = {popxl.bfloat16: "bf16", popxl.float16: "f16", popxl.int8: "s8"}[narrow]
    assert name in types_of(result.instructions("convert"))


def test_a_float8_round_trip_stays():
    def build(x, scale):
        narrow = ops.pow2scale_cast_to_fp8(x, scale, popxl.float8_143)
        return ops.pow2scale_cast_from_fp8(narrow, popxl.constant(0), popxl.float32)

    converts = compiled(program(build, X, np.int32(0))).instructions("convert")
    assert "f8e4m3fnuz" in types_of(converts)


@pytest.mark.parametrize(
    ("build", "instruction", "count"),
    [
        (lambda x, y: (1 - x) + 1e-8, r"(add|sub)\.rn\.f32", 2),
        (lambda x, y: x * 1e30 * 1e-30, r"(mul|fma)\.rn\.f32", 2),
        (lambda x, y: x / y / 41.0, r"div\.rn\.f64", 2),
        (lambda x, y: x / ops.sqrt(y), r"(div|sqrt)\.rn\.f64", 2),
        (lambda x, y: ops.log(ops.exp(x)), r"ex2\.approx", 1),
    ],
)
def test_arithmetic_is_not_regrouped(build, instruction, count):
    # With so few elements, each thread of the kernel computes just one.
    ptx = compiled(program(build, X[:31], X[:31]), dumps=True).ptx
    assert len(re.findall(instruction, ptx)) == count


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_no_division_or_root_is_approximate(dtype):
    def build(x, y):
        return x / y, x / 41.0, 1.0 / x, ops.sqrt(x), ops.mean(x[1:])

    x = X.astype(dtype).reshape(128, 128)
    ptx = compiled(program(build, x, x), dumps=True).ptx
    assert "div.rn.f64" in ptx and "sqrt.rn.f64" in ptx
    assert not re.search(r"(div|rcp|sqrt)\.(full|approx)\S*\.f32", ptx)


def test_a_division_by_a_power_of_two_takes_no_float64():
    ir = program(lambda x: collectives.replicated_all_reduce(x, "mean"), X, replicas=8)
    assert "f64" not in types_of(compiled(ir, "spread").instructions())


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
@pytest.mark.parametrize("shape", [(1, 1024), (1024,)])
def test_the_terms_of_a_product_with_one_row_are_not_rounded(dtype, shape):
    def build(x, weight):
        return x @ weight, weight @ x.T, x @ x.T

    result = compiled(program(build, np.ones(shape, dtype), MATRIX.astype(dtype)))
    assert types_of(result.instructions("multiply")) <= {"f32"}
    assert result.bytes_moved() < 2.5 * MATRIX.nbytes


def test_a_product_is_rounded_before_it_is_added():
    result = compiled(program(lambda x, y, z: x * y + z, X[:31], X[:31], X[:31]), dumps=True)
    # Where the product is part of a fused multiply-add, what that adds is the hidden zero.
    assert len(re.findall(r"(?:fma|add|sub)\.rn\.f32", result.ptx)) == 2


def test_maxima_keep_nan():
    def build(x):
        return ops.max(x), ops.maximum(x, x * 2), ops.max_pool(x.reshape((1, 1, 128, 128)), (2, 2))

    ptx = compiled(program(build, X), dumps=True).ptx
    assert "max.NaN.f32" in ptx and not re.search(r"\bmax\.(ftz\.)?f32", ptx)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_half_precision_is_summed_in_float32(dtype):
    def forward(x, indices):
        return ops.gather(x, indices) + ops.mean(x, 0) + ops.cumsum(x, 0)

    def build(x, indices):
        graph = popxl.gir().create_graph(forward, x, indices)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])
        site = ops.call_with_info(graph, x, indices)
        (grad,) = ops.call(info.graph, site.outputs[0], inputs_dict=info.inputs_dict(site))
        return ops.sum(x), collectives.replicated_all_reduce(grad)

    ir = program(build, np.ones((512, 64), dtype), np.zeros(512, np.int32), replicas=4)
    sums = ("reduce", "reduce-window", "scatter", "all-reduce", "all-reduce-start")
    assert types_of(compiled(ir, "spread").instructions(*sums)) - {"pred", "u32"} == {"f32"}


def reduced_elements(result):
    reductions = result.instructions("all-reduce", "all-reduce-start")
    shapes = [re.search(r"\[(.*?)\]", x.type)[1] for each in reductions for x in each.operands]
    return sum(np.prod([int(size) for size in shape.split(",")]) for shape in shapes)


def test_all_reduces_are_not_merged_over_a_sum():
    def build(x, y):
        return collectives.replicated_all_reduce(x) + collectives.replicated_all_reduce(y)

    assert reduced_elements(compiled(program(build, X, X, replicas=2), "spread")) == 2 * X.size


def test_an_all_reduce_stays_in_its_loop():
    def turn(total, x):
        return total + collectives.replicated_all_reduce(x), x * x

    def build(x):
        return ops.repeat(popxl.gir().create_graph(turn, x, x), 9, ops.init(x.shape, x.dtype), x)[0]

    before, entry = compiled(program(build, X, replicas=2), "spread").hlo.split("\nENTRY")
    assert "all-reduce" in before and "all-reduce" not in entry


# Products.


def float8_operands(*shapes):
    streams = [popxl.h2d_stream(*pair) for pair in zip(shapes, FLOAT8, strict=True)]
    return *map(ops.host_load, streams), load(np.int32(0))[1]


def test_a_float8_product_takes_float16_and_gives_float32():
    ir = program(lambda: ops.matmul_pow2scaled(*float8_operands((4, 256, 512), (512, 256))))
    (product,) = compiled(ir).library_calls()
    assert types_of(product.operands) == {"f16"} and types_of([product]) == {"f32"}


@pytest.mark.parametrize("op", [ops.conv_pow2scaled, ops.conv_transpose_pow2scaled])
def test_a_float8_convolution_is_no_float8_graph(op):
    result = compiled(program(lambda: op(*float8_operands((8, 32, 16, 16), (32, 32, 3, 3)))))
    assert result.library_calls() and "convForwardGraph" not in result.hlo


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_tf32_is_used_only_if_it_is_allowed(allow_tf32):
    def build(x, image):
        return x @ x, ops.conv(image, image)

    ir = program(build, MATRIX.astype(np.float32), X.reshape(16, 16, 8, 8))
    calls = compiled(ir, target=target_for("gpu", allow_tf32)).library_calls()
    assert len(calls) == 2
    assert all(("highest" in call.text.lower()) != allow_tf32 for call in calls)


# Attention.


def test_a_softmax_is_one_pass():
    scores = np.zeros((24, 1024, 1024), BFLOAT16)
    result = compiled(program(lambda x: ops.softmax(x, -1), scores))
    assert len(result.kernels()) == 1 and result.bytes_moved() < 2.01 * scores.nbytes


def attention_step(*mask, depth=64, replicas=1):
    def attend(m, q, k, v, *mask):
        return ops.attention(q, k, v, *mask, is_causal=True)

    x = np.zeros((2, 4, 1024, depth), BFLOAT16)
    return program(training(attend), x, x, x, *mask, replicas=replicas)


@pytest.mark.parametrize(
    ("shape", "dtype", "ways"),
    [(None, None, 1), ((2, 1, 1, 1024), bool, 2), ((2, 1, 1024, 1024), np.float32, 1)],
    ids=["causal", "padded", "float32 mask"],
)
def test_cudnn_runs_once_in_each_direction_and_the_host_never_waits(shape, dtype, ways):
    masks = [np.zeros(shape, dtype)] if shape else []
    result = compiled(attention_step(*masks, replicas=2), "folded", dumps=True)
    calls = [each for each in result.instructions() if each.is_attention]
    # Each way has a result and its log-sum-exps, or three gradients, and then scratch space.
    assert sorted(len(call.arrays) for call in calls) == [3] * ways + [4] * ways
    assert sum(each.is_attention for each in result.kernels()) == 2
    outermost = re.findall(r"^\d+: (\w+)", result.thunks, re.MULTILINE)
    assert outermost == ["kCommandBuffer"]


def test_the_programs_own_loops_are_not_recorded():
    def build(x):
        graph = popxl.gir().create_graph(lambda x: ops.attention(x, x, x, is_causal=True), x)
        return ops.repeat(graph, 3, x)

    result = compiled(program(build, np.zeros((16, 1024, 64), BFLOAT16)))
    assert "xla_gpu_enable_command_buffer" not in result.options


def test_attention_that_cudnn_refuses_still_multiplies_in_half_precision():
    result = compiled(attention_step(np.zeros((1024, 1024), np.float32), depth=60))
    products = [each for each in result.instructions() if each.is_a_product]
    assert len(products) >= 6 and not any(each.is_attention for each in result.instructions())
    assert types_of(x for each in products for x in each.operands) == {"bf16"}


@pytest.mark.parametrize("settings", [{}, ONLY_CUBLAS], ids=["triton", "cublas"])
@pytest.mark.parametrize("groups", [8, 32])
def test_decoding_reads_the_cache_once(groups, settings):
    query, cache = np.zeros((8, 32, 1, 128), BFLOAT16), np.zeros((8, groups, 4096, 128), BFLOAT16)
    ir = program(ops.attention, query, cache, cache, np.ones((8, 1, 1, 4096), bool))
    assert compiled(ir, options=settings).bytes_moved() < 1.25 * 2 * cache.nbytes


def test_a_chunk_of_a_prompt_goes_to_cudnn():
    query, cache = np.zeros((9, 48, 64), BFLOAT16), np.zeros((3, 2048, 64), BFLOAT16)
    ir = program(ops.attention, query, cache, cache, np.ones((48, 2048), bool))
    assert any(each.is_attention for each in compiled(ir).kernels())


# Remote buffers.


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_store_in_a_branch_copies_no_buffer(placement):
    result = compiled(Bump().ir, placement)
    assert result.instructions("dynamic-update-slice")
    assert "xla_gpu_enable_command_buffer" not in result.options


@pytest.mark.parametrize("x", [X, MATRIX], ids=["small", "large"])
def test_a_store_that_does_not_depend_on_an_earlier_load_copies_no_buffer(x):
    def build(x, i, j, condition):
        ir, buffer = popxl.gir(), popxl.remote_buffer(x.shape, x.dtype, ENTRIES)
        loading = ir.create_graph(lambda x, i: (x + ops.remote_load(buffer, i), i + 1), x, i)
        idle = ir.create_graph(lambda x, i: (x, i), x, i)
        results = []
        for read in (
            lambda: ops.remote_load(buffer, i),
            lambda: ops.repeat(loading, 3, x, i)[0],
            lambda: ops.conditional(condition, loading, idle, [x, i], [x, i])[0],
        ):
            results.append(read())
            ops.remote_store(buffer, j, x)
        return results

    compiled(program(build, x, np.int32(0), np.int32(0), True))


@pytest.mark.parametrize("is_loop", [True, False], ids=["loop", "unrolled"])
@pytest.mark.parametrize("stores", [False, True], ids=["inference", "training"])
def test_a_layer_is_loaded_while_the_one_before_it_runs(is_loop, stores):
    def build(x):
        buffer = popxl.remote_buffer(x.shape, x.dtype, ENTRIES)

        def layer(x, i):
            weight = ops.remote_load(buffer, i)
            x = ops.relu(x @ weight)
            if stores:
                ops.remote_store(buffer, i, weight - x)
            return x, i + 1

        i = popxl.constant(0)
        graph = popxl.gir().create_graph(layer, x, i)
        if is_loop:
            return ops.repeat(graph, ENTRIES, x, i)[0]
        for _ in range(3):
            x, i = ops.call(graph, x, i)
        return x

    result = compiled(program(build, MATRIX))
    assert result.options["xla_gpu_enable_command_buffer"] == ""
    in_flight, overlapped = 0, 0
    for each in result.instructions():
        in_flight += each.name.startswith("dynamic-slice-start")
        in_flight -= each.name.startswith("dynamic-slice-done")
        overlapped += bool(in_flight and re.search("__triton_.*gemm|__cublas", each.text))
    assert overlapped == (1 if is_loop else 2)


def test_the_floating_point_checks_compile_with_a_remote_buffer():
    def build(x, i):
        buffer = popxl.remote_buffer(x.shape, x.dtype, ENTRIES)
        ops.remote_store(buffer, i, ops.remote_load(buffer, i) * x)
        return ops.remote_load(buffer, 0)

    assert "S(5)" in compiled(program(build, X, np.int32(0)), is_checked=True).hlo


def test_every_pass_that_is_disabled_exists_in_the_plugin():
    (folder,) = importlib.util.find_spec("jax_plugins").submodule_search_locations
    with next(Path(folder).rglob("xla_cuda_plugin.so")).open("rb") as file:
        library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    names = options._DISABLED_PASSES + options._HOST_OFFSET_PASSES
    assert [name for name in names if library.find(name.encode()) < 0] == []
