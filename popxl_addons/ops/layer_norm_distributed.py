"""Layer normalisation of features that are spread over replicas."""

from popxl import ReplicaGrouping, Tensor, ops
from popxl._build.emit import check_operands
from popxl.core.reductions import working_dtype
from popxl.errors import PopartError
from popxl.ops._shared.rules import listed, require_floats
from popxl_addons.ops._float32 import converted

__all__ = ["layer_norm_distributed"]


def layer_norm_distributed(
    t: Tensor, w: Tensor, b: Tensor, epsilon: float = 1e-5, group: ReplicaGrouping | None = None
) -> Tensor:
    """Return this replica's block of `layer_norm` over the features of all members of `group`.

    `t` has shape `(N, H)`, and `w` and `b` have shape `(H,)`. The gradients too are this replica's
    blocks of those of the whole. A `group` of None is all replicas.
    """
    check_operands(t=t, w=w, b=b)
    values = t._value, w._value, b._value
    ranks_fit = (t.rank, w.rank, b.rank) == (2, 1, 1)
    if not (ranks_fit and t.shape[1:] == w.shape == b.shape):
        error = PopartError if ranks_fit else AssertionError
        raise error(f"{listed(*values)} must have the shapes (N, H), (H,) and (H,).")
    require_floats(*values)

    def mean_over_features(x: Tensor) -> Tensor:
        return ops.collectives.replicated_all_reduce(ops.mean(x, 1, keepdims=True), "mean", group)

    x, weight, bias = (converted(operand, working_dtype(t.dtype, "add")) for operand in (t, w, b))
    centred = x - mean_over_features(x)
    normalised = centred * ops.rsqrt(mean_over_features(centred * centred) + epsilon)
    return converted(normalised * weight + bias, t.dtype)
