"""Sums of products, written in Einstein's notation."""

import functools
import re
from collections import Counter
from typing import Any

import jax.numpy as jnp
from jax import Array

from popxl._build.emit import emit
from popxl.core.gradient import Chosen, GradRule, by_vjp
from popxl.core.ir import Node, Value
from popxl.core.op import Shape, Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.replicas.linearity import LINEAR, contracts
from popxl.ops._shared.precision import widened
from popxl.ops._shared.rules import broadcast_shapes, listed, require_numbers, require_same_dtype
from popxl.tensor import Tensor

__all__ = ["einsum"]

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


@functools.lru_cache(maxsize=1024)
def _terms(equation: str) -> tuple[list[str], str]:
    """Return the terms of the operands and of the result, with one dot for an ellipsis."""
    left, arrow, right = equation.partition("->")
    if not all(_TERM.fullmatch(term) for term in (*left.split(","), right)):
        raise ValueError(f"{equation!r} is not an einsum equation, such as 'bij,bjk->bik'.")
    terms, result = left.replace("...", ".").split(","), right.replace("...", ".")
    uses = Counter("".join(terms).replace(".", ""))
    if not arrow:
        result = "." + "".join(sorted(label for label, count in uses.items() if count == 1))
    for label in result.replace(".", ""):
        if label not in uses or result.count(label) > 1:
            raise ValueError(f"In {equation!r}, the result's {label!r} is repeated or unknown.")
    return terms, result


def _labelled_sizes(term: str, t: Any) -> dict[str, Shape]:
    """Return the axes that each label of `term` stands for: one, or several for the ellipsis."""
    spare = len(t.shape) - len(term.replace(".", ""))
    if spare < 0 or (spare and "." not in term):
        raise PopartError(f"{term.replace('.', '...')!r} does not label the axes of {t}.")
    sizes, start = dict[str, Shape](), 0
    for label in term:
        stop = start + (spare if label == "." else 1)
        if sizes.setdefault(label, t.shape[start:stop]) != t.shape[start:stop]:
            raise PopartError(f"the axes of {t} that are labelled {label!r} differ in size.")
        start = stop
    return sizes


def _infer(*ts: Value, equation: str) -> Spec:
    terms, result = _terms(equation)
    if len(terms) != len(ts):
        raise ValueError(f"{equation!r} takes {len(terms)} tensors, but got {len(ts)}.")
    require_same_dtype(*ts)
    sizes: dict[str, Shape] = {".": ()}
    for term, t in zip(terms, ts, strict=True):
        for label, axes in _labelled_sizes(term, t).items():
            joint = broadcast_shapes(sizes.get(label, ()), axes)
            if joint is None:
                name = label.replace(".", "...")
                raise PopartError(
                    f"{listed(*ts)} disagree on the size of {name!r} in {equation!r}."
                )
            sizes[label] = joint
    if sizes["."] and "." not in result:
        raise PopartError(f"the result of {equation!r} needs `...` for the other axes.")
    return Spec(tuple([size for label in result for size in sizes[label]]), ts[0].dtype)


def _saving_the_others(node: Node, operand: int) -> GradRule:
    return by_vjp(*(other for other in range(len(node.inputs)) if other != operand))


def _is_one_matmul(equation: str, ts: tuple[Array, ...]) -> bool:
    """Whether there are two operands, and every axis that is summed pairs with one of the other."""
    terms, result = _terms(equation)
    summed = [
        {label: axes for label, axes in _labelled_sizes(term, t).items() if label not in result}
        for term, t in zip(terms, ts, strict=True)
    ]
    return len(ts) == 2 and summed[0] == summed[1]


@contracts
@LINEAR.declare(lambda operands, attrs: [(i,) for i in range(operands)])
@define_op(infer=_infer, check=require_numbers, grad=Chosen(_saving_the_others))
def _einsum(*ts: Array, equation: str) -> Array:
    dtype = ts[0].dtype
    if not _is_one_matmul(equation, ts):
        ts = tuple(map(widened, ts))  # Otherwise, each step would round to half precision.
    return jnp.einsum(equation, *ts, preferred_element_type=ts[0].dtype).astype(dtype)


def einsum(equation: str, *ts: Tensor) -> Tensor:
    """Return the sum of products that `equation` describes, as `numpy.einsum` does.

    For example, `einsum("bij,bjk->bik", a, b)` is a batched matmul. The tensors share a dtype.
    """
    if not isinstance(equation, str):
        raise TypeError(f"The equation comes first and is a string, but got {equation!r}.")
    return emit(_einsum, *ts, equation=equation.replace(" ", ""))
