"""The GPU's paths, which a CPU is made to run without `--gpu`, and their lowering for CUDA."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import popxl
from popxl import ops, targets
from popxl.fp8_utils import host_pow2scale_cast_to_fp8
from popxl.lowering.computation import Computation, tracing_settings
from popxl.lowering.pipeline import lower
from popxl.runtime import entry_points
from popxl.runtime.devices.selection import select_devices
from popxl.runtime.storage import table
from popxl.targets import CPU, GPU
from popxl.utils import _to_device_info
from tests.programs import PLACEMENTS, load, run, store
from tests.targets.gpu_programs import (
    ENTRIES,
    FLOAT8,
    GPU_ON_A_CPU,
    WIDTH,
    Bump,
    program,
    use_target,
    use_the_gpu_target,
)

long = pytest.mark.long


@pytest.fixture(autouse=True)
def as_gpu(monkeypatch, request):
    use_the_gpu_target(monkeypatch, request)


def for_cuda(ir, placement=None):
    """Return the lines of the program as CUDA's compiler would be given it."""
    layout, mesh = select_devices(ir._program, _to_device_info("cpu"), placement)
    computation = Computation(lower(ir._program.main, layout), mesh, GPU)
    with tracing_settings(GPU):
        export = jax.export.export(computation.jitted("program"), platforms=["cuda"])
        return export(*computation.argument_types()).mlir_module().splitlines()


def naming(lines, *op_names):
    return [line for line in lines if any(f"stablehlo.{name}" in line for name in op_names)]


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.on_a_cpu
def test_remote_buffers_in_host_memory_hold_the_same_values(placement, monkeypatch):
    if placement == "mixed":
        monkeypatch.setattr(table, "_LARGEST_STAGED_BYTES", 0)
    program = Bump()
    with popxl.Session(program.ir, "cpu", placement=placement) as session:
        _, mesh = select_devices(program.ir._program, _to_device_info("cpu"), placement)
        assert {"pinned_host"} == {
            array.sharding.memory_kind
            for array in mesh.devices.flat[0].client.live_arrays()
            if array.shape[-2:] == (ENTRIES, WIDTH) and array.dtype == np.int32
        }
        own = session.run({program.offsets: np.array([2, 0, 1, 6])})[program.own]
        np.testing.assert_array_equal(own, [[16] * 3, [0] * 3, [4, 5, 6], [14] * 3])
        saved = session.get_tensor_data(program.saved)
        np.testing.assert_array_equal(saved, [[16] * 3] + [[10] * 3] * 3)

        session.weights_from_host()
        own = session.run({program.offsets: np.array([2, 2, 3, 6])})[program.own]
        np.testing.assert_array_equal(own[:, 0], [22, 22, 8, 28])


@pytest.mark.parametrize("target", [CPU, GPU_ON_A_CPU])
@pytest.mark.on_a_cpu
def test_a_tiny_loop_can_load_and_store(target, monkeypatch):
    def count_to_three(offset):
        buffer = popxl.remote_buffer((), popxl.int32, 4)

        def bump(offset):
            ops.remote_store(buffer, offset, ops.remote_load(buffer, offset) + 1)

        ops.repeat(offset.ir.create_graph(bump, offset), 3, offset)
        return ops.remote_load(buffer, offset)

    use_target(monkeypatch, target)
    assert run(count_to_three, np.int32(1)) == 3


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_only_single_entries_of_a_remote_buffer_reach_the_gpu(placement):
    lines = for_cuda(Bump().ir, placement)
    table = f"{ENTRIES}x{WIDTH}xi32>"
    (signature,) = [line for line in lines if "@main" in line]
    arguments = [text for text in signature.split(") -> (")[0].split("%arg") if table in text]
    assert len(arguments) == 2 and all('memory_kind = "pinned_host"' in text for text in arguments)

    moves = [line for line in lines if '_xla_buffer_placement = "device"' in line]
    assert moves and not any(table in line for line in moves)
    uses = {
        name for line in lines if table in line for name in re.findall(r"stablehlo\.(\w+)", line)
    }
    in_place = "dynamic_slice dynamic_update_slice reshape custom_call"
    assert uses <= {*in_place.split(), "while", "optimization_barrier", "return"}


@pytest.mark.parametrize("dtype", [popxl.float8_143, popxl.float64])
def test_a_host_buffer_keeps_every_bit(dtype, monkeypatch):
    monkeypatch.setattr(table, "_LARGEST_STAGED_BYTES", 0)
    data = popxl.utils.to_numpy(np.array([1 + 2**-40, -3]), dtype)
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((2,), dtype, 2)
        popxl.remote_variable(data, buffer, 0, dtype, downcast=False)
        copy = popxl.remote_variable(np.zeros_like(data), buffer, 1, dtype, downcast=False)
        ops.remote_store(buffer, 1, ops.remote_load(buffer, 0))
    with popxl.Session(ir, "cpu") as session:
        session.run()
    assert session.get_tensor_data(copy).tobytes() == data.tobytes()


@pytest.mark.on_a_cpu
def test_the_cache_tells_the_two_lowerings_apart(tmp_path, monkeypatch):
    def doubled(x):
        buffer = popxl.remote_buffer(x.shape, x.dtype)
        ops.remote_store(buffer, 0, x)
        return ops.remote_load(buffer, 0) * 2

    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    for target, files in ((GPU_ON_A_CPU, 1), (GPU_ON_A_CPU, 1), (CPU, 2)):
        use_target(monkeypatch, target)
        assert run(doubled, np.float32(3)) == 6
        assert len(list(tmp_path.iterdir())) == files


def test_matmuls_and_convolutions_and_their_gradients_keep_full_precision():
    def model(x, kernel, w):
        y = ops.conv_transpose(ops.conv(x, kernel), kernel).reshape((2, -1)) @ w
        return ops.einsum("ij,kj->ik", y, y)

    ir = popxl.Ir(2)
    with ir.main_graph:
        shapes = [(2, 2, 4, 4), (2, 2, 3, 3), (32, 5)]
        operands = [load(np.ones(shape, np.float32))[1] for shape in shapes]
        forward = ir.create_graph(model, *operands)
        backward = popxl.transforms.autodiff(forward)
        site = ops.call_with_info(forward, *operands)
        for grad in ops.call(
            backward.graph, *site.outputs[:1], inputs_dict=backward.inputs_dict(site)
        ):
            store(ops.collectives.replicated_all_reduce(grad))
    products = naming(for_cuda(ir), "dot_general", "convolution")
    assert len(products) >= 12 and all(line.count("HIGHEST") == 2 for line in products)


@pytest.mark.parametrize("placement", ["spread", "mixed"])
def test_float8_reaches_no_product_and_no_collective(placement):
    ir = popxl.Ir(4)
    with ir.main_graph:
        _, scale = load(np.int32(0))
        for dtype in FLOAT8:
            x = ops.host_load(popxl.h2d_stream((2, 2, 2, 2), dtype))
            for op in (ops.matmul_pow2scaled, ops.conv_pow2scaled, ops.conv_transpose_pow2scaled):
                store(op(x, x, scale))
            store(ops.collectives.replicated_all_gather(x))
            store(ops.collectives.replicated_reduce_scatter(x))
            for reduction in ("add", "max"):
                store(ops.collectives.replicated_all_reduce(x, reduction))
    lines = for_cuda(ir, placement)
    assert len(naming(lines, "dot_general")) == 2 and naming(lines, "all_gather")
    assert not any("FNUZ" in line for line in naming(lines, "dot_general", "convolution", "all_"))
    # A reduction's types are on the lines of its body, which computes on scalars.
    assert not any(re.search(r"tensor<f8\w+FNUZ>", line) for line in naming(lines, "add", "max"))


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_is_gathered_bit_for_bit(dtype):
    encoded = host_pow2scale_cast_to_fp8(np.array([[1, np.nan], [-0.5, 96]]), dtype, 0, True)
    gathered = run(ops.collectives.replicated_all_gather, encoded, replicas=2, placement="spread")
    assert gathered.tobytes() == encoded.tobytes() * 2


@pytest.mark.parametrize(
    ("replicas", "placement", "sent"),
    [(2, "spread", "f16"), (4, "spread", "f32"), pytest.param(4, "mixed", "f32", marks=long)],
)
def test_only_a_sum_of_two_terms_travels_in_half_precision(replicas, placement, sent):
    def build(x):
        collectives = ops.collectives
        return collectives.replicated_all_reduce(x), collectives.replicated_reduce_scatter(x)

    x = np.random.default_rng(0).normal(size=(replicas, 4095)).astype(np.float16)
    total, pieces = run(build, x, replicas=replicas, placement=placement)
    expected = x.sum(0, np.float64).astype(np.float16)
    np.testing.assert_array_equal(total, [expected] * replicas)
    np.testing.assert_array_equal(pieces.ravel()[:-1], expected)
    text = "\n".join(for_cuda(program(build, x[0], replicas=replicas), placement))
    sums = re.findall(r'"stablehlo.(?:all_reduce|reduce_scatter)".*\n.*tensor<(\w+)>', text)
    assert sums == [sent] * 2


@pytest.mark.parametrize("position", [0, 6, pytest.param(7, marks=long)])
def test_one_row_is_written_only_where_it_belongs(position):
    def build(cache, i, row):
        return ops.dynamic_update(cache, i, row, [1], [1], True)

    cache, row = np.zeros((2, 7, 3), np.float32), np.ones((2, 1, 3), np.float32)
    if position == 7:
        with pytest.raises(popxl.errors.PopxlError, match="7"):
            run(build, cache, np.int32([position]), row)
        return
    written = run(build, cache, np.int32([position]), row)
    cache[:, position] = 1
    np.testing.assert_array_equal(written, cache)


@pytest.mark.parametrize("width", [1024, pytest.param(768, marks=long)])
def test_a_norm_keeps_its_values_with_the_gpus_own_division(width):
    x = np.random.default_rng(0).normal(3, 2, (64, width)).astype(np.float32)
    ones = np.ones(width, np.float32)
    centred = x - x.mean(1, np.float64, keepdims=True)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) + 1
    np.testing.assert_allclose(run(ops.layer_norm, x, ones, ones), expected, atol=2e-6)


def test_the_floating_point_checks_undo_a_store_to_host_memory(request):
    if jax.__version_info__ >= (0, 11) and not request.config.getoption("--gpu"):
        pytest.skip("The CPU's client cannot copy a result that lies in pinned memory.")
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((4,), popxl.float32, 2)
        weight = popxl.remote_variable(np.ones(4), buffer, 1)
        factors, factor = load(np.float32(0))
        ops.remote_store(buffer, 1, ops.remote_load(buffer, 1) * factor)
    with popxl.Session(ir, check_nans=True) as session:
        session.run({factors: np.float32(3e38)})
        with pytest.raises(popxl.errors.ApplicationRuntimeError, match="mul"):
            session.run({factors: np.float32(2)})
        np.testing.assert_array_equal(session.get_tensor_data(weight), np.float32([3e38] * 4))


def test_the_terms_of_a_product_with_one_row_may_exceed_float16():
    x, weight = np.full((1, 512), 300, np.float16), np.full((512, 512), 300, np.float16)
    weight[::2] *= -1
    weight[0] = np.arange(512) % 5 - 300
    products = run(lambda x, w: (x @ w, w.T @ x[0], x[0] @ w[:, 1], x @ w[:, :9]), x, weight)
    expected = 300 * (np.arange(512) % 5)
    for found, wanted in zip(products, (expected, expected, 300, expected[:9]), strict=True):
        np.testing.assert_array_equal(found.squeeze(), wanted)


def test_no_tuning_for_the_cpu_reaches_the_gpu():
    ir = popxl.Ir(4)
    with ir.main_graph, popxl.in_sequence():
        x = popxl.variable(np.ones((2, 4, 6, 6), np.float32))
        ops.dynamic_update_(x, load(np.uint32([1]))[1], x[:1] * 2, [0], [1], True)
        ops.add_(ops.slice_(x, 0, 1), popxl.constant(1.0))
        kernel = popxl.variable(np.ones((4, 1, 3, 3), np.float32))
        store(ops.collectives.replicated_all_reduce(ops.conv(x, kernel, groups=4), "max"))
    lines = for_cuda(ir, "folded")
    # The only barriers are those that hide a scalar zero.
    assert not [line for line in naming(lines, "optimization_barrier") if re.search(r"<\d", line)]
    assert naming(lines, "convolution") and naming(lines, "reduce")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, popxl.bfloat16.as_numpy()])
def test_quotients_and_roots_are_correctly_rounded(dtype):
    x, y = np.random.default_rng(0).uniform(1e-2, 50, (2, 1 << 14)).astype(dtype)
    x[:3], y[:3] = (82, np.inf, 0), (41, 2, 0)
    actual = run(lambda x, y: (x / y, ops.sqrt(x)), x, y)
    with np.errstate(invalid="ignore"):
        for result, expected in zip(actual, (x / y, np.sqrt(x)), strict=True):
            np.testing.assert_array_equal(result.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize(("dtype", "scale"), [(FLOAT8[0], -2), (FLOAT8[1], -31), (FLOAT8[1], 31)])
def test_a_float8_product_is_exact_over_the_whole_range(dtype, scale):
    bits = np.delete(np.arange(256, dtype=np.uint8), 128)  # That one is NaN.
    column = bits.view(dtype.as_numpy()).reshape(-1, 1)
    lhs, rhs = np.tile(column, (2, 1, 64)), np.tile(column.T, (64, 1))
    actual = run(ops.matmul_pow2scaled, lhs, rhs, np.int32(scale))
    values = bits.view(dtype._native).astype(np.float64)
    with np.errstate(over="ignore"):
        expected = (np.outer(values, values) * 64 * 2.0**scale).astype(np.float16)
    np.testing.assert_array_equal(actual, [expected] * 2)


@pytest.mark.on_a_cpu
def test_tf32_is_allowed_only_on_request_and_has_its_own_cache_entry(tmp_path, monkeypatch):
    def target_for(platform, allow_tf32):
        return dataclasses.replace(targets.target_for("gpu", allow_tf32), xla_options=lambda _: {})

    monkeypatch.setattr(entry_points, "target_for", target_for)
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    ir = program(lambda x: x @ x, np.ones((4, 4), np.float32))
    assert "[HIGHEST, HIGHEST]" in popxl.Session(ir).stablehlo()
    session = popxl.Session(ir, allow_tf32=True)
    assert "[HIGH, HIGH]" in session.stablehlo() and not session.report().cache_hit
    assert targets.target_for("cpu", allow_tf32=True) is CPU


@pytest.mark.parametrize("placement", ["folded", "mixed"])
def test_large_outputs_and_downloads_go_through_pinned_memory(placement, monkeypatch):
    moved, device_put = [], jax.device_put

    def spy(x, where, **settings):
        if isinstance(x, jax.Array) and getattr(where, "memory_kind", None) == "pinned_host":
            moved.append(x.nbytes)
        return device_put(x, where, **settings)

    data = np.arange(4 << 17).reshape(4, -1) + 2**40
    ir = popxl.Ir(4)
    with ir.main_graph, popxl.in_sequence():
        grouping = ir.replica_grouping(group_size=1)
        weight = popxl.variable(data, popxl.int64, downcast=False, replica_grouping=grouping)
        weight += 1
        large, small = store(weight), store(weight[:2])
    with popxl.Session(ir, placement=placement) as session:
        monkeypatch.setattr(jax, "device_put", spy)
        outputs = session.run()
        assert moved == [data.nbytes] and outputs[large].flags.writeable
        np.testing.assert_array_equal(outputs[large], data + 1)
        np.testing.assert_array_equal(outputs[small], data[:, :2] + 1)
        np.testing.assert_array_equal(session.get_tensor_data(weight), data + 1)
        assert sum(moved) == 2 * data.nbytes
