"""The ops that only gradient graphs hold, above all the one that a `Computed` rule stands for."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.core.gradient import STOP, Chosen, Computed, GradRule, by_hand, by_vjp
from popxl.core.ir import Node
from popxl.core.op import Op, Spec, define_op
from popxl.ops._rules import same_as_input


@define_op(infer=lambda t, *, spec: spec, grad=by_hand(lambda grad, t, spec: grad), linear=((0,),))
def copy(t: Array, *, spec: Spec) -> Array:
    """`t` in storage of its own, with the meta shape of `spec`."""
    return t


@define_op(infer=same_as_input, grad=(by_vjp(1), STOP, by_vjp(1)))
def write_row(stack: Array, index: Array, row: Array) -> Array:
    """`stack` with `row` at `index`."""
    return lax.dynamic_update_index_in_dim(stack, row, index, 0)


@define_op(infer=lambda stack, index: Spec(stack.shape[1:], stack.dtype), grad=(by_vjp(1), STOP))
def read_row(stack: Array, index: Array) -> Array:
    """The row of `stack` at `index`."""
    return lax.dynamic_index_in_dim(stack, index, keepdims=False)


def gradient_op(op: Op, rule: Computed, operand: int, given: tuple[int, ...]) -> Op:
    """Return the op for the gradient of `operand`, when the results in `given` have gradients.

    Its operands are those gradients, the saved operands and the saved results, in that order. Its
    attributes are `types`, the `Spec` of each forward operand, and `forward`, the forward node's
    attributes as a tuple of pairs. `rule.needs` must be spelled out.
    """
    gradient = _Gradient(op, rule, operand, given)
    operands = len(given) + len(rule.needs or ()) + len(rule.results)
    return Op(
        f"{op.name}_grad",
        gradient,
        lambda *operands, types, **attrs: types[operand],
        grad=tuple(Chosen(functools.partial(gradient.second_order, i)) for i in range(operands)),
        linear=(tuple(range(len(given))),) if op.linear else (),
        summed=None if rule.formula else gradient.summed,
    )


@dataclass(frozen=True)
class _Gradient:
    op: Op
    rule: Computed
    operand: int
    given: tuple[int, ...]

    def __repr__(self) -> str:
        return f"operand {self.operand} of {self.op}, from results {self.given}"

    def __call__(self, *arrays: Array, types: Sequence[Spec], forward: Any) -> Array:
        grads, saved, results = self._split(arrays)
        if self.rule.formula is None:
            return self._vjp(functools.partial(self.op.compute, **dict(forward)), arrays, types)
        operands = [
            saved[i] if i in saved else jax.ShapeDtypeStruct(spec.shape, spec.dtype._native)
            for i, spec in enumerate(types)
        ]
        grad = self.rule.formula(grads[0], *operands, *results, **dict(forward))
        return _unbroadcast(grad, types[self.operand])

    def summed(
        self, varying: Sequence[bool], *arrays: Array, types: Sequence[Spec], forward: Any
    ) -> Array | None:
        """The gradient of an operand that replicas share is the sum of their gradients.

        So differentiating the mapped op turns the sum into part of its matmul or convolution.
        """
        grads_vary, operand_varies, _ = self._split(varying)
        if operand_varies.get(self.operand) or not all(grads_vary):
            return None
        mapped = jax.vmap(
            functools.partial(self.op.compute, **dict(forward)),
            in_axes=[0 if operand_varies.get(i) else None for i in range(len(types))],
            axis_size=len(arrays[0]),
        )
        return self._vjp(mapped, arrays, types)

    def second_order(self, operand: int, node: Node) -> GradRule:
        """The rule for differentiating a gradient node, whose indices and seeds have none."""
        _, saved, _ = self._split(range(len(node.inputs)))
        dtype = node.inputs[operand].dtype
        is_index = not (
            dtype.is_floating_point or dtype.is_complex or dtype is node.inputs[0].dtype
        )
        if is_index or any(k == operand and self.op.grad_rule(i) == STOP for i, k in saved.items()):
            return STOP
        return Computed(needs=None)

    def _split(self, items: Sequence[Any]) -> tuple[Sequence[Any], dict[int, Any], Sequence[Any]]:
        assert self.rule.needs is not None
        start, stop = len(self.given), len(self.given) + len(self.rule.needs)
        return (
            items[:start],
            dict(zip(self.rule.needs, items[start:stop], strict=True)),
            items[stop:],
        )

    def _vjp(
        self, compute: Callable[..., Any], arrays: Sequence[Array], types: Sequence[Spec]
    ) -> Array:
        grads, saved, _ = self._split(arrays)
        operands = [
            saved[i] if i in saved else jnp.zeros(spec.shape, spec.dtype._native)
            for i, spec in enumerate(types)
        ]
        dtype = types[self.operand].dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            # PopXL differentiates integers like floats, which JAX does not.
            for i, spec in enumerate(types):
                if spec.dtype is dtype and self.op.grad_rule(i) != STOP:
                    operands[i] = operands[i].astype(jnp.float64)

        def results_with_gradients(x: Array) -> list[Array]:
            results = compute(*operands[: self.operand], x, *operands[self.operand + 1 :])
            results = results if isinstance(results, tuple | list) else [results]
            return [results[i] for i in self.given]

        results, pull_back = jax.vjp(results_with_gradients, operands[self.operand])
        (grad,) = pull_back([_cotangent(g, y) for g, y in zip(grads, results, strict=True)])
        return grad.astype(dtype._native)


def _cotangent(grad: Array, result: Array) -> Any:
    if jnp.issubdtype(result.dtype, jnp.inexact):
        return grad.astype(result.dtype)
    return np.zeros(result.shape, jax.dtypes.float0)


def _unbroadcast(grad: Array, spec: Spec) -> Array:
    """Sum `grad` over the axes along which an operand of type `spec` was broadcast."""
    shape = jnp.broadcast_shapes(grad.shape, spec.shape)
    padded = (1,) * (len(shape) - len(spec.shape)) + spec.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != shape[axis])
    grad = jnp.broadcast_to(grad, shape)
    if axes:
        grad = grad.sum(axes)
    return grad.reshape(spec.shape).astype(spec.dtype._native)
