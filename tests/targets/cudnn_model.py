"""JAX's own wrapper of cuDNN's attention on a CPU, with a model of just the kernel.

The model has the kernel's known faults, so that a test fails if one is reached.
"""

import contextlib
import types

import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as wrapper
from jax.interpreters import mlir

from popxl.targets.gpu import cudnn


def _per_query_head(x, query):
    return jnp.repeat(x.astype(np.float32), query.shape[2] // x.shape[2], 2)


def _has_key(key, lengths, mask_type):
    limits = lengths if "PADDING" in mask_type.name else jnp.full(len(key), key.shape[1])
    return jnp.arange(key.shape[1]) < limits[:, None]


def _scores(query, key, bias, lengths, *, scale, variadic_args, mask_type, **settings):
    products = jnp.einsum("btnh,bsnh->bnts", query.astype(np.float32), _per_query_head(key, query))
    scores = products * np.float32(scale)
    if variadic_args[0]:
        assert bias.dtype == query.dtype and bias.shape[2:] == scores.shape[2:]
        assert bias.shape[0] in (1, len(scores)) and bias.shape[1] in (1, scores.shape[1])
        scores += jnp.where(bias.astype(np.float32) < -(2.0**20), np.nan, bias.astype(np.float32))
    if "CAUSAL" in mask_type.name:
        scores = jnp.where(jnp.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    return jnp.where(_has_key(key, lengths, mask_type)[:, None, None], scores, -np.inf)


def _forward(query, key, value, bias, query_lengths, lengths, *unused, **settings):
    scores = _scores(query, key, bias, lengths, **settings)
    highest = scores.max(-1, keepdims=True)
    powers = jnp.exp(scores - highest)
    total = powers.sum(-1, keepdims=True)
    result = jnp.einsum("bnts,bsnh->btnh", powers / total, _per_query_head(value, query))
    results = [result.astype(query.dtype), (highest + jnp.log(total))[..., 0]]
    return results if settings["is_training"] else results[:1]


def _backward(query, key, value, bias, query_lengths, lengths, *others, **settings):
    assert not settings["variadic_args"][1], "Nothing needs the gradient of the bias."
    logs, result, grad = (x.astype(np.float32) for x in others[4:7])
    weights = jnp.exp(_scores(query, key, bias, lengths, **settings) - logs[..., None])
    if key.shape[1] % 128:
        weights = jnp.where(logs[..., None] < -88.7, np.nan, weights)
    of_weights = jnp.einsum("btnh,bsnh->bnts", grad, _per_query_head(value, query))
    mean = jnp.einsum("btnh,btnh->bnt", grad, result)[..., None]
    of_products = weights * (of_weights - mean) * np.float32(settings["scale"])

    def for_each_key(weights, rows):
        sums = jnp.einsum("bnts,btnh->bsnh", weights, rows.astype(np.float32))
        sums = sums.reshape(*key.shape[:3], -1, rows.shape[-1]).sum(3)
        is_written = _has_key(key, lengths, settings["mask_type"])[..., None, None]
        return jnp.where(is_written, sums, np.nan)

    of_query = jnp.einsum("bnts,bsnh->btnh", of_products, _per_query_head(key, query))
    grads = of_query, for_each_key(of_products, query), for_each_key(weights, grad)
    return [x.astype(query.dtype) for x in grads]


mlir.register_lowering(wrapper._dot_product_attention_fwd_p, mlir.lower_fun(_forward), "cpu")
mlir.register_lowering(wrapper._dot_product_attention_bwd_p, mlir.lower_fun(_backward), "cpu")


@contextlib.contextmanager
def as_on_an_h100():
    """Let JAX's wrapper find cuDNN, and skip popxl's probe of it."""
    with pytest.MonkeyPatch.context() as patch:
        versions = types.SimpleNamespace(cudnn_get_version=lambda: 91000)
        patch.setattr(wrapper, "cuda_versions", versions)
        patch.setattr(wrapper, "check_compute_capability", lambda wanted: float(wanted) <= 9)
        patch.setattr(wrapper, "is_cuda_compute_capability_equal", lambda wanted: wanted == "9.0")
        patch.setattr(cudnn, "probe", lambda *arguments: None)
        yield
