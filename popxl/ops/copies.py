"""Ops that leave the values as they are, and change a tensor's name, gradient or tag."""

from jax import Array

from popxl._build.emit import add_op, check_operands, emit, emit_view
from popxl.context import _setting, get_current_context
from popxl.core.gradient import STOP, by_hand
from popxl.core.ipu_tags import ipu_tag_of
from popxl.core.ir import IpuTag
from popxl.core.op import Op
from popxl.lowering.replicas.linearity import linear_in
from popxl.ops._shared.numbers import as_int
from popxl.ops._shared.rules import same_as_input
from popxl.tensor import Tensor

__all__ = ["detach", "detach_", "identity", "io_tile_copy", "ipu_copy", "rename"]


def _unchanged(t: Array) -> Array:
    return t


_identity, _ipu_copy, _io_tile_copy = (
    linear_in((0,))(Op(name, _unchanged, same_as_input, grad=by_hand(lambda grad, t: grad)))
    for name in ("identity", "ipu_copy", "io_tile_copy")
)
_detach = linear_in((0,))(
    Op("detach", _unchanged, same_as_input, grad=STOP, write_back=lambda new, t: (new,))
)


def identity(t: Tensor, output_name: str | None = None) -> Tensor:
    """Return a copy of `t`, called `output_name`."""
    check_operands(t=t)
    return emit(_identity, t, name=output_name or f"identity_{t.name}")


rename = identity


def detach(t: Tensor) -> Tensor:
    """Return a copy of `t` through which no gradient passes."""
    return emit(_detach, t)


def detach_(t: Tensor) -> Tensor:
    """Return a view of `t` through which no gradient passes."""
    return emit_view(_detach, t)


def _move(op: Op, t: Tensor, source: IpuTag, destination: IpuTag, name: str) -> Tensor:
    """The node is put at `source`, which is how a `t` that had no tag gets one."""
    with _setting("_ipu_tag", source):
        return Tensor._of(add_op(op, (t,), {}, name=name, ipu_tags=(destination,)).outputs[0])


def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    """Return a copy of `t` on the IPU `destination`. `source` defaults to `t.ipu`."""
    check_operands(t=t)
    here, found = get_current_context()._ipu_tag, ipu_tag_of(t._value)
    if source is None and (found is None or found.ipu is None):
        raise ValueError(
            f"Could not infer the ipu of '{t.name}'. Please specify `source` to copy it."
        )
    start = found or here
    if source is not None:
        start = start._replace(ipu=as_int("source", source))
    end = here._replace(ipu=as_int("destination", destination))
    return _move(_ipu_copy, t, start, end, f"{t.name}_c{end.ipu}")


def io_tile_copy(t: Tensor) -> Tensor:
    """Return a copy of `t` on the same IPU, in the other tile set.

    If `t` is in no tile set yet, the copy goes to the current one.
    """
    check_operands(t=t)
    start = ipu_tag_of(t._value) or _across(get_current_context()._ipu_tag)
    return _move(_io_tile_copy, t, start, _across(start), f"{t.name}_iotilecopy")


def _across(tag: IpuTag) -> IpuTag:
    return tag._replace(tile_set="compute" if tag.tile_set == "io" else "io")
