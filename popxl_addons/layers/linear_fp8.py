"""The fully connected layer with products in float8."""

from collections.abc import Callable
from typing import Literal

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.ops._shared.choices import require_one_of
from popxl_addons.layers.linear import Linear
from popxl_addons.ops.fp8_amax_scale import fp8_amax_scale
from popxl_addons.ops.fp8_mse_scale import fp8_mse_scale
from popxl_addons.ops.fp8_utils import _LARGEST_SCALE

__all__ = ["LinearFP8"]

_ScaleMetric = Literal["amax", "mse", "manual_scale"]

# The gradient's scale is lowered by this many powers of two, as a margin against overflow.
_GRADIENT_HEADROOM = 3


class LinearFP8(Linear):
    """`Linear` that rounds the operands of its products to float8, in both passes.

    It has a hand-written gradient, so use it through `create_graph` or `call_module`.

    Args:
        scale_metric: How each operand's scale is chosen, anew at each call: by `fp8_amax_scale`,
            by `fp8_mse_scale`, or as `scale`.
        scale: The `log2_scale` for `"manual_scale"`, in -31..31.
    """

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        scale_metric: _ScaleMetric = "amax",
        scale: int = 0,
        replica_grouping: ReplicaGrouping | None = None,
    ) -> None:
        super().__init__(out_features, bias, replica_grouping)
        require_one_of("scale_metric", scale_metric, _ScaleMetric)
        if scale_metric == "manual_scale" and abs(scale) > _LARGEST_SCALE:
            raise ValueError(f"`scale` must be between -31 and 31, but is {scale}.")
        self.scale_metric = scale_metric
        self.scale = scale
        self.forward_fp8_type = popxl.float8_143
        self.grad_fp8_type = popxl.float8_152
        measured = {"amax": fp8_amax_scale, "mse": fp8_mse_scale}
        self.fp8_scale: Callable[..., Tensor] = measured.get(scale_metric, self._manual_scale)

    def _manual_scale(self, src: Tensor, dtype: popxl.dtype = popxl.float8_143) -> Tensor:
        return popxl.constant(self.scale, popxl.int32, "log2_scale")

    def _product(self, x: Tensor) -> Tensor:
        weight = self._rounded_and_saved("w", self._add_weight(x))
        return ops.matmul(self._rounded_and_saved("x", x), weight, output_type=x.dtype)

    def _rounded_and_saved(self, key: str, t: Tensor) -> Tensor:
        scale = self.aux[f"{key}_log2scale"] = self.fp8_scale(t, self.forward_fp8_type)
        encoded = self.aux[f"{key}_fp8"] = ops.pow2scale_cast_to_fp8(
            t, scale, self.forward_fp8_type
        )
        return _decoded(encoded, scale)

    def build_grad(self, dLdy: Tensor) -> Tensor:
        """Return the gradient of `x`, and record those of the variables."""
        weight, x = (_decoded(self.aux[f"{k}_fp8"], self.aux[f"{k}_log2scale"]) for k in "wx")
        lowered = self.fp8_scale(dLdy, self.grad_fp8_type) - _GRADIENT_HEADROOM
        scale = ops.clip(lowered, -_LARGEST_SCALE, _LARGEST_SCALE)
        grad = _decoded(ops.pow2scale_cast_to_fp8(dLdy, scale, self.grad_fp8_type), scale)
        self.var_grad["weight"] = ops.matmul(_rows(x).T, _rows(grad), output_type=dLdy.dtype)
        if self.bias:
            self.var_grad["bias"] = ops.sum(_rows(dLdy), 0)
        return ops.matmul(grad, weight.T, output_type=dLdy.dtype)


def _decoded(t: Tensor, log2_scale: Tensor) -> Tensor:
    """Undo the scale of one operand, exactly. The sum of two could be beyond what ops accept."""
    return ops.pow2scale_cast_from_fp8(t, -log2_scale, popxl.float32)


def _rows(t: Tensor) -> Tensor:
    return t.reshape((-1, t.shape[-1]))
