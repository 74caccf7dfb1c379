"""The ops that only gradient graphs hold, above all the one that a `Computed` rule stands for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from popxl.core.gradient import STOP, Chosen, Computed, GradRule, by_hand, by_vjp
from popxl.core.ir import Node
from popxl.core.op import Forward, Spec, define_op
from popxl.lowering.replicas.linearity import IS_A_SUM, LINEAR, SUMMED, OperandSets, linear_in
from popxl.ops._shared.precision import REPEATING, widened
from popxl.ops._shared.rules import same_as_input


@linear_in((0,))
@define_op(infer=lambda t, *, spec: spec, grad=by_hand(lambda grad, t, spec: grad))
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


@dataclass(frozen=True)
class _Gradient:
    """The attributes of a `gradient` node, and what it computes."""

    forward: Forward
    operand: int
    rule: Computed
    given: tuple[int, ...]

    def compute(self, arrays: Sequence[Array]) -> Array:
        if self.rule.formula is None:
            return self._vjp(self._forward_function, arrays)
        grads, saved, results = self._split(arrays)
        operands = [
            saved[i] if i in saved else jax.ShapeDtypeStruct(spec.shape, spec.dtype._native)
            for i, spec in enumerate(self.forward.types)
        ]
        grad = self.rule.formula(grads[0], *operands, *results, **dict(self.forward.attrs))
        return _unbroadcast(grad, self.forward.types[self.operand])

    def is_a_sum(self, varying: Sequence[bool]) -> bool:
        """Whether this is the gradient of a shared weight, in a product or a lookup."""
        grads_vary, operand_varies, _ = self._split(varying)
        types = self.forward.types
        if self.forward.op not in LINEAR or self.rule.formula or self.operand in operand_varies:
            return False
        # With a shared factor too, JAX would sum the gradients first and then multiply.
        has_own_factors = all(flag or types[i].dtype.is_int for i, flag in operand_varies.items())
        return bool(operand_varies) and all(grads_vary) and has_own_factors

    def summed(self, varying: Sequence[bool], arrays: Sequence[Array]) -> Array | None:
        """The gradient of an operand that replicas share is the sum of their gradients.

        So differentiating the mapped op turns the sum into part of its matmul or convolution.
        """
        if not self.is_a_sum(varying):
            return None
        _, operand_varies, _ = self._split(varying)
        axes = [0 if operand_varies.get(i) else None for i in range(len(self.forward.types))]
        return self._vjp(jax.vmap(self._forward_function, axes, axis_size=len(arrays[0])), arrays)

    def second_order(self, node: Node, operand: int) -> GradRule:
        """The rule for differentiating a gradient node, whose indices and seeds have none."""
        _, saved, _ = self._split(range(len(node.inputs)))
        dtype = node.inputs[operand].dtype
        is_index = not (
            dtype.is_floating_point or dtype.is_complex or dtype is node.inputs[0].dtype
        )
        if is_index or any(k == operand and self._stops(i) for i, k in saved.items()):
            return STOP
        return Computed(needs=None)

    def _stops(self, operand: int) -> bool:
        return self.forward.op.grad_rule(operand) == STOP

    def _forward_function(self, *operands: Array) -> Any:
        return self.forward.op.compute(*operands, **dict(self.forward.attrs))

    def _split(self, items: Sequence[Any]) -> tuple[Sequence[Any], dict[int, Any], Sequence[Any]]:
        assert self.rule.needs is not None
        start, stop = len(self.given), len(self.given) + len(self.rule.needs)
        return (
            items[:start],
            dict(zip(self.rule.needs, items[start:stop], strict=True)),
            items[stop:],
        )

    def _vjp(self, compute: Callable[..., Any], arrays: Sequence[Array]) -> Array:
        types = self.forward.types
        grads, saved, _ = self._split(arrays)
        operands = [
            saved[i] if i in saved else jnp.zeros(spec.shape, spec.dtype._native)
            for i, spec in enumerate(types)
        ]
        dtype = types[self.operand].dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            # PopXL differentiates integers like floats, which JAX does not.
            for i, spec in enumerate(types):
                if spec.dtype is dtype and not self._stops(i):
                    operands[i] = operands[i].astype(jnp.float64)
        if self.forward.op in REPEATING:
            operands[self.operand] = widened(operands[self.operand])

        def results_with_gradients(x: Array) -> list[Array]:
            results = compute(*operands[: self.operand], x, *operands[self.operand + 1 :])
            results = results if isinstance(results, tuple | list) else [results]
            return [results[i] for i in self.given]

        results, pull_back = jax.vjp(results_with_gradients, operands[self.operand])
        (grad,) = pull_back([_cotangent(g, y) for g, y in zip(grads, results, strict=True)])
        return grad.astype(dtype._native)


def _linear_operands(operands: int, attrs: dict[str, Any]) -> OperandSets:
    """Every gradient is linear in the gradients that it is given. Only some gain from saying so."""
    return (tuple(range(len(attrs["given"]))),) if attrs["forward"].op in LINEAR else ()


@LINEAR.declare(_linear_operands)
@IS_A_SUM.declare(lambda varying, **attrs: _Gradient(**attrs).is_a_sum(varying))
@SUMMED.declare(lambda varying, *arrays, **attrs: _Gradient(**attrs).summed(varying, arrays))
@define_op(
    infer=lambda *operands, forward, operand, **attrs: forward.types[operand],
    grad=Chosen(lambda node, operand: _Gradient(**node.attrs).second_order(node, operand)),
)
def gradient(*arrays: Array, **attrs: Any) -> Array:
    """The gradient of one operand of any op that has a `Computed` rule for it.

    Its operands are the gradients of some results, the saved operands and the saved results.

    Attributes:
        forward: The op that is differentiated, with its attributes and its operands' types.
        operand: The position of the operand whose gradient this is.
        rule: The op's rule for that operand, with `needs` spelled out.
        given: The positions of the results that have gradients.
    """
    return _Gradient(**attrs).compute(arrays)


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
        grad = widened(grad).sum(axes)
    return grad.reshape(spec.shape).astype(spec.dtype._native)
