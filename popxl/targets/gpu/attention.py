"""Attention through cuDNN, wherever that gives the values that the program would.

cuDNN lets a hidden NaN through a weight of 0, and treats masks in its own way (`masks.py`). Neither
matters for ordinary operands. So each run first bounds the scores, and branches on the device:

    index = the first way whose margin exceeds the spread of the scores
    result = switch(index, [cuDNN with lengths, cuDNN with a bias, the attention as written])

Choosing first takes one pass over the operands. To test the results and then redo them would also
copy them, since that is what XLA does with whatever a branch passes on.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl import dtypes
from popxl._base.log import Logger
from popxl.core.op import Shape, Spec
from popxl.lowering.computation import tracing_settings
from popxl.lowering.target import Target
from popxl.ssa.rewrite import NoMatch
from popxl.targets.attention.form import ATTENTION, AttentionKernel, Form
from popxl.targets.attention.redo import as_written
from popxl.targets.gpu import cudnn
from popxl.targets.gpu.masks import check_stages, masks_of, scale_of, ways_for
from popxl.targets.gpu.plain_attention import plain_attention

_log = Logger("session")

# In float32, the `exp` of anything lower is 0.
_UNDERFLOW = -104
# Where the keys end within one of its blocks, cuDNN's gradient is NaN for a lower log-sum-exp.
_BLOCK, _LOWEST_LOG = 128, -88
# As written, an attention holds about this many scores at a time.
_STRIP_SCORES = 2**23


def _over_the_fold(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Make a device's replicas one more batch axis, so that all take one branch and one call.

    JAX's own rule for mapping cuDNN's call loses track of a bias that is broadcast.
    """

    @functools.wraps(kernel)
    def compute(*arrays: Array, form: Form, **attrs: Any) -> Any:
        mappable = jax.custom_batching.custom_vmap(functools.partial(kernel, form=form, **attrs))
        first_side = len(arrays) - sum(hasattr(stage, "side") for stage in form.on_scores)

        @mappable.def_vmap
        def rule(size: int, are_mapped: Sequence[bool], *arrays: Array) -> Any:
            stacks = [
                x if is_mapped else lax.broadcast(x, [size if i < first_side else 1])
                for i, (x, is_mapped) in enumerate(zip(arrays, are_mapped, strict=True))
            ]
            results = compute(*stacks, form=replace(form, shape=(size, *form.shape)), **attrs)
            return results, (True,) * len(results)

        return mappable(*arrays)

    return compute


def _squares(*arrays: Array) -> list[dict[int, Array]]:
    """Return the squares by their arrays' positions, in groups that one kernel can reduce."""
    groups: dict[Shape, dict[int, Array]] = defaultdict(dict)
    for i, x in enumerate(arrays):
        groups[x.shape][i] = jnp.square(x.astype(np.float32))
    return list(groups.values())


def _sum_of_squares(*arrays: Array) -> Array:
    sums = (functools.reduce(lax.add, group.values()).sum() for group in _squares(*arrays))
    return functools.reduce(lax.add, sums)


def _longest_rows(*arrays: Array) -> list[Array]:
    def reduced(combine: Callable[..., Array], group: Any, axes: Sequence[int]) -> Any:
        zeros = dict.fromkeys(group, np.float32(0))
        return lax.reduce(group, zeros, functools.partial(jax.tree.map, combine), axes)

    largest: dict[int, Array] = {}
    for group in _squares(*arrays):
        largest |= reduced(lax.max, reduced(lax.add, group, [3]), [0, 1, 2])
    return [jnp.sqrt(largest[i]) for i in range(len(arrays))]


def _switch(index: Array, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """Like `lax.switch`, with flat arrays. XLA would lay others out to suit the longest branch."""

    def flat(tree: Any) -> Any:
        return jax.tree.map(jnp.ravel, tree)

    def shaped(tree: Any, like: Any) -> Any:
        return jax.tree.map(lambda x, y: x.reshape(y.shape), tree, like)

    sides = [lambda xs, run=run: flat(run(*shaped(xs, operands))) for run in branches]
    # Without the barrier, it would move the flattening into the branches.
    results = lax.switch(index, sides, lax.optimization_barrier(flat(operands)))
    return shaped(results, jax.eval_shape(branches[0], *operands))


class _Attention:
    """The operands of one attention, and the ways to compute it.

    All that enters or leaves a branch is in cuDNN's layout, since XLA cancels no transposes there.
    """

    def __init__(self, form: Form, operands: Sequence[Array]) -> None:
        self._form, self._sides = form, operands[3:]
        self._batches = [x.shape[:-2] for x in operands[:3]]
        self.layout = cudnn.Layout(operands[0].shape, operands[1].shape)
        self.factors = [*map(self.layout.merged, operands[:3])]
        self.ways = ways_for(form, self._sides, self.layout)

    def apart(self, factors: Sequence[Array]) -> tuple[Array, ...]:
        """Return the factors, or their gradients, in the form's layout."""
        return tuple(map(self.layout.apart, factors, self._batches))

    def first_way_that_will_do(self) -> Array:
        """Return its position, or the number of ways if none is sure to be right."""
        scale = scale_of(self._form.on_scores)
        if self.ways[0].is_exact:  # Any bound will do, and this one takes fewer kernels.
            spread = _sum_of_squares(*self.factors) * scale
        else:
            query, key, value = _longest_rows(*self.factors)
            spread = jnp.where(jnp.isfinite(value), 2 * query * key * scale, np.inf)

        def starting_at(i: int) -> Array:
            will_do = spread - _UNDERFLOW < self.ways[i].margin()
            if i + 1 == len(self.ways):
                return jnp.where(will_do, np.int32(i), np.int32(i + 1))
            return lax.cond(will_do, lambda: np.int32(i), lambda: starting_at(i + 1))

        return starting_at(0)

    def as_written(self, factors: Sequence[Array]) -> Array:
        """Return the result without cuDNN."""
        form = self._form
        queries = max(_STRIP_SCORES * form.shape[-2] // math.prod(form.shape), 16)
        result = as_written(form, self.apart(factors), self._sides, queries, plain_attention)
        return self.layout.merged(result)


@_over_the_fold
def _cudnn_attention(*operands: Array, form: Form, has_gradient: bool) -> tuple[Array, ...]:
    """The residuals are the way that was taken, each query's log-sum-exp, and the result again."""
    attention, batch = _Attention(form, operands), form.shape[:-2]
    branches = [way.forward for way in attention.ways]

    def otherwise(factors: Sequence[Array]) -> tuple[Array, Array]:
        sequences, queries, heads, _ = factors[0].shape
        return attention.as_written(factors), jnp.zeros((sequences, heads, queries), np.float32)

    index = jnp.int32(0)
    if masks_of(form):
        index, branches = attention.first_way_that_will_do(), [*branches, otherwise]
    result, logs = _switch(index, branches, attention.factors)
    result = attention.layout.apart(result, batch)
    logs = attention.layout.apart(logs.mT[..., None], batch)
    return result, lax.broadcast(index, batch), logs, result


def _residuals(query: Array, key: Array, value: Array, *sides: Array, form: Form) -> list[Spec]:
    rows = form.shape[:-1]
    index, logs = Spec(rows[:-1], dtypes.int32), Spec((*rows, 1), dtypes.float32)
    return [index, logs, Spec((*rows, value.shape[-1]), form.dtype)]


@_over_the_fold
def _cudnn_attention_grad(
    grad: Array, index: Array, logs: Array, result: Array, *operands: Array, form: Form
) -> tuple[Array, ...]:
    attention = _Attention(form, operands)
    logs, result, grad = map(attention.layout.merged, (logs, result, grad))
    logs, index = logs[..., 0].mT, index.ravel()[0]
    branches: list[Callable[..., Any]] = [way.backward for way in attention.ways]

    def otherwise(factors: Sequence[Array], logs: Array, result: Array, grad: Array) -> Any:
        return jax.vjp(attention.as_written, factors)[1](grad)[0]

    conditions = []
    if masks_of(form):
        conditions.append(jnp.isfinite(_sum_of_squares(grad)))
    if form.shape[-1] % _BLOCK or len(branches) > 1:
        conditions.append(logs.min() > _LOWEST_LOG)
    if conditions:
        index = jnp.where(functools.reduce(lax.bitwise_and, conditions), index, len(branches))
        branches.append(otherwise)
    return attention.apart(_switch(index, branches, attention.factors, logs, result, grad))


def _applies(*types: Array, form: Form, has_gradient: bool) -> bool:
    query, key, value, *_ = types
    kinds = {x.dtype for x in (query, key, value)} | {form.dtype._native}
    if kinds not in ({dtypes.float16._native}, {dtypes.bfloat16._native}):
        raise NoMatch("cuDNN takes operands that are all float16, or all bfloat16")
    if query.shape[:-2] != form.shape[:-2] or key.shape[:-1] != value.shape[:-1]:
        raise NoMatch("cuDNN can share only a key together with its value between heads")
    check_stages(form)

    def attempt(*operands: Array) -> None:
        attention = _Attention(form, operands)
        for way in attention.ways:
            if has_gradient:  # JAX then makes further checks.
                jax.vjp(way.forward, attention.factors)
            else:
                way.forward(attention.factors)

    with tracing_settings(Target("cudnn")):
        # What else cuDNN accepts depends on its version and on the device, so JAX is asked.
        try:
            cudnn.check_architecture()
            jax.eval_shape(attempt, *types)
        except Exception as error:
            reason = f"cuDNN does not take it ({type(error).__name__}: {error})"
            _log.info(f"Attention with scores of shape {form.shape} stays as written: {reason}")
            raise NoMatch(reason) from None
        cudnn.probe(query.dtype, (key.shape[-1], value.shape[-1]), has_gradient)
    return True


KERNEL = AttentionKernel(
    ATTENTION,
    _cudnn_attention,
    _applies,
    gradient=_cudnn_attention_grad,
    residuals=_residuals,
    is_vendor=True,
    fewest_tokens=32,
    fewest_scores=2**16,
    keeps_hidden_nan=False,
)
