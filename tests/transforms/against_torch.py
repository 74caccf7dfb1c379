"""Holding `popxl.value_and_grad` against PyTorch, with one source for both."""

from types import SimpleNamespace

import jax
import numpy as np
import torch

import popxl
from popxl import ops
from tests.programs import run


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def _scan_in_torch(f, carry, xs=None, length=None, reverse=False):
    rows, ys = range(len(jax.tree.leaves(xs)[0]) if length is None else length), {}
    for i in reversed(rows) if reverse else rows:
        carry, ys[i] = f(carry, jax.tree.map(lambda x, i=i: x[i], xs))
    return carry, jax.tree.map(lambda *y: torch.stack(y), *(ys[i] for i in rows))


def _value_and_grad_in_torch(f):
    return lambda *arguments: torch.func.grad_and_value(f)(*arguments)[::-1]


POPXL = SimpleNamespace(
    sum=ops.sum,
    tanh=ops.tanh,
    scan=ops.scan,
    function=popxl.function,
    value_and_grad=popxl.value_and_grad,
)
TORCH = SimpleNamespace(
    sum=torch.sum,
    tanh=torch.tanh,
    scan=_scan_in_torch,
    function=lambda f, recompute=False: f,
    value_and_grad=_value_and_grad_in_torch,
)


def check(loss, params, *others, tolerance=1e-9):
    """Assert that `loss(library, params, *others)` has PyTorch's value and gradients."""
    arrays, structure = jax.tree.flatten((params, *others))

    def results(library, tensors):
        differentiated = library.value_and_grad(lambda *arguments: loss(library, *arguments))
        value, grads = differentiated(*structure.unflatten(tensors))
        assert jax.tree.structure(grads) == jax.tree.structure(params)
        return jax.tree.leaves((value, grads))

    found = run(lambda *tensors: results(POPXL, tensors), *arrays)
    expected = results(TORCH, [torch.tensor(np.float64(array)) for array in arrays])
    for ours, theirs in zip(found, expected, strict=True):
        scale = float(theirs.abs().max())
        np.testing.assert_allclose(np.float64(ours), theirs, rtol=0, atol=tolerance * scale)
