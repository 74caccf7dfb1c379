"""What the GPU's target hands to cuDNN. JAX's own attention stands in for it, on a CPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from popxl import ops, targets
from popxl.targets import GPU, target_for
from popxl.targets.gpu import attention
from tests.targets import attentions
from tests.targets.attentions import (
    SHAPE,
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
from tests.targets.test_attention import kernels_of

long = pytest.mark.long
SMALL = dataclasses.replace(attention.KERNEL, fewest_tokens=16, fewest_scores=0)
EAGER = dataclasses.replace(
    GPU,
    shares_host_memory=True,
    kernels=(SMALL, *GPU.kernels[1:]),
    xla_options=attentions.quick_to_compile,
)
BY_JAX = jax.nn.dot_product_attention


@pytest.fixture(autouse=True)
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(targets, "CPU", EAGER)


@pytest.fixture
def calls(monkeypatch):
    """Replace cuDNN, and give the `is_causal` and the bias's shape of each call."""
    calls = set()

    def stand_in(query, key, value, bias, *, scale, is_causal, implementation):
        assert implementation == "cudnn"
        assert {x.dtype for x in (query, key, value, query if bias is None else bias)} == {
            query.dtype
        }
        calls.add((is_causal, None if bias is None else bias.shape))
        has_keys = True
        if bias is not None:  # cuDNN gives 0 for a row that is all -inf.
            has_keys = (bias > -np.inf).any(-1, keepdims=True)
            bias, has_keys = jnp.where(has_keys, bias, 0), has_keys.swapaxes(1, 2)
        wide = [x.astype(np.float32) for x in (query, key, value)]
        result = BY_JAX(*wide, bias, scale=scale, is_causal=is_causal)
        return (result * has_keys).astype(query.dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return calls


@pytest.mark.parametrize(
    ("way", "is_causal", "bias"),
    [
        ("groups as rows", True, None),
        ("chosen", False, (2, 1, 40, 40)),
        pytest.param("selected", True, None, marks=long),
        pytest.param("tokens first", True, None, marks=long),
        pytest.param("groups broadcast", True, None, marks=long),
        pytest.param("causal and padded", False, (2, 1, 40, 40), marks=long),
        pytest.param("after a prefix", False, (1, 1, 40, 57), marks=long),
        pytest.param("asked for, masked", False, (2, 1, 40, 40), marks=long),
    ],
)
def test_values_and_gradients(calls, way, is_causal, bias):
    function, arrays = operands_of(way, np.float16)
    assert_close(in_popxl(function, arrays), in_torch(function, arrays), half_units=4)
    assert calls == {(is_causal, bias)}


@long
def test_a_row_of_minus_infinity_still_gives_nan(calls):
    padding = left_padding(0) + np.float32([[[[-np.inf]]], [[[0]]]])
    result = in_popxl(attentions.padded, [*normal(*[SHAPE] * 3, dtype="f2"), np.float16(padding)])[
        0
    ]
    assert calls
    assert np.isnan(result[0]).all()
    assert np.isfinite(result[1]).all()


@long
def test_on_folded_replicas(calls):
    arrays = normal(*[(2, *SHAPE)] * 3, dtype=np.float16)
    results = in_popxl(causal, arrays, replicas=2, placement="folded")
    assert_close(results, np.stack([in_torch(causal, x) for x in zip(*arrays, strict=True)], 1))
    assert calls == {(True, None)}


def dropping(m, q, k, v):
    seed = m.constant(np.uint32([1, 2]))
    return ops.dropout(m.softmax(q @ swapped(m, k)), seed, 0.1) @ v


@pytest.mark.parametrize(
    ("function", "dtype", "reason"),
    [(causal, np.float32, "all float16"), (dropping, np.float16, "drop those")],
)
def test_what_cudnn_cannot_do_stays_as_written(calls, function, dtype, reason, capfd, monkeypatch):
    monkeypatch.setenv("POPART_LOG_LEVEL", "DEBUG")
    assert kernels_of(training(function), *normal(*[SHAPE] * 3, dtype=dtype), target=EAGER) == []
    assert reason in capfd.readouterr().err


def test_a_mask_that_hides_too_little_becomes_a_bias(calls):
    build = training(lambda *arguments: causal(*arguments, fill=-5))
    assert kernels_of(build, *normal(*[SHAPE] * 3, dtype=np.float16), target=EAGER)
    assert calls == {(False, (1, 1, 40, 40))}


def test_a_kernel_that_fails_to_trace_is_not_used(capfd, monkeypatch):
    def refuse(*arrays, **options):
        raise NotImplementedError("Not this head size.")

    monkeypatch.setattr(jax.nn, "dot_product_attention", refuse)
    monkeypatch.setenv("POPART_LOG_LEVEL", "INFO")
    assert kernels_of(training(causal), *normal(*[SHAPE] * 3, dtype="f2"), target=EAGER) == []
    assert "Not this head size." in capfd.readouterr().err


def test_a_kernel_that_fails_to_compile_is_not_used(capfd, monkeypatch, skipped_rewrites):
    def unknown_to_xla(query, *arrays, **options):
        result = jax.ShapeDtypeStruct(query.shape, query.dtype)
        return query + jax.ffi.ffi_call("no_such_kernel", result)(jax.lax.stop_gradient(query))

    monkeypatch.setattr(jax.nn, "dot_product_attention", unknown_to_xla)
    arrays = normal(*[SHAPE] * 3, dtype=np.float16)
    assert_close(in_popxl(causal, arrays), in_torch(causal, arrays), half_units=4)
    logged = capfd.readouterr().err
    assert skipped_rewrites.pop() == "vendor kernels"
    assert "no_such_kernel" in logged


def test_one_setting_turns_vendor_kernels_off(monkeypatch):
    assert target_for("gpu").has_vendor_kernels
    monkeypatch.setenv("POPXL_VENDOR_KERNELS", "0")
    assert not target_for("gpu").has_vendor_kernels
    assert target_for("gpu").name != GPU.name  # So the cache keeps the two apart.
    monkeypatch.setenv("POPXL_VENDOR_KERNELS", "no")
    with pytest.raises(ValueError, match="POPXL_VENDOR_KERNELS is 1 to use them or 0"):
        target_for("gpu")
