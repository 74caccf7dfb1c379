"""Collectives over a list of tensors that one replica keeps on different IPUs."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from popxl import dtypes
from popxl._build.emit import add_op, check_operands
from popxl.core.gradient import Built, Chosen, GradRule, Refuse
from popxl.core.ipu_tags import on_any_ipu
from popxl.core.ir import IpuTag, Node, Value
from popxl.core.op import define_op
from popxl.core.reductions import combination, working_dtype
from popxl.errors import PopartError, UndefinedValue
from popxl.ops._shared.rules import listed, require_no_float8
from popxl.ops.collectives.collectives import CollectiveOps, _check_reduction
from popxl.tensor import Tensor

_COMBINE = {"add": jnp.add, "mul": jnp.multiply, "min": jnp.minimum, "max": jnp.maximum}


def _one_for_each(*ts: Value, **attrs: Any) -> list[Value]:
    if not ts:
        raise PopartError("the list of tensors is empty.")
    for t in ts[1:]:
        if t.shape != ts[0].shape or t.dtype is not ts[0].dtype:
            raise PopartError(f"{listed(ts[0], t)} must have the same shape and dtype.")
    return list(ts)


def _build_grad(
    add: Callable[..., Sequence[Value]], node: Node, operand: int, grads: Sequence[Value]
) -> Value:
    forward, backward = node.attrs["reduces"]
    return add(node.op, *grads, reduction="add", reduces=(backward, forward))[operand]


def _grad(node: Node, operand: int) -> GradRule:
    if node.attrs["reduction"] != "add":
        return Refuse(f'only "add" has a gradient, not "{node.attrs["reduction"]}"')
    return Built(_build_grad)


@on_any_ipu()
@define_op(infer=_one_for_each, check=require_no_float8, grad=Chosen(_grad))
def _all_reduce(*ts: Array, reduction: str, reduces: tuple[bool, bool]) -> tuple[Array, ...]:
    """`reduces` has a flag for the forward pass and one for the backward: whether it reduces."""
    if not reduces[0]:
        return ts
    dtype = working_dtype(dtypes.dtype.as_dtype(ts[0].dtype), reduction)
    terms = [t.astype(dtype._native) for t in ts]
    if reduction == "square_add":
        terms = [term * term for term in terms]
    total = functools.reduce(_COMBINE[combination(dtype, reduction)], terms)
    if reduction == "mean":
        total = lax.div(total, jnp.asarray(len(ts), total.dtype))
    return (total.astype(ts[0].dtype),) * len(ts)


def _add_all_reduce(
    ts: Iterable[Tensor], ipus: Iterable[int] | None, op: str, reduces: tuple[bool, bool]
) -> list[Tensor]:
    ts = list(ts)
    check_operands(**{f"ts[{i}]": t for i, t in enumerate(ts)})
    try:
        ipus = [t.ipu for t in ts] if ipus is None else list(ipus)
    except UndefinedValue as error:
        raise ValueError(f"Could not infer the IPUs. {error} Please specify `ipus`.") from None
    if len(ipus) != len(ts):
        raise ValueError(f"There are {len(ts)} tensors, but `ipus` has {len(ipus)} entries.")
    attrs = {"reduction": _check_reduction(op), "reduces": reduces}
    node = add_op(_all_reduce, ts, attrs, ipu_tags=[IpuTag(ipu) for ipu in ipus])
    return [Tensor._of(value) for value in node.outputs]


def all_reduce(
    ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """Return the reduction of `ts` once for each, on `ipus` (by default, where each of them is)."""
    return _add_all_reduce(ts, ipus, op, reduces=(True, True))


def all_reduce_identical_inputs(
    ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """Like `all_reduce`, but only the gradients are reduced: the results are copies of `ts`."""
    return _add_all_reduce(ts, ipus, op, reduces=(False, True))


def all_reduce_identical_grad_inputs(
    ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """Like `all_reduce`, but each gradient passes through unreduced."""
    return _add_all_reduce(ts, ipus, op, reduces=(True, False))
