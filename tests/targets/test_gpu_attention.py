"""Attention through cuDNN. Without `--gpu` it runs on a CPU, where only the kernel is modelled."""

import contextlib
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.targets import GPU, target_for
from popxl.targets.gpu import attention, cudnn, masks, plain_attention
from tests.programs import PLACEMENTS, run
from tests.targets import attentions
from tests.targets.attentions import (
    SHAPE,
    TOKENS,
    asked_for_with_a_mask,
    assert_close,
    causal,
    causal_and_padded,
    in_popxl,
    in_torch,
    left_padding,
    normal,
    operands_of,
    padded,
    swapped,
    training,
)
from tests.targets.cudnn_model import as_on_an_h100
from tests.targets.gpu_programs import GPU_ON_A_CPU, use_target
from tests.targets.test_attention import kernels_of
from tests.values import test_removed_nan as removed_nan

long = pytest.mark.long
BFLOAT16, PROBE = popxl.bfloat16.as_numpy(), cudnn.probe
SMALL = dataclasses.replace(attention.KERNEL, fewest_tokens=16, fewest_scores=0)
EAGER = dataclasses.replace(GPU, kernels=(SMALL, *GPU.kernels[1:]))


@pytest.fixture(autouse=True)
def with_cudnn(monkeypatch, request):
    on_a_cpu = dataclasses.replace(
        GPU_ON_A_CPU, kernels=EAGER.kernels, xla_options=attentions.quick_to_compile
    )
    is_real = request.config.getoption("--gpu")
    use_target(monkeypatch, EAGER if is_real else on_a_cpu)
    with contextlib.nullcontext() if is_real else as_on_an_h100():
        yield


@pytest.fixture
def only(monkeypatch):
    """`only(way)` makes the result of every other way NaN, as it does that without cuDNN."""

    def spoil(owner, method):
        original = getattr(owner, method)

        def spoilt(self, *arguments):
            results = original(self, *arguments)
            if type(self) is not owner:
                return results
            return jax.tree.map(lambda x: x * jnp.asarray(np.nan, x.dtype), results)

        monkeypatch.setattr(owner, method, spoilt)

    def keep(wanted):
        spoil(attention._Attention, "as_written")
        for way in {masks.Implicit, masks.Lengths, masks.Bias} - {wanted}:
            spoil(way, "forward")

    return keep


def check(function, arrays):
    assert_close(in_popxl(function, arrays), in_torch(function, arrays), half_units=4)


def factors(dtype=np.float16):
    return normal(*[SHAPE] * 3, dtype=dtype)


def right_padding(fill):
    return left_padding(fill)[..., ::-1].copy()


@pytest.mark.parametrize(
    ("written", "way"),
    [
        ("groups as rows", masks.Implicit),
        pytest.param("chosen", masks.Bias, marks=long),
        pytest.param("selected", masks.Implicit, marks=long),
        pytest.param("tokens first", masks.Implicit, marks=long),
        pytest.param("groups broadcast", masks.Implicit, marks=long),
        pytest.param("one head", masks.Implicit, marks=long),
        pytest.param("asked for", masks.Implicit, marks=long),
        pytest.param("padded", masks.Bias, marks=long),
        pytest.param("causal and padded", masks.Bias, marks=long),
        pytest.param("asked for, masked", masks.Bias, marks=long),
    ],
)
def test_values_and_gradients(only, written, way):
    only(way)
    check(*operands_of(written, np.float16))


@long
def test_queries_that_follow_a_prefix_take_a_bias(only):
    only(masks.Bias)
    function, arrays = operands_of("after a prefix", np.float16)

    def build(*tensors):
        return function(attentions.IN_POPXL, *tensors)

    assert_close([run(build, *arrays)], in_torch(function, arrays)[:1], half_units=4)


@long
@pytest.mark.parametrize(
    ("function", "mask"),
    [
        (causal_and_padded, np.float16(right_padding(-1e4))),
        (asked_for_with_a_mask, right_padding(1) == 0),
        (asked_for_with_a_mask, right_padding(-3.4e38)),
    ],
    ids=["causal", "bool", "float32"],
)
def test_padding_at_the_end_becomes_lengths(only, function, mask):
    only(masks.Lengths)
    check(function, [*factors(), mask])


@pytest.mark.parametrize(
    ("placement", "is_shared", "way"),
    [
        ("folded", True, masks.Bias),
        pytest.param("folded", False, masks.Lengths, marks=long),
        *(pytest.param(each, False, masks.Bias, marks=long) for each in PLACEMENTS),
    ],
)
def test_masks_in_every_placement(only, placement, is_shared, way):
    """The mask has a row for each sequence, so a shared one must be repeated over the fold."""
    only(way)
    replicas, base = 4, (left_padding if way is masks.Bias else right_padding)(-np.inf)
    each = np.float16([np.roll(base, 0 if is_shared else i, 0) for i in range(replicas)])
    arrays = [*normal(*[(replicas, *SHAPE)] * 3, dtype=np.float16), each]

    def build(q, k, v, mask):
        return training(padded)(q, k, v, popxl.variable(each[0]) if is_shared else mask)

    results = run(build, *arrays, replicas=replicas, placement=placement)
    expected = np.stack([in_torch(padded, own) for own in zip(*arrays, strict=True)], 1)
    assert_close(results, expected, half_units=4)


@long
@pytest.mark.parametrize(("fill", "dtype"), [(-1e4, np.float16), (-1e9, BFLOAT16), (-1e9, None)])
def test_a_query_that_sees_only_padding_keeps_its_scores(only, fill, dtype):
    only(masks.Bias)
    is_seen = attentions.VISIBLE & (left_padding(1) == 0)
    mask = np.where(is_seen, 0, fill).astype(dtype or np.float32)
    check(asked_for_with_a_mask, [*factors(dtype or np.float16), mask])


@long
def test_a_float32_bias_that_half_precision_cannot_hold_is_not_rounded():
    (bias,) = normal((TOKENS, TOKENS))
    q, k, v = factors()
    q[..., 0], k[..., 0] = 32, np.arange(TOKENS)  # The bias cancels this part of the scores.
    arrays = [q, k, v, bias - np.float32(9.6 * np.arange(TOKENS))]
    found, expected = (f(asked_for_with_a_mask, arrays) for f in (in_popxl, in_torch))
    assert_close(found[::3], expected[::3], half_units=4)


@long
def test_scores_far_below_zero_have_a_gradient():
    q, k, v = factors()
    q[..., 0], k[..., 0] = 20, -20
    found, expected = (compute(causal, [q, k, v]) for compute in (in_popxl, in_torch))
    assert np.isfinite(found).all()
    assert_close(found[::3], expected[::3], half_units=4)


@long
def test_a_finite_causal_mask_does_not_hide_a_huge_score():
    q, k, v = factors()
    q[0, 0, :, 0], k[0, 0, :, 0], k[0, 0, -1, 0] = 240, 0, 240
    found = in_popxl(causal, [q, k, v])
    np.testing.assert_array_equal(found[0][0, 0, 0], v[0, 0, -1])
    assert_close(found[::3], in_torch(causal, [q, k, v])[::3], half_units=4)


@long
@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_an_added_mask_does_not_hide_a_nan(operand):
    arrays = factors()
    arrays[operand][1, 2, -1, 3] = np.nan
    check(causal, arrays)


@long
def test_a_row_of_minus_infinity_still_gives_nan():
    padding = left_padding(0) + np.float32([[[[-np.inf]]], [[[0]]]])
    result = in_popxl(padded, [*factors(), np.float16(padding)])[0]
    assert np.isnan(result[0]).all() and np.isfinite(result[1]).all()


@long
@pytest.mark.parametrize("kind", ["bool", "added", "keys only"])
def test_padding_that_is_not_finite_stays_hidden(kind, monkeypatch):
    monkeypatch.setattr(attention, "_STRIP_SCORES", 0)
    removed_nan.test_padding_that_is_not_finite_reaches_no_result_and_no_gradient(
        40, 64, "f2", kind
    )


@long
def test_a_nan_in_a_gradient_reaches_just_the_keys_that_its_query_sees():
    def build(q, k, v, grad):
        graph = popxl.gir().create_graph(lambda *x: ops.attention(*x, is_causal=True), q, k, v)
        info, site = popxl.transforms.autodiff(graph), ops.call_with_info(graph, q, k, v)
        return ops.call(info.graph, grad, inputs_dict=info.inputs_dict(site))[2]

    grad = np.ones(SHAPE, np.float16)
    grad[:, :, 7] = np.nan
    is_nan = np.isnan(run(build, *factors(), grad))
    assert is_nan[:, :, :8].all() and not is_nan[:, :, 8:].any()


@long
@pytest.mark.parametrize("is_large", [False, True])
def test_decoding_hides_what_the_rest_of_the_cache_holds(is_large, monkeypatch):
    monkeypatch.setattr(plain_attention, "_LARGE_CACHE", 0 if is_large else np.inf)
    removed_nan.test_padding_that_is_not_finite_reaches_no_result_and_no_gradient(
        1, 300, "f2", "keys only"
    )


@long
def test_a_small_float16_gradient_survives_a_long_softmax():
    def attend(q, k, v, mask):
        return ops.attention(q, k, v) * 2**-16

    x = np.zeros((1, 2048, 4), np.float16)
    assert (run(removed_nan.with_gradients(attend), x, x, x, True)[3] == 2**-16).all()


def dropping(m, q, k, v):
    seed = m.constant(np.uint32([1, 2]))
    return ops.dropout(m.softmax(q @ swapped(m, k)), seed, 0.1) @ v


@pytest.mark.parametrize(
    ("function", "dtype", "depth", "reason"),
    [
        (causal, np.float32, 8, "all float16"),
        (dropping, np.float16, 8, "drop those"),
        (causal, np.float16, 12, "multiple of 8"),
    ],
)
def test_what_cudnn_cannot_do_stays_as_written(function, dtype, depth, reason, capfd, monkeypatch):
    monkeypatch.setenv("POPART_LOG_LEVEL", "DEBUG")
    arrays = normal(*[(*SHAPE[:-1], depth)] * 3, dtype=dtype)
    assert kernels_of(training(function), *arrays, target=EAGER) == []
    assert reason in capfd.readouterr().err


@long
def test_a_mask_that_hides_too_little_becomes_a_bias(only):
    only(masks.Bias)
    check(lambda *arguments: causal(*arguments, fill=-5), factors())


def test_a_gpu_that_is_too_old_is_not_asked(capfd, monkeypatch):
    old = types.SimpleNamespace(device_kind="Tesla T4", compute_capability="7.5")
    monkeypatch.setattr(cudnn, "local_gpus", lambda: [old])
    monkeypatch.setenv("POPART_LOG_LEVEL", "INFO")
    assert kernels_of(training(causal), *factors(), target=EAGER) == []
    assert "Tesla T4 is older" in capfd.readouterr().err


@long
def test_the_probe_passes_a_kernel_that_works():
    PROBE.__wrapped__(np.dtype(BFLOAT16), (64, 64), True)


@long
def test_a_kernel_that_fails_the_probe_is_not_used(capfd, monkeypatch, skipped_rewrites):
    def ignoring_lengths(factors, bias, lengths, *settings, original=cudnn.cudnn_attention):
        return original(factors, bias, None, *settings)

    monkeypatch.setattr(cudnn, "probe", PROBE.__wrapped__)
    monkeypatch.setattr(cudnn, "cudnn_attention", ignoring_lengths)
    assert kernels_of(training(causal), *factors(), target=EAGER) == []
    assert skipped_rewrites.pop() == "attention" and "wrong values" in capfd.readouterr().err


@long
def test_a_kernel_that_fails_to_compile_is_not_used(capfd, monkeypatch, skipped_rewrites):
    def unknown_to_xla(factors, *settings, original=cudnn.cudnn_attention):
        result, logs = original(factors, *settings)
        call = jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct(logs.shape, logs.dtype))
        return result, call(jax.lax.stop_gradient(logs))

    monkeypatch.setattr(cudnn, "probe", lambda *arguments: None)
    monkeypatch.setattr(cudnn, "cudnn_attention", unknown_to_xla)
    check(causal, factors())
    assert skipped_rewrites.pop() == "vendor kernels"
    assert "no_such_kernel" in capfd.readouterr().err


def test_one_setting_turns_vendor_kernels_off(monkeypatch):
    assert target_for("gpu").has_vendor_kernels
    monkeypatch.setenv("POPXL_VENDOR_KERNELS", "0")
    assert not target_for("gpu").has_vendor_kernels
    assert target_for("gpu").name != GPU.name  # So the cache keeps the two apart.
    monkeypatch.setenv("POPXL_VENDOR_KERNELS", "no")
    with pytest.raises(ValueError, match="POPXL_VENDOR_KERNELS is 1 to use them or 0"):
        target_for("gpu")
