"""What all optimizers do around their formula: average, accumulate, clip, skip and keep state."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from popxl import dtypes, ops
from popxl._build import closures, nests, variables
from popxl.ops import collectives, var_updates
from popxl.ops._shared.numbers import as_int, as_number
from popxl.ops.utils import cast_if_needed
from popxl.optim._parameter import Parameter
from popxl.tensor import Tensor, Variable, constant

LearningRate = float | Tensor | Callable[[Tensor], float | Tensor]
Gradients = dict[Parameter, Tensor]

_SUM = "grad_sum"


class Optimizer:
    """The base of `AdamW` and `SGD`. A subclass gives `_direction`."""

    def __init__(
        self,
        params: Any,
        lr: LearningRate,
        weight_decay: Any,
        state: Sequence[str],
        *,
        maximize: bool,
        clip_norm: float | None,
        accumulate: int,
        skip_nonfinite: bool,
        master_weights: bool,
        shard_state: bool,
        remote_state: bool,
    ) -> None:
        self._params = _as_nest(params)
        self.lr = lr if isinstance(lr, Tensor) or callable(lr) else not_negative("lr", lr)
        self._clip_norm = (
            None if clip_norm in (None, math.inf) else not_negative("clip_norm", clip_norm)
        )
        self._accumulate = as_int("accumulate", accumulate)
        if self._accumulate < 1 or self._clip_norm == 0:
            raise ValueError(
                f"`accumulate` and `clip_norm` must be positive, but are {accumulate} and "
                f"{clip_norm}. To do without them, pass 1 and None."
            )
        self._sign, self._skips = -1 if maximize else 1, skip_nonfinite
        if not nests.is_nest(weight_decay):
            weight_decay = nests.mapped(lambda *_: weight_decay, self._params)
        self._decays = {
            variable: not_negative("weight_decay", decay)
            for _, variable, decay in self._beside_params(weight_decay, "weight_decay")
        }
        self._parameters = {v: Parameter(v, shard_state, remote_state) for v in self._decays}

        with next(iter(self._parameters)).ir.main_graph:
            self.steps = variables.variable(0, dtypes.int32, "optimizer.step")
            own = [self.steps]
            if self._accumulate > 1:
                self._pending = variables.variable(0, dtypes.int32, "optimizer.accumulated")
                own.append(self._pending)
            for variable, parameter in self._parameters.items():
                for key in [*state, *[_SUM] * (self._accumulate > 1)]:
                    parameter.add_state(key)
                if master_weights and variable.dtype is not parameter.dtype:
                    parameter.add_state("master", np.array(variable._weight.host, np.float32))
                own += [each.variable for each in parameter.state.values()]
        self.state: dict[str, Variable] = {variable.name: variable for variable in own}

    def step(self, grads: Any) -> Tensor:
        """Add an update of the variables to the current graph, which can be any.

        Each gradient is averaged over the replicas that share its variable. Then all are clipped.

        Args:
            grads: A nest like `params`, in any floating-point dtypes. It is not changed.

        Returns:
            The norm of all the averaged gradients before clipping, as a float32 scalar. It is 0
            for a call that only accumulates.
        """
        found = list(self._beside_params(grads, "grads"))

        def optimizer_step(grads: list[Tensor]) -> Tensor:
            averaged: Gradients = {}
            for (_, variable, _), grad in zip(found, grads, strict=True):
                parameter = self._parameters[variable]
                term = parameter.averaged(grad)
                # A variable that is tied has a gradient from each of its places.
                averaged[parameter] = averaged[parameter] + term if parameter in averaged else term
            return self._update(averaged) if self._accumulate == 1 else self._add(averaged)

        grads = [_as_gradient(*each) for each in found]
        return closures.trace(optimizer_step, grads, name=f"{type(self).__name__}.step").call(grads)

    def _direction(
        self, weight: Tensor, grad: Tensor, state: dict[str, Tensor], weight_decay: float
    ) -> Tensor:
        """Update `state` in place, and return what to multiply by the rate and subtract."""
        raise NotImplementedError

    def _beside_params(self, nest: Any, name: str) -> Iterator[tuple[str, Variable, Any]]:
        """Yield the expression for each leaf of `nest`, its variable, and the leaf."""
        found = nests.matched(self._params, _as_list_if_needed(nest), name)
        for (path, variable), leaf in zip(nests.items(self._params), found, strict=True):
            if variable is not None:
                yield nests.spelled(name, path), variable, leaf

    def _add(self, grads: Gradients) -> Tensor:
        """Add `grads` to the sums, which all that share a variable agree on, and use full ones."""
        for parameter, grad in grads.items():
            state = parameter.state[_SUM]
            state.store(var_updates.accumulate_(state.load(), grad))

        def update() -> Tensor:
            means = {}
            for parameter in grads:
                total = parameter.state[_SUM].load()
                means[parameter] = total / self._accumulate
                parameter.state[_SUM].store(var_updates.accumulator_zero_(total))
            return self._update(means)

        is_full = ops.equal(ops.increment_mod_(self._pending, 1, self._accumulate), 0)
        return _branch(is_full, update, lambda: constant(0, dtypes.float32))[0]

    def _update(self, grads: Gradients) -> Tensor:
        norm = _global_norm(grads)

        def update() -> None:
            rate = self._rate()
            scale: Tensor = constant(self._sign, norm.dtype)
            if self._clip_norm is not None:
                scale = scale * ops.minimum(self._clip_norm / (norm + 1e-6), 1)
            for parameter, grad in grads.items():
                if self._clip_norm is not None or self._sign < 0:
                    grad = grad * cast_if_needed(scale, grad.dtype)
                state = {key: s.load() for key, s in parameter.state.items() if key != _SUM}
                weight, decay = parameter.weight(state), self._decays[parameter.variable]
                parameter.move(state, self._direction(weight, grad, state, decay), rate)
                for key, t in state.items():
                    parameter.state[key].store(t)
            var_updates.accumulate_(self.steps, constant(1, dtypes.int32))

        if self._skips:
            _branch(ops.isfinite(norm), update, lambda: None)
        else:
            update()
        return cast_if_needed(norm, dtypes.float32)

    def _rate(self) -> float | Tensor:
        rate = self.lr(ops.cast(self.steps, dtypes.float32)) if callable(self.lr) else self.lr
        if not isinstance(rate, Tensor):
            return not_negative("lr", rate)
        if rate.nelms != 1 or not rate.dtype.is_floating_point:
            raise ValueError(f"`lr` must be one floating-point number, but is {rate._value}.")
        return ops.identity(rate)

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{len(self._parameters)} variables, lr={self.lr!r}]"


def not_negative(name: str, value: Any, below: float = math.inf) -> float:
    """Return the hyperparameter `name`, which must be a number from 0 to just `below`."""
    number = as_number(name, value) if not isinstance(value, Tensor) else math.nan
    if not 0 <= number < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"`{name}` must be a number, at least 0 and {limit}, but is {value!r}.")
    return number


def _global_norm(grads: Gradients) -> Tensor:
    """Return the norm over all the different parts, each counted once, on every replica."""
    dtype = dtypes.float64 if any(p.dtype is dtypes.float64 for p in grads) else dtypes.float32
    squares = [cast_if_needed(ops.sumsquare(grad), dtype) * p.parts for p, grad in grads.items()]
    total = functools.reduce(operator.add, squares)
    if any(parameter.parts > 1 for parameter in grads):
        # Each part is on equally many replicas, so their sum is the mean times their number.
        total = collectives.replicated_all_reduce(total, "mean")
    return ops.sqrt(total)


def _branch(
    condition: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]
) -> tuple[Tensor, ...]:
    sides = map(closures.graph_of, (if_true, if_false))
    return ops.conditional(condition, next(sides), next(sides), allow_by_ref=True)


def _as_list_if_needed(x: Any) -> Any:
    """Return a generator, or the values of a dict, as a list."""
    return list(x) if isinstance(x, Iterator | type({}.values())) else x


def _as_nest(params: Any) -> Any:
    """Return a checked copy of `params`, which later changes to its containers do not reach."""

    def checked(path: nests.Path, leaf: Any) -> Variable | None:
        name = nests.spelled("params", path)
        if leaf is None:
            return None
        if not isinstance(leaf, Variable) or leaf._weight.location is not leaf._value:
            raise TypeError(
                f"`{name}` is {leaf!r}, but an optimizer updates only what `popxl.variable` made. "
                "In place of parameter groups, give `weight_decay` a nest, or use two optimizers."
            )
        if not leaf.dtype.is_floating_point or leaf.dtype._is_float8:
            raise TypeError(f"`{name}` is {leaf._value}, which cannot be trained. Leave it out.")
        return leaf

    params = nests.mapped(checked, _as_list_if_needed(params))
    if len({variable.ir for variable in nests.leaves(params, Variable)}) != 1:
        raise ValueError("`params` must hold at least one variable, and all from one Ir.")
    return params


def _as_gradient(name: str, variable: Variable, grad: Any) -> Tensor:
    if not isinstance(grad, Tensor) or not grad.dtype.is_floating_point:
        raise TypeError(
            f"`{name}` must be a floating-point Tensor, the gradient of '{variable.name}', but is "
            f"{grad!r}. Leave a variable that is not trained out of `params`."
        )
    if grad.shape != variable.shape:
        raise ValueError(
            f"`{name}` is {grad._value}, but must have the shape of {variable._value}."
        )
    return grad
