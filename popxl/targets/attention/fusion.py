"""The pass that replaces each large attention, with its gradient, by a target's kernel.

    s = matmul(q, k.T) * c + mask
    p = softmax(s)                              out, residuals = kernel.forward(q, k, v, mask)
    out = matmul(p, v)                   ->
    dq, dk, dv = gradients(g, p, ...)           dq, dk, dv = kernel.backward(g, residuals, q, ...)

The forward graph hands its probabilities to the gradient graph, so first the calls that scores pass
through are inlined. Scores that leave a loop or a branch, or go to a remote buffer, cannot be
followed, and their attention stays as it is.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax

from popxl.core.op import Op, Shape, Spec
from popxl.lowering.kernel import Kernel
from popxl.lowering.saturation import Overflow, overflows
from popxl.ops.activations import _softmax
from popxl.ops.attention import _attention
from popxl.ops.copies import _detach, _identity, _io_tile_copy, _ipu_copy
from popxl.ssa.inline import inline
from popxl.ssa.ir import Function, Step, Temp, all_steps, internal_op
from popxl.ssa.prune import prune
from popxl.ssa.rewrite import NoMatch, Rewriter, pattern, rewrite
from popxl.targets.attention import canonical, redo
from popxl.targets.attention.axes import Placed
from popxl.targets.attention.canonical import Attention
from popxl.targets.attention.chain import PRODUCTS, Link, follow, forward_op
from popxl.targets.attention.constants import Constants
from popxl.targets.attention.form import AttentionKernel
from popxl.transforms.autodiff._gradient_ops import copy, gradient

_COPIES = (copy, _identity, _ipu_copy, _io_tile_copy, _detach)


def fuse_attention(main: Function, kernels: Sequence[Kernel], fold: int) -> Function:
    """Give each attention to the first of `kernels` that takes it. A device has `fold` replicas."""
    for kernel in kernels:
        if isinstance(kernel, AttentionKernel):
            main = _fused_by(replace(kernel, fewest_scores=kernel.fewest_scores // fold), main)
    return main


def _fused_by(kernel: AttentionKernel, main: Function) -> Function:
    steps = [step for step in all_steps(main) if _scores_of(step)]
    if not steps:
        return main
    large = [step for step in steps if _is_large(kernel, _scores_of(step))]
    exposed = rewrite(_inline_around(main, large), _drop_copy) if large else main
    fuser = _Fuser(kernel, exposed)
    roots = (_softmax, _attention, gradient, *PRODUCTS)
    fused = rewrite(exposed, pattern(*roots, is_for_speed=True)(fuser.attention))
    return main if fused is exposed else prune(fused)


@functools.cache
def _as_op(compute: Callable[..., Any]) -> Op:
    return overflows(Overflow.IN_A_PRODUCT)(internal_op(compute))


def _scores_of(step: Step) -> Shape:
    """Return the shape of the scores if `step` is a softmax, or belongs to `ops.attention`."""
    if step.op is _softmax:
        return step.inputs[0].shape
    if _attention in (step.op, forward_op(step)):
        query, key, *_ = _operands_of(step)
        return *query.shape[:-1], key.shape[-2]
    return ()


def _operands_of(step: Step) -> tuple[Temp, ...]:
    """Return the operands of `ops.attention`, given its step or that of one of its gradients."""
    return step.inputs if step.op is _attention else step.inputs[1:]


def _is_large(kernel: AttentionKernel, scores: Shape) -> bool:
    return scores[-1] >= kernel.fewest_tokens and math.prod(scores) >= kernel.fewest_scores


def _inline_around(main: Function, large: Sequence[Step]) -> Function:
    """Inline the calls that keep the parts of an attention apart."""
    sizes = {step.inputs[0].nelms for step in large if step.op is _softmax}
    # The op passes on no scores, but its gradient would have to repeat its forward pass.
    parts = set(large) if any(step.op is gradient for step in large) else set()

    @functools.cache
    def has_a_part(function: Function) -> bool:
        return any(s in parts or any(map(has_a_part, s.functions)) for s in function.steps)

    def is_wanted(site: Step) -> bool:
        passes_scores = any(temp.nelms in sizes for temp in (*site.inputs, *site.outputs))
        return passes_scores or has_a_part(site.functions[0])

    return inline(main, is_wanted)


@pattern(*_COPIES, gradient)
def _drop_copy(rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
    return step.inputs[:1] if step.op in _COPIES or forward_op(step) in _COPIES else None


class _Fused:
    """One attention. Each of its kernels is emitted when its first result is asked for."""

    def __init__(self, kernel: AttentionKernel, attention: Attention, rewriter: Rewriter) -> None:
        self._kernel, self._attention, self._rewriter = kernel, attention, rewriter
        types = [
            attention.frame.spec(x) if isinstance(x, Placed) else Spec(x.shape, x.dtype)
            for x in (*attention.factors, *attention.sides)
        ]
        if attention.form.shape[-2] < kernel.fewest_tokens:
            raise NoMatch("it has too few queries")
        self._attrs = {"form": attention.form, "has_gradient": bool(attention.grads)}
        avals = [jax.ShapeDtypeStruct(spec.shape, spec.dtype._native) for spec in types]
        kernel.applies(*avals, **self._attrs)
        self._residuals = kernel.residuals(*avals, form=attention.form)
        self._is_redone = kernel.keeps_hidden_nan and redo.may_keep_nan(attention.form)

    def replacement(self, temp: Temp) -> Temp:
        """Return what stands for the attention's result, or for one of its gradients."""
        attention, rewriter = self._attention, self._rewriter
        if temp is attention.result.temp:
            return attention.frame.leave(rewriter, self._result(), attention.result)
        (i,) = [i for i, grad in attention.grads.items() if grad is temp]
        return attention.frame.leave(rewriter, self._backward[i], attention.factors[i])

    def _enter(self, operand: Placed | Temp) -> Temp:
        if isinstance(operand, Temp):
            return self._rewriter.current([operand])[0]
        current = operand._replace(temp=self._enter(operand.temp))
        return self._attention.frame.enter(self._rewriter, current)

    @functools.cached_property
    def _operands(self) -> list[Temp]:
        return [self._enter(x) for x in (*self._attention.factors, *self._attention.sides)]

    @functools.cached_property
    def _forward(self) -> Sequence[Temp]:
        types = self._attention.frame.spec(self._attention.result), *self._residuals
        return self._rewriter.emit_all(
            _as_op(self._kernel.compute), self._operands, types, self._attrs
        )

    def _result(self) -> Temp:
        result, form = self._forward[0], self._attention.form
        if not self._is_redone:
            return result
        return self._rewriter.emit(redo.redone, result, *self._operands, out=result, form=form)

    @functools.cached_property
    def _backward(self) -> Sequence[Temp]:
        assert self._attention.grad is not None
        grad = self._enter(self._attention.result._replace(temp=self._attention.grad))
        inputs = grad, *self._forward[1:], *self._operands
        attrs = {"form": self._attention.form}
        emit = functools.partial(self._rewriter.emit_all, types=self._operands[:3], attrs=attrs)
        grads = emit(_as_op(self._kernel.gradient), inputs)
        return (
            emit(redo.redone_grads, [*grads, grad, *self._operands]) if self._is_redone else grads
        )


class _Fuser:
    """Matches an attention at its first step, and replaces its results as the sweep meets them."""

    def __init__(self, kernel: AttentionKernel, main: Function) -> None:
        self._kernel, self._main = kernel, main
        self._fused: dict[tuple[Function, Temp], _Fused] = {}

    @functools.cached_property
    def _constants(self) -> Constants:
        return Constants(self._main)

    def attention(self, rewriter: Rewriter, step: Step) -> Sequence[Temp] | None:
        function, output = rewriter.original, step.outputs[0]
        if (function, output) not in self._fused and (scores := _scores_of(step)):
            if not _is_large(self._kernel, scores):
                raise NoMatch(f"scores of shape {scores} are too few to gain from a fused kernel")
            match = self._written_out if step.op is _softmax else self._asked_for
            attention = match(function, function.producers[output])
            fused = _Fused(self._kernel, attention, rewriter)
            for temp in (attention.result.temp, *attention.grads.values()):
                self._fused[function, temp] = fused
        found = self._fused.get((function, output))
        return [found.replacement(output)] if found else None

    def _written_out(self, function: Function, softmax: Step) -> Attention:
        if softmax.attrs["axis"] not in (-1, len(softmax.inputs[0].shape) - 1):
            raise NoMatch("it is not over the last axis alone")
        return canonical.of_chain(follow(function, softmax, self._constants), self._constants)

    def _asked_for(self, function: Function, step: Step) -> Attention:
        is_forward, operands = step.op is _attention, _operands_of(step)
        link = Link.of(step, 0) if is_forward else Link.behind(step)
        attention = canonical.of_op(link, step.outputs[0] if is_forward else None, self._constants)
        attention.grad = None if is_forward else step.inputs[0]
        for user in filter(None, function.users[operands[0]]):
            is_gradient = forward_op(user) is _attention and _operands_of(user) == operands
            if not is_gradient or (function, user.outputs[0]) in self._fused:
                continue
            if Link.behind(user).attrs == link.attrs and attention.grad in (None, user.inputs[0]):
                attention.grad = user.inputs[0]
                attention.grads.setdefault(user.attrs["operand"], user.outputs[0])
        if len(attention.factors) in attention.grads:
            raise NoMatch("its mask has a gradient, which is as large as the scores")
        return attention
