"""Collectives over groups of replicas.

The lowering does the communication, as each op's `receives` asks; what is left is local. As in
PopXL, the gradients of the gathers and slices are each other, with no sum. That is right if a
full-size tensor and its gradient are the same on all members.

A result is named after its operand, because programs pair tensors by sorting their names.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

from popxl._build.emit import check_operands, emit, emit_inplace
from popxl.context import get_ir
from popxl.core.checks.validation import made_for
from popxl.core.gradient import Built, Chosen, GradRule, Refuse, by_vjp
from popxl.core.ir import Node, Value
from popxl.core.op import Shape, Spec, define_op
from popxl.errors import PopartError
from popxl.lowering.replicas.agreement import NEEDS_AGREEMENT
from popxl.lowering.replicas.collectives import Receives, collective
from popxl.lowering.replicas.exchanges import Pairs
from popxl.ops._shared.choices import require_one_of
from popxl.ops._shared.numbers import as_inexact, as_int
from popxl.ops._shared.rules import resized, same_as_input
from popxl.ops.collectives.collectives import CollectiveOps, _check_reduction
from popxl.replica_grouping import Assignment, ReplicaGrouping
from popxl.tensor import Tensor

_Add = Callable[..., Sequence[Value]]
_GatherGrad = Literal["slice", "sum"]
_OutputShape = Literal["new_axis", "concat", "meta_shape", "auto"]


def _declared(t: Value, *, out: Spec, **attrs: Any) -> Spec:
    return out


def _check_group(t: Value, *, group: Assignment | None, **attrs: Any) -> None:
    if group and len(group) != t.body.program.replicas:
        raise PopartError(f"it was {made_for(len(group), t.body.program.replicas)}")


def _if_linear(build: Callable[..., Value]) -> Chosen:
    def choose(node: Node, operand: int) -> GradRule:
        if node.attrs["reduction"] in ("add", "mean"):
            return Built(build)
        return Refuse(f'only "add" and "mean" have a gradient, not "{node.attrs["reduction"]}"')

    return Chosen(choose)


def _all_reduce_grad(add: _Add, node: Node, operand: int, grads: Sequence[Value]) -> Value:
    return add(node.op, *grads, **node.attrs)[0]


@collective(Receives.REDUCED)
@define_op(infer=same_as_input, check=_check_group, grad=_if_linear(_all_reduce_grad))
def _replicated_all_reduce(t: Array, *, group: Assignment | None, reduction: str) -> Array:
    return t


@define_op(infer=same_as_input, grad=by_vjp())
def _share_of_mean(t: Array, *, members: int) -> Array:
    return (as_inexact(t) / members).astype(t.dtype)


def _reduce_scatter_grad(add: _Add, node: Node, operand: int, grads: Sequence[Value]) -> Value:
    group, whole = node.attrs["group"], node.inputs[0].spec
    if node.attrs["reduction"] == "mean":
        grads = add(_share_of_mean, *grads, members=group.count(0))
    return add(_replicated_all_gather, *grads, group=group, axis=None, out=whole, grad="sum")[0]


@collective(Receives.SCATTERED)
@define_op(infer=_declared, check=_check_group, grad=_if_linear(_reduce_scatter_grad))
def _replicated_reduce_scatter(t: Array, *, group: Assignment, reduction: str, out: Spec) -> Array:
    return t


def _gather_grad(add: _Add, node: Node, operand: int, grads: Sequence[Value]) -> Value:
    group, axis, how = (node.attrs[name] for name in ("group", "axis", "grad"))
    if how == "sum":
        grads = add(_replicated_all_reduce, *grads, group=group, reduction="add")
    op = _replicated_slice if how else _slice_of_equal_gradients
    return add(op, *grads, group=group, axis=axis, out=node.inputs[0].spec)[0]


def _slice_grad(add: _Add, node: Node, operand: int, grads: Sequence[Value]) -> Value:
    attrs = {**node.attrs, "out": node.inputs[0].spec, "grad": "slice"}
    return add(_replicated_all_gather, *grads, **attrs)[0]


def _check_shards_fill_the_whole(t: Value, *, group: Assignment, out: Spec, **attrs: Any) -> None:
    _check_group(t, group=group)
    if group.count(0) * t.nelms < math.prod(out.shape):
        raise PopartError(
            f"{group.count(0)} shards like {t} do not fill a tensor of shape {out.shape}. Gather "
            "over the group that it was sharded over."
        )


# For both ops, `axis` is where the members' blocks lie side by side, or None for flat shards.


@collective(Receives.GATHERED)
@define_op(infer=_declared, check=_check_shards_fill_the_whole, grad=Built(_gather_grad))
def _replicated_all_gather(
    t: Array, *, group: Assignment, axis: int | None, out: Spec, grad: str | None
) -> Array:
    if axis is None:
        return t.reshape(-1)[: math.prod(out.shape)].reshape(out.shape)
    return jnp.moveaxis(t, 0, axis).reshape(out.shape)


@collective(Receives.RANK)
@define_op(infer=_declared, check=_check_group, grad=Built(_slice_grad))
def _replicated_slice(
    t: Array, rank: Array, *, group: Assignment, axis: int | None, out: Spec
) -> Array:
    members = group.count(0)
    if axis is None:
        t, axis = jnp.pad(t.reshape(-1), (0, members * math.prod(out.shape) - t.size)), 0
    blocks = t.reshape(*t.shape[:axis], members, t.shape[axis] // members, *t.shape[axis + 1 :])
    return lax.dynamic_index_in_dim(blocks, rank, axis).reshape(out.shape)


_slice_of_equal_gradients = collective(Receives.RANK)(
    replace(_replicated_slice, name="replicated_all_gather_grad")
)
NEEDS_AGREEMENT.declare(
    "the replicas of a group use the gathered tensor differently, so each one's slice of its own "
    'gradient lacks the terms of the others. Give `replicated_all_gather` `grad="sum"` to add '
    'those, or `grad="slice"` if they are meant to be left out.'
)(_slice_of_equal_gradients)


def _all_to_all_grad(add: _Add, node: Node, operand: int, grads: Sequence[Value]) -> Value:
    back = {"split_axis": node.attrs["concat_axis"], "concat_axis": node.attrs["split_axis"]}
    return add(node.op, *grads, group=node.attrs["group"], out=node.inputs[0].spec, **back)[0]


@collective(Receives.TRANSPOSED)
@define_op(infer=_declared, check=_check_group, grad=Built(_all_to_all_grad))
def _all_to_all(
    t: Array, *, group: Assignment, split_axis: int, concat_axis: int, out: Spec
) -> Array:
    return jnp.moveaxis(t, 0, concat_axis).reshape(out.shape)


def _permute_grad(add: _Add, node: Node, operand: int, grads: Sequence[Value]) -> Value:
    back = tuple((to, source) for source, to in node.attrs["pairs"])
    return add(node.op, *grads, group=node.attrs["group"], pairs=back)[0]


@collective(Receives.PERMUTED)
@define_op(infer=same_as_input, check=_check_group, grad=Built(_permute_grad))
def _permute(t: Array, *, group: Assignment, pairs: Pairs) -> Array:
    return t


def replicated_all_reduce(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Return the reduction of `t` over each `group` (by default, all replicas), in `t`'s dtype.

    For `"add"` and `"mean"` the gradient is the same reduction of the gradients.
    """
    return _all_reduce(emit, t, op, group)


def replicated_all_reduce_(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Overwrite `t` with `replicated_all_reduce(t, op, group)` and return an alias of it."""
    return _all_reduce(emit_inplace, t, op, group)


def _all_reduce(
    add: Callable[..., Tensor], t: Tensor, op: str, group: ReplicaGrouping | None
) -> Tensor:
    check_operands(t=t)
    assignment, name = None if group is None else _assignment(group), f"{t.name}_all_reduce"
    return add(
        _replicated_all_reduce, t, name=name, group=assignment, reduction=_check_reduction(op)
    )


def replicated_reduce_scatter(
    t: Tensor,
    op: CollectiveOps = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """Reduce `t` over each group, and give each member its own flat piece of the result.

    The result is flattened and padded with zeros to a multiple of the group size. If it is
    configured for sharding, the piece has `t`'s shape as its `meta_shape`.

    For `"add"` the gradient is the all-gather of the members' gradients, and for `"mean"` that
    divided by the group size.
    """
    check_operands(t=t)
    assignment = _assignment(group)
    whole = t.shape if configure_output_for_replicated_tensor_sharding else ()
    out = Spec(_piece(t, assignment), t.dtype, whole)
    name, how = f"{t.name}_reduce_scattered", _check_reduction(op)
    return emit(_replicated_reduce_scatter, t, name=name, group=assignment, reduction=how, out=out)


def replicated_all_gather(
    t: Tensor,
    axis: int = 0,
    group: ReplicaGrouping | None = None,
    output_shape: _OutputShape = "auto",
    *,
    grad: _GatherGrad | None = None,
) -> Tensor:
    """Return the `t` of all members of each group, in the order of their replica indices.

    `"concat"` joins them along `axis`, and `"new_axis"` stacks them there. `"meta_shape"` rebuilds
    the tensor that they are shards of. `"auto"` does that for a shard, and otherwise joins.

    With `grad="sum"`, the gradient is this member's slice of the sum of the members' incoming
    gradients: each member has a loss of its own. With `"slice"` it is the slice of its own: all
    compute one loss. Left out, it is `"slice"`, and a run raises if those gradients differ.
    """
    check_operands(t=t)
    assignment = _assignment(group)
    members, shape = assignment.count(0), t.shape
    if not hasattr(axis, "__index__"):
        raise ValueError(f"`axis` must be an int, but is {axis!r}.")
    require_one_of("output_shape", output_shape, _OutputShape)
    if grad is not None:
        require_one_of("grad", grad, _GatherGrad)
    if output_shape == "auto":
        output_shape = "meta_shape" if t.meta_shape else "concat"
    along: int | None
    if output_shape == "meta_shape":
        along, shape = None, t.meta_shape or (members * t.nelms,)
    elif output_shape == "new_axis" or not shape:
        along = _resolve_axis(axis, t.rank + 1, t)
        shape = (*shape[:along], members, *shape[along:])
    else:
        along = _resolve_axis(axis, t.rank, t)
        shape = resized(shape, along, members * shape[along])
    name, out = f"{t.name}_all_gathered", Spec(shape, t.dtype)
    return emit(
        _replicated_all_gather, t, name=name, group=assignment, axis=along, out=out, grad=grad
    )


def replica_sharded_slice(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """Return this member's flat shard of its own `t`, padded with zeros. Nothing is exchanged."""
    check_operands(t=t)
    assignment = _assignment(group)
    name, out = f"{t.name}_sharded_slice", Spec(_piece(t, assignment), t.dtype, t.shape)
    return emit(_replicated_slice, t, name=name, group=assignment, axis=None, out=out)


def replicated_slice(t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None) -> Tensor:
    """Cut its own `t` into equal blocks along `axis`, and return the one of this member's rank.

    If the axis has exactly the group's size, it is removed. Nothing is exchanged, but the gradient
    is the all-gather of the members' gradients.
    """
    check_operands(t=t)
    assignment, axis = _assignment(group), _resolve_axis(axis, t.rank, t)
    block = _block_length(t, axis, assignment)
    shape = t.shape[:axis] + (() if block == 1 else (block,)) + t.shape[axis + 1 :]
    name, out = f"{t.name}_replicated_slice", Spec(shape, t.dtype)
    return emit(_replicated_slice, t, name=name, group=assignment, axis=axis, out=out)


def all_to_all(
    t: Tensor, split_axis: int, concat_axis: int, group: ReplicaGrouping | None = None
) -> Tensor:
    """Send block `i` of `t` to the member of rank `i`, and join the blocks that arrive.

    `t` is cut into equal blocks along `split_axis`, and they are joined along `concat_axis`, in the
    order of their senders. No axis comes or goes, as in `jax.lax.all_to_all` with `tiled=True`. The
    gradient is the same exchange with the two axes swapped.
    """
    check_operands(t=t)
    assignment = _assignment(group)
    split = _resolve_axis(as_int("split_axis", split_axis), t.rank, t)
    concat = _resolve_axis(as_int("concat_axis", concat_axis), t.rank, t)
    block = resized(t.shape, split, _block_length(t, split, assignment))
    out = Spec(resized(block, concat, block[concat] * assignment.count(0)), t.dtype)
    name = f"{t.name}_all_to_all"
    return emit(
        _all_to_all, t, name=name, group=assignment, split_axis=split, concat_axis=concat, out=out
    )


def permute(
    t: Tensor, perm: Iterable[tuple[int, int]], group: ReplicaGrouping | None = None
) -> Tensor:
    """Send `t` from member to member of each group, and return what arrives, or else zeros.

    As in `jax.lax.ppermute`, `perm` lists pairs `(source, destination)` of ranks in the group, and
    no rank is twice a source or twice a destination. A ring of `n` is
    `[(i, (i + 1) % n) for i in range(n)]`. The gradient travels the other way.
    """
    check_operands(t=t)
    assignment = _assignment(group)
    pairs = _pairs(perm, assignment.count(0))
    return emit(_permute, t, name=f"{t.name}_permuted", group=assignment, pairs=pairs)


def _pairs(perm: Iterable[tuple[int, int]], members: int) -> Pairs:
    try:
        pairs = sorted((operator.index(source), operator.index(to)) for source, to in perm)
    except (TypeError, ValueError):
        raise TypeError(
            f"`perm` must list pairs of ints (source, destination), like [(0, 1), (1, 0)], but is "
            f"{perm!r}."
        ) from None
    for role, ranks in zip(("source", "destination"), zip(*pairs, strict=True), strict=False):
        if strays := [rank for rank in ranks if not 0 <= rank < members]:
            raise ValueError(
                f"`perm` has the {role} {strays[0]}, but the ranks in a group of {members} are 0 "
                f"to {members - 1}."
            )
        if len(set(ranks)) < len(ranks):
            raise ValueError(
                f"`perm` has the {role} {max(ranks, key=ranks.count)} twice. To copy a tensor to "
                "several members use `replicated_all_gather`, and to add several "
                "`replicated_all_reduce`."
            )
    return tuple(pairs)


def _block_length(t: Tensor, axis: int, assignment: Assignment) -> int:
    length, rest = divmod(t.shape[axis], assignment.count(0))
    if rest:
        raise ValueError(
            f"Axis {axis} of {t._value} cannot be cut into {assignment.count(0)} equal blocks. "
            "Pad it, or use another group."
        )
    return length


def _assignment(group: ReplicaGrouping | None) -> Assignment:
    if group is None:
        return (0,) * get_ir().replication_factor
    if not isinstance(group, ReplicaGrouping):
        raise TypeError(f"`group` must come from `ir.replica_grouping`, but is {group!r}.")
    return group._assignment


def _piece(t: Tensor, assignment: Assignment) -> Shape:
    return (-(-t.nelms // assignment.count(0)),)


def _resolve_axis(axis: int, rank: int, t: Tensor) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"Axis {axis} is out of range for {t._value}.")
    return operator.index(axis) % rank
