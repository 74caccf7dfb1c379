"""Adam with decoupled weight decay."""

import math
from functools import partial
from typing import Any

import numpy as np

import popxl
from popxl import ReplicaGrouping, Tensor, TensorByRef, ops
from popxl.optim._adamw import adamw_direction_
from popxl_addons.module import Module
from popxl_addons.ops._float32 import converted, float32_scalar
from popxl_addons.variable_factory import VariableFactory

__all__ = ["AdamOptimizerStep"]


class AdamOptimizerStep(Module):
    """One step of AdamW on one tensor, in place.

    Its variables are the moments `first_order` and `second_order`, which are sharded if the tensor
    is, and with bias correction the counter `step`. It takes the arguments of `Module`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self,
        var: TensorByRef,
        grad: Tensor,
        replica_grouping: ReplicaGrouping | None = None,
        *,
        lr: float | Tensor,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        eps: float | Tensor = 1e-5,
        weight_decay: float | Tensor = 0.01,
        first_order_dtype: popxl.dtype = popxl.float32,
        bias_correction: bool = True,
        loss_scaling: float | Tensor = 1,
        global_norm: Tensor | None = None,
        global_norm_max: float | Tensor | None = None,
    ) -> None:
        """Subtract `lr * (m / (sqrt(v) + eps) + weight_decay * var)` from `var`.

        The step is computed in float32. Only what is stored is rounded: stochastically, with the
        session option `enableStochasticRounding`.

        Args:
            var: The tensor to update.
            grad: Its gradient, times `loss_scaling`, in any floating-point dtype.
            replica_grouping: The replicas that share a value of `var`, and so of the moments.
            lr: The learning rate. It and the other factors are numbers or scalar tensors.
            beta1: The decay of the first moment, `m`.
            beta2: The decay of the second moment, `v`.
            eps: Added outside the root.
            weight_decay: Decoupled from the gradient, as in `torch.optim.AdamW`.
            first_order_dtype: What `m` is stored as. `v` is float32. In float16 a small `m` stops
                decaying, and moves its weight for ever. A float32 one also loads from float16.
            bias_correction: Whether to correct the moments for having started as zeros.
            loss_scaling: What the gradient is divided by.
            global_norm: The norm of all the **unscaled** gradients, to clip by.
            global_norm_max: The norm to clip to. Needed with `global_norm`.
        """
        if global_norm is not None and global_norm_max is None:
            raise AssertionError("Clipping by `global_norm` needs `global_norm_max` too.")
        if grad.shape != var.shape:
            raise ValueError(f"The gradient {grad._value} must have the shape of {var._value}.")
        first = _moment("first_order", var, first_order_dtype, replica_grouping)
        if first.dtype is popxl.float32:
            first._widens = popxl.float16  # That is the default of Graphcore's optimizer.
        first_order = self.add_variable_factory(first)
        second = _moment("second_order", var, popxl.float32, replica_grouping)
        second_order = self.add_variable_factory(second)
        step = None
        if bias_correction:
            zero = partial(np.zeros, (), np.float32)
            step = self.add_variable_input("step", zero, popxl.float32, by_ref=True)

        with popxl.in_sequence():
            factor = 1 / float32_scalar("loss_scaling", loss_scaling)
            if global_norm is not None and global_norm_max is not None:
                limit = float32_scalar("global_norm_max", global_norm_max)
                norm = float32_scalar("global_norm", global_norm)
                factor = factor * (limit / ops.maximum(norm, limit))
            grad = converted(grad, popxl.float32) * factor

            weight, betas = converted(var, popxl.float32), (beta1, beta2)
            update = adamw_direction_(
                weight, grad, first_order, second_order, step, betas, eps, weight_decay
            )
            ops.scaled_add_(var, update, b=-float32_scalar("lr", lr))


def _moment(
    name: str, var: Tensor, dtype: popxl.dtype, grouping: ReplicaGrouping | None
) -> VariableFactory:
    shards = math.prod(var.meta_shape) // var.nelms if var.meta_shape else 1
    zeros = partial(np.zeros, var.meta_shape if shards > 1 else var.shape, dtype.as_numpy())
    return VariableFactory(zeros, dtype, name, True, grouping, shards)
