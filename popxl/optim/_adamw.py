"""Adam with decoupled weight decay."""

from typing import Any

from popxl import ops
from popxl.ops import var_updates
from popxl.ops.utils import cast_if_needed
from popxl.optim._optimizer import LearningRate, Optimizer, not_negative
from popxl.tensor import Tensor


def adamw_direction_(
    weight: Tensor,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    step: Tensor | None,
    betas: tuple[float | Tensor, float | Tensor],
    eps: float | Tensor,
    weight_decay: float | Tensor,
    v_max: Tensor | None = None,
) -> Tensor:
    """Update the moments in place, and return `m / (sqrt(v) + eps) + weight_decay * weight`.

    With a `step`, which this adds 1 to, the moments are corrected for having started as zeros. `m`
    may be narrower than `grad`, and is then used before it is rounded.
    """
    first = var_updates.accumulate_moving_average_(cast_if_needed(m, grad.dtype), grad, betas[0])
    if m.dtype is not grad.dtype:
        var_updates.accumulate_moving_average_(m, grad, betas[0])
    second = var_updates.accumulate_moving_average_square_(v, grad, betas[1])
    if v_max is not None:
        second = var_updates.copy_var_update_(v_max, ops.maximum(v_max, second))
    return var_updates.adam_updater(first, second, weight, step, weight_decay, *betas, eps)


class AdamW(Optimizer):
    """`torch.optim.AdamW`, for the variables in `params`. `step(grads)` adds an update.

    For each variable `w`, it keeps the moments in the float32 variables `w.m` and `w.v`.

    Args:
        params: A variable, or a nest of dicts, lists and tuples of variables.
        lr: The learning rate: a number, a scalar tensor, or a function that builds one from the
            number of updates so far, which it gets as a float32 scalar.
        betas: The decay of each moment.
        eps: Added to the root of the second moment.
        weight_decay: A number, or a nest like `params` with one for each variable.
        amsgrad: Divide by the largest second moment so far.
        maximize: Go up the gradient.
        clip_norm: Scale the gradients down, so that the norm of them all is at most this.
        accumulate: Update at every so many steps, with the mean of their gradients.
        skip_nonfinite: Make and count no update if the norm of its gradients is not finite.
        master_weights: Update a float32 copy of each half-precision variable, and round that.
        shard_state: Split the state, and the work on it, over the replicas that share a variable.
        remote_state: Keep the state in remote buffers.

    Attributes:
        lr: The learning rate, as it was given. A new one applies to the steps that are added later.
        steps: The int32 variable that counts the updates that were made.
        state: All the optimizer's variables, by name.
    """

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Any = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        clip_norm: float | None = None,
        accumulate: int = 1,
        skip_nonfinite: bool = False,
        master_weights: bool = False,
        shard_state: bool = False,
        remote_state: bool = False,
    ) -> None:
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ValueError(f"`betas` must be a pair of numbers, but is {betas!r}.")
        self._betas = not_negative("betas[0]", betas[0], 1), not_negative("betas[1]", betas[1], 1)
        self._eps = not_negative("eps", eps)
        super().__init__(
            params,
            lr,
            weight_decay,
            ("m", "v", "v_max") if amsgrad else ("m", "v"),
            maximize=maximize,
            clip_norm=clip_norm,
            accumulate=accumulate,
            skip_nonfinite=skip_nonfinite,
            master_weights=master_weights,
            shard_state=shard_state,
            remote_state=remote_state,
        )

    def _direction(
        self, weight: Tensor, grad: Tensor, state: dict[str, Tensor], weight_decay: float
    ) -> Tensor:
        m, v, step = state["m"], state["v"], ops.identity(self.steps)
        return adamw_direction_(
            weight, grad, m, v, step, self._betas, self._eps, weight_decay, state.get("v_max")
        )
