"""Finding attention, and the CPU's kernel."""

import dataclasses

import numpy as np
import pytest

import popxl
from popxl import ops, targets
from popxl.lowering import computation
from popxl.lowering.pipeline import optimise
from popxl.ssa.ir import all_steps
from popxl.targets import CPU
from popxl.targets.attention import redo
from popxl.targets.attention.form import Causal
from popxl.targets.cpu import attention
from popxl.targets.cpu.tuning import TUNING
from tests.lowering.helpers import lowered, scratch_bytes
from tests.programs import PLACEMENTS, load, run, store
from tests.targets import attentions
from tests.targets.attentions import (
    IN_POPXL,
    SHAPE,
    TOKENS,
    WAYS,
    assert_close,
    causal,
    in_popxl,
    in_torch,
    left_padding,
    normal,
    operands_of,
    swapped,
    training,
)

long = pytest.mark.long
FUSED = ["fused_attention", "fused_attention_grad"]
SMALL = dataclasses.replace(attention.KERNEL, fewest_tokens=16, fewest_scores=0)
OTHERS = tuple(kernel for kernel in CPU.kernels if kernel not in attention.KERNELS)
AS_WRITTEN = dataclasses.replace(CPU, kernels=OTHERS, xla_options=attentions.quick_to_compile)
EAGER = dataclasses.replace(AS_WRITTEN, kernels=(SMALL, *attention.KERNELS[1:], *OTHERS))


def is_a_kernel(step):
    return "form" in step.attrs and step.op not in (redo.redone, redo.redone_grads)


@pytest.fixture
def fused(monkeypatch):
    """Fuse even small attentions. Gives the kernels that ran."""
    kernels = []

    def recording(*arguments):
        function = optimise(*arguments)
        kernels.extend(s.op.name for s in all_steps(function) if is_a_kernel(s))
        return function

    monkeypatch.setattr(TUNING, "fewest_skipped_keys", 0)
    monkeypatch.setattr(targets, "CPU", EAGER)
    monkeypatch.setattr(computation, "optimise", recording)
    return kernels


def as_written(monkeypatch, build, *arrays):
    monkeypatch.setattr(targets, "CPU", AS_WRITTEN)
    return run(build, *arrays)


def program(build, *arrays):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        for result in build(*(load(array)[1] for array in arrays)):
            store(result)
    return ir


def steps_of(build, *arrays, target=EAGER):
    return all_steps(optimise(lowered(program(build, *arrays)), target))


def kernels_of(build, *arrays, target=EAGER):
    return [step.op.name for step in steps_of(build, *arrays, target=target) if is_a_kernel(step)]


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_writing_it_is_found_and_leaves_no_scores(way):
    function, arrays = operands_of(way, np.float16)
    steps = steps_of(training(function), *arrays)
    kernels = [step for step in steps if is_a_kernel(step)]
    assert [step.op.name for step in kernels] == FUSED
    form = kernels[0].attrs["form"]
    assert all(temp.nelms < np.prod(form.shape) for step in steps for temp in step.outputs)
    has_causal_mask = way not in ("padded", "chosen", "asked for, masked")
    assert any(isinstance(stage, Causal) for stage in form.on_scores) == has_causal_mask


@pytest.mark.long
@pytest.mark.parametrize(
    "way",
    [way if way == "groups as rows" else pytest.param(way, marks=long) for way in WAYS],
)
def test_values_and_gradients(fused, way):
    function, arrays = operands_of(way, np.float32)
    assert_close(in_popxl(function, arrays), in_torch(function, arrays))
    assert fused == FUSED


@long
@pytest.mark.parametrize("dtype", [np.float16, popxl.bfloat16.as_numpy()])
def test_half_precision_is_rounded_once(fused, dtype):
    function, arrays = operands_of("with casts", dtype)
    assert_close(in_popxl(function, arrays), in_torch(function, arrays))
    assert fused == FUSED


@long
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_on_replicas(fused, placement):
    arrays = normal(*[(4, 2, TOKENS, 8)] * 3)
    results = in_popxl(causal, arrays, replicas=4, placement=placement)
    for replica in range(4):
        expected = in_torch(causal, [x[replica] for x in arrays])
        assert_close([x[replica] for x in results], expected)
    assert fused == FUSED


@long
@pytest.mark.parametrize(
    ("queries", "keys", "dtype"),
    [
        ((3, 1000), (3, 1000), np.float32),
        ((4, 600), (4, 600), np.float16),  # A tile has two heads.
        ((2, 2, 600), (2, 1, 600), popxl.bfloat16.as_numpy()),  # They share their keys.
        ((4, 128), (4, 2100), np.float32),  # A tile has more than 512 keys.
        ((12, 197), (12, 577), np.float16),  # The keys would fit in a tile, but fill no vectors.
        ((2, 1100), (1, 1700), np.float16),
    ],
)
def test_at_a_real_size(queries, keys, dtype):
    def attend(m, q, k, v):
        is_visible = np.tri(queries[-1], keys[-1], keys[-1] - queries[-1], dtype=bool)
        return m.softmax(q @ swapped(m, k) * 0.25 + m.constant(-1e4 * ~is_visible, q)) @ v

    arrays = normal((*queries, 64), *[(*keys, 64)] * 2, dtype=dtype)
    assert kernels_of(training(attend), *arrays, target=CPU) == FUSED
    assert_close(in_popxl(attend, arrays), in_torch(attend, arrays))


@long
@pytest.mark.parametrize("shape", [None, (2, 1, TOKENS, TOKENS)])
def test_dropout_draws_the_mask_that_it_would_have_drawn(fused, monkeypatch, shape):
    def dropping(m, q, k, v, seed):
        weights = swapped(m, m.softmax(q @ swapped(m, k) + np.triu(np.full((40, 40), -1e4), 1)))
        kept = (
            ops.shaped_dropout(weights, seed, shape, 0.3)
            if shape
            else ops.dropout(weights, seed, 0.3)
        )
        return swapped(m, kept) @ v

    arrays = *normal(*[SHAPE] * 3), np.uint32([7, 9])
    results = in_popxl(dropping, arrays)
    assert fused == FUSED
    assert_close(results, as_written(monkeypatch, training(dropping), *arrays))


@pytest.mark.long
def test_hidden_scores_count_wherever_they_would_have(fused, monkeypatch):
    """Each transfer of one program is another reason why a hidden tile cannot be skipped."""
    cases = [[*normal(*[SHAPE] * 3), left_padding(0)] for _ in range(8)]
    cases[0][3] = left_padding(-1e4)  # The first rows are all -1e4, and so attend to the future.
    cases[1][3] = left_padding(-1e9)
    cases[2][3] = left_padding(-np.inf) + np.float32([[[[-np.inf]]], [[[0]]]])
    cases[3][0][0, 0, 0], cases[3][1][0, 0, -1] = 64, 64  # A score beats the mask.
    cases[4][0][0, 1, 2, 0] = np.nan
    cases[5][1][0, 1, -1, 0] = np.nan
    cases[6][2][0, 1, -1, 0] = np.nan
    cases[7][3][0, 0, 0, -1] = 2e4
    # Whole numbers make the scores exact, so adding -1e4 rounds them alike in both programs.
    arrays = [np.round(np.stack(operands)) for operands in zip(*cases, strict=True)]
    build = training(attentions.causal_and_padded)
    results = run(build, *arrays, replicas=8, placement="folded")
    assert fused == FUSED
    monkeypatch.setattr(targets, "CPU", AS_WRITTEN)
    expected = run(build, *arrays, replicas=8, placement="folded")
    for case in range(8):
        assert_close([x[case] for x in results], [x[case] for x in expected], units=256)


@long
def test_huge_scores_give_no_nan(fused, monkeypatch):
    monkeypatch.setattr(targets, "CPU", dataclasses.replace(EAGER, xla_options=CPU.xla_options))
    q, k, v = normal(*[SHAPE] * 3)

    def attend(m, q, k, v):
        return m.softmax(q @ swapped(m, k) * 0.3) @ v

    arrays = q * np.float32(1e6), k * np.float32(1e6), v
    results, expected = in_popxl(attend, arrays), in_torch(attend, arrays)
    assert_close(results[::3], expected[::3])
    assert all(np.isfinite(x).all() for x in results)


@long
def test_a_cast_of_the_scores_happens(fused, monkeypatch):
    def rounding(m, q, k, v):
        return m.softmax(m.widen(ops.cast(q @ swapped(m, k), popxl.bfloat16))) @ v

    arrays = [np.round(x * 8) for x in normal(*[SHAPE] * 3)]
    result = run(lambda *ts: rounding(IN_POPXL, *ts), *arrays)
    assert fused == FUSED[:1]
    assert_close([result], [as_written(monkeypatch, lambda *ts: rounding(IN_POPXL, *ts), *arrays)])


def two_layers(recomputes):
    """Return what calls one graph twice with a mask from outside, and then its gradient twice."""

    def layer(x, mask):
        return ops.dropout(ops.softmax(x @ swapped(IN_POPXL, x) + mask, -1), seed(), 0.1) @ x

    def seed():
        return popxl.constant([1, 2], popxl.uint32)

    def build(x, grad):
        mask = popxl.constant(np.triu(np.full((TOKENS, TOKENS), -1e4), 1), popxl.float32)
        graph = popxl.gir().create_graph(layer, x, mask)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])
        sites = [ops.call_with_info(graph, x, mask)]
        sites.append(ops.call_with_info(graph, sites[0].outputs[0], mask))
        for site in reversed(sites):
            saved = ops.call_with_info(graph, *site.inputs) if recomputes else site
            (grad,) = ops.call(info.graph, grad, inputs_dict=info.inputs_dict(saved))
        return sites[1].outputs[0], grad

    return build


@pytest.mark.parametrize("recomputes", [False, True])
def test_layers_that_share_a_graph_are_found(recomputes):
    steps = steps_of(two_layers(recomputes), *normal(SHAPE, SHAPE))
    kernels = [step for step in steps if is_a_kernel(step)]
    assert [step.op.name for step in kernels].count(FUSED[1]) == 2
    assert all(isinstance(step.attrs["form"].on_scores[0], Causal) for step in kernels)
    assert not any(step.op.name == "softmax" for step in steps)


@long
def test_recomputed_layers_give_the_same(fused, monkeypatch):
    arrays = [x / 2 for x in normal(SHAPE, SHAPE)]
    results = run(two_layers(recomputes=True), *arrays)
    assert_close(results, as_written(monkeypatch, two_layers(recomputes=False), *arrays))


@pytest.mark.parametrize("wanted", [(1,), (2,), (0, 3), (1, 2, 3)])
@pytest.mark.parametrize("function", [causal, attentions.asked_for])
def test_any_of_its_results_may_be_unused(function, wanted):
    def build(*tensors):
        results = training(function)(*tensors)
        return [results[i] for i in wanted]

    assert kernels_of(build, *normal(*[SHAPE] * 3)) == FUSED


def test_it_is_found_in_the_gradient_of_a_loop():
    def repeated(m, q, k, v):
        graph = popxl.gir().create_graph(lambda *ts: causal(m, *ts), q, k, v)
        return ops.repeat(graph, 3, q, k, v)[0]

    names = [step.op.name for step in steps_of(training(repeated), *normal(*[SHAPE] * 3))]
    assert FUSED[1] in names
    assert "softmax" not in names


def shows_probabilities(q, k, v):
    weights = ops.softmax(q @ swapped(IN_POPXL, k), -1)
    return weights @ v, weights


def learns_a_bias(q, k, v):
    def attend(m, bias, k, v, q):
        return m.softmax(q @ swapped(m, k) + bias) @ v

    return training(attend)(popxl.variable(np.zeros(TOKENS, np.float32)), k, v, q)


def saves_remotely(q, k, v):
    graph = popxl.gir().create_graph(lambda *ts: causal(IN_POPXL, *ts), q, k, v)
    info = popxl.transforms.autodiff(graph)
    site = ops.call_with_info(graph, q, k, v)
    saved = info.inputs_dict(site)
    for parameter, t in saved.items():
        buffer = popxl.remote_buffer(t.shape, t.dtype)
        ops.remote_store(buffer, 0, t)
        saved[parameter] = ops.remote_load(buffer, 0)
    return site.outputs[0], *ops.call(info.graph, q, inputs_dict=saved)


def rounds_probabilities(q, k, v):
    weights = ops.cast(ops.softmax(q @ swapped(IN_POPXL, k), -1), popxl.float16)
    return [ops.cast(weights, popxl.float32) @ v]


def sums_over_the_queries(q, k, v):
    return [swapped(IN_POPXL, ops.softmax(q @ swapped(IN_POPXL, k), -1)) @ v]


def normalises_two_axes(q, k, v):
    return [ops.softmax(q @ swapped(IN_POPXL, k), -2, flatten=True) @ v]


def in_float64(*tensors):
    return [causal(IN_POPXL, *(ops.cast(t, popxl.float64) for t in tensors))]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (shows_probabilities, "probabilities are also read by `write_row`"),
        (learns_a_bias, "also read by `add_grad`"),
        (saves_remotely, "also read by `store_entry`"),
        (rounds_probabilities, "rounded by a cast"),
        (sums_over_the_queries, "does not sum over the axis of the softmax"),
        (normalises_two_axes, "not over the last axis alone"),
        (in_float64, "not all in float32"),
        (lambda q, k, v: [ops.softmax(q @ swapped(IN_POPXL, k), -1) * 2], "read by"),
    ],
)
def test_what_is_not_recognised_is_left_alone_and_the_log_says_why(
    build, reason, capfd, monkeypatch
):
    monkeypatch.setenv("POPART_LOG_LEVEL", "DEBUG")
    arrays = normal(*[SHAPE] * 3)
    found, written = (steps_of(build, *arrays, target=target) for target in (EAGER, AS_WRITTEN))
    assert [step.op for step in found] == [step.op for step in written]
    assert reason in capfd.readouterr().err


@pytest.mark.parametrize("shape", [(8, 40, 24, 32), (3, 128, 8), (2, 512, 320)])
def test_small_attention_is_left_alone(shape, monkeypatch):
    monkeypatch.undo()
    assert kernels_of(training(causal), *normal(*[shape] * 3), target=CPU) == []


@long
def test_temporaries_are_linear_in_the_length():
    def temporaries(tokens):
        return scratch_bytes(program(training(causal), *normal(*[(2, tokens, 64)] * 3)))

    short, longer = temporaries(2048), temporaries(4096)
    assert longer <= 0.25 * 2 * 4096**2 * 4
    assert longer <= 2.1 * short


@long
@pytest.mark.parametrize("dtype", [popxl.float32, popxl.float16, popxl.bfloat16])
def test_decoding_a_token_does_not_copy_the_cache(dtype):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        query, row = (popxl.variable(np.ones((heads, 1, 64)), dtype) for heads in (9, 3))
        position = popxl.variable(900)
        caches = [popxl.variable(np.ones((3, 4096, 64)), dtype) for _ in range(2)]
        key, value = (ops.dynamic_update_(t, position, row, [1], [1], True) for t in caches)
        store(
            ops.attention(
                query, key, value, ops.less_equal(popxl.constant(np.arange(4096)), position)
            )
        )
    assert scratch_bytes(ir) < key.nelms


@pytest.mark.long
def test_a_mask_that_ops_make_is_as_good_as_a_constant():
    def program(mask):
        ir = popxl.Ir()
        with ir.main_graph:
            q = load(np.zeros((2, 1024, 16), np.float32))[1]
            store(ops.softmax(ops.where(mask(), q @ q.mT, -np.inf), -1) @ q)
        return popxl.Session(ir).stablehlo()

    expected = program(lambda: popxl.constant(np.tri(1024, dtype=bool)))
    assert program(lambda: ops.tril(ops.ones((1024, 1024), popxl.bool))) == expected
    assert program(lambda: ops.arange(1024)[:, None] >= ops.arange(1024)) == expected
