"""Stochastic gradient descent."""

from typing import Any

from popxl import ops
from popxl.optim._optimizer import LearningRate, Optimizer, not_negative
from popxl.tensor import Tensor, constant


class SGD(Optimizer):
    """`torch.optim.SGD`, for the variables in `params`. `step(grads)` adds an update.

    The attributes, and the arguments that are not listed here, are those of `AdamW`.

    Args:
        momentum: The decay of a sum of past gradients, which is the variable `w.momentum` for `w`.
        dampening: The share of each gradient after the first that is left out of that sum.
        weight_decay: The multiple of a variable that is added to its gradient, after clipping.
        nesterov: Look ahead by one more step of the momentum.
    """

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Any = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        clip_norm: float | None = None,
        accumulate: int = 1,
        skip_nonfinite: bool = False,
        master_weights: bool = False,
        shard_state: bool = False,
        remote_state: bool = False,
    ) -> None:
        self._momentum = not_negative("momentum", momentum)
        self._dampening, self._nesterov = not_negative("dampening", dampening), nesterov
        if nesterov and (dampening or not momentum):
            raise ValueError("Nesterov momentum requires a `momentum`, and a `dampening` of 0.")
        super().__init__(
            params,
            lr,
            weight_decay,
            ("momentum",) if momentum else (),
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
        if weight_decay:
            grad = ops.scaled_add(grad, weight, b=weight_decay)
        if not self._momentum:
            return grad
        share: float | Tensor = 1
        if self._dampening:
            damped = constant(1 - self._dampening, grad.dtype)
            share = ops.where(ops.equal(self.steps, 0), 1, damped)
        velocity = ops.scaled_add_(state["momentum"], grad, self._momentum, share)
        return ops.scaled_add(grad, velocity, b=self._momentum) if self._nesterov else velocity
