"""Ops that users write as JAX functions."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from popxl import dtypes
from popxl._base.jax_internals import backend_startup
from popxl._build.emit import emit_all
from popxl.context import get_current_graph
from popxl.core.gradient import STOP, Built
from popxl.core.ir import Node, Value
from popxl.core.op import Op, Spec
from popxl.errors import PopartError
from popxl.lowering.functionalise.guards import NEEDS_A_GUARD
from popxl.ops.init import _init
from popxl.tensor import Tensor, value_in

_WIDE = (dtypes.int64, dtypes.uint64, dtypes.float64, dtypes.complex128)
_FOREIGN = ("pure_callback", "ffi_call")
_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (jax, dtypes))


def custom_op(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a JAX function into a function that adds an op. It works as a decorator too.

    Positional arguments are Tensors, which `fn` receives as one replica's arrays. Keywords reach
    it unchanged. If it returns a tuple or a list of arrays, the op returns a tuple of Tensors.

    `fn` is traced each time the op is added, so what it closes over is read then. JAX is in 64-bit
    mode only if an operand is. `autodiff` saves the operands and differentiates the floating-point
    ones as `jax.vjp` does, honouring `jax.custom_vjp` and `jax.custom_jvp`. A program that calls
    back to the host is not cached, and an op whose results nothing uses is not run.
    """
    if not callable(fn):
        raise TypeError(f"`custom_op` takes a function of JAX arrays, not {fn!r}.")
    name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
    # Uses that compute the same share an op, and with it a digest and gradient ops.
    ops: weakref.WeakValueDictionary[Hashable, Op] = weakref.WeakValueDictionary()

    @functools.wraps(fn, updated=())
    def add_custom_op(*operands: Tensor, **static: Any) -> Any:
        body = get_current_graph()._body
        values = [value_in(body, f"{name}: argument {i}", t) for i, t in enumerate(operands)]
        _check_static(name, static)
        is_wide = any(value.dtype in _WIDE for value in values)
        closed, several = _trace(name, lambda *arrays: fn(*arrays, **static), values, is_wide)
        key = _fingerprint(closed)
        op = ops.get(key) or ops.setdefault(key, _Traced(name, closed, is_wide).as_op())
        results = emit_all(op, *operands)
        return results if several else results[0]

    # `create_graph` would follow it, and pass the defaults of `fn` by position.
    del add_custom_op.__wrapped__
    return add_custom_op


def without_callbacks(node: Node) -> Op:
    """Return an op that computes what `node` does, for doing so a second time."""
    traced = node.op.compute
    if isinstance(traced, _Traced) and _has_callbacks(traced.closed.jaxpr):
        return _Traced(traced.name, traced.silenced(node), traced.is_wide).as_op()
    return node.op


class _Traced:
    """The `compute` of a custom op: a jaxpr, which nothing that the user does later can change."""

    def __init__(self, name: str, closed: core.ClosedJaxpr, is_wide: bool) -> None:
        self.name, self.closed, self.is_wide = name, _detached(closed), is_wide
        self._primitives = {equation.primitive.name for equation in _equations(closed.jaxpr)}
        self._gradients: dict[tuple[int, ...], Op] = {}

    def as_op(self) -> Op:
        built = Built(self._gradient)
        rules = tuple(built if _is_inexact(aval) else STOP for aval in self.closed.in_avals)
        op = Op(self.name, self, self._infer, grad=rules or STOP)
        is_harmless = not self.closed.effects and self._primitives.isdisjoint({"while", *_FOREIGN})
        return op if is_harmless else NEEDS_A_GUARD.declare(True)(op)

    def silenced(self, node: Node) -> core.ClosedJaxpr:
        closed = _silenced(self.closed)
        if _has_callbacks(closed.jaxpr):
            raise PopartError(
                f"The gradient must compute {node} again, but that would repeat an `io_callback` "
                "whose result it uses. Move the callback into an op of its own, outside the graph."
            )
        return closed

    def __call__(self, *arrays: Array) -> Any:
        run = core.jaxpr_as_fun(self.closed)
        if not self._primitives.isdisjoint(_FOREIGN):
            # Foreign code was written for one replica, whatever the placement.
            run = jax.custom_batching.sequential_vmap(run)
        with jax.enable_x64(self.is_wide):
            results = run(*arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def __repr__(self) -> str:
        return self._digest

    @functools.cached_property
    def _digest(self) -> str:
        """Identify the computation in any process.

        Lowering also sets up LAPACK, without which an executable from the cache would crash.
        """

        def custom(consts: Sequence[Any], *arrays: Array) -> list[Array]:
            with jax.enable_x64(self.is_wide):
                return core.jaxpr_as_fun(core.ClosedJaxpr(self.closed.jaxpr, consts))(*arrays)

        operands = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.closed.in_avals]
        with jax.enable_x64(True):
            lowered = jax.jit(custom, keep_unused=True).lower(self.closed.consts, *operands)
        # JAX may turn a constant into a parameter, which leaves its content out of the text.
        parts = [lowered.as_text().encode(), *map(_content, _constants(self.closed))]
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def _infer(self, *operands: Value) -> list[Spec]:
        """A result that is shaped like a sharded operand is a shard too."""
        meta_shapes = {value.shape: value.meta_shape for value in operands if value.meta_shape}
        return [
            Spec(aval.shape, dtypes.dtype.as_dtype(aval.dtype), meta_shapes.get(aval.shape, ()))
            for aval in self.closed.out_avals
        ]

    def _gradient(
        self, add: Callable[..., Any], node: Node, operand: int, grads: Sequence[Value]
    ) -> Value:
        """One node gives the gradients of all operands, so that a backward rule runs once."""
        moving = [i for i, aval in enumerate(self.closed.in_avals) if _is_inexact(aval)]
        # Zero gradients are left out, because an infinite derivative would make them NaN.
        given = tuple(
            k
            for k, grad in enumerate(grads)
            if _is_inexact(self.closed.out_avals[k])
            and not (grad.producer and grad.producer.op is _init)
        )
        operands = [*(grads[k] for k in given), *node.inputs]
        if given not in self._gradients:
            name = f"{self.name}_grad"
            pull_back = functools.partial(_pull_back, self.silenced(node), moving, given)
            closed, _ = _trace(name, pull_back, operands, self.is_wide, node)
            self._gradients[given] = _Traced(name, closed, self.is_wide).as_op()
        return add(self._gradients[given], *operands)[moving.index(operand)]


def _pull_back(
    closed: core.ClosedJaxpr, moving: Sequence[int], given: Sequence[int], *arrays: Array
) -> tuple[Array, ...]:
    grads, operands = list(arrays[: len(given)]), dict(enumerate(arrays[len(given) :]))

    def forward(*moved: Array) -> list[Array]:
        arguments = operands | dict(zip(moving, moved, strict=True))
        results = core.jaxpr_as_fun(closed)(*arguments.values())
        return [results[k] for k in given]

    return jax.vjp(forward, *(operands[i] for i in moving))[1](grads)


def _trace(
    name: str,
    fn: Callable[..., Any],
    operands: Sequence[Value],
    is_wide: bool,
    forward: Node | None = None,
) -> tuple[core.ClosedJaxpr, bool]:
    """Return the jaxpr of `fn`, and whether it returns a sequence."""

    def custom(*arrays: Array) -> Any:
        returned = fn(*arrays)
        if isinstance(returned, tuple | list) and returned:
            return [_as_result(item) for item in returned]
        return _as_result(returned)

    types = [jax.ShapeDtypeStruct(value.shape, value.dtype._native) for value in operands]
    try:
        with jax.enable_x64(is_wide), _without_cached_traces(), backend_startup():
            closed, returned = jax.make_jaxpr(custom, return_shape=True)(*types)
    except Exception as error:
        what = f"The gradient of {forward}" if forward else f"The custom op `{name}`"
        raise PopartError(
            f"{what} failed{_users_line(error)} for the operands {list(operands)}. "
            f"{type(error).__name__}: {error}"
        ) from None
    return closed, isinstance(returned, list)


def _without_cached_traces() -> contextlib.AbstractContextManager[None]:
    """Make JAX trace every function again, so that each reads what it closes over now.

    JAX caches the trace of a loop body, a branch or a jitted function by the function's identity
    and the values of the user contexts. So a value that was never used misses all those caches.
    """
    return _user_context()(object())


@functools.cache
def _user_context() -> Any:
    return jax.make_user_context()


def _as_result(item: Any) -> Array:
    if item is None or isinstance(item, Tensor | tuple | list | dict | str):
        raise TypeError(f"it must return a JAX array or a flat tuple of them, but gave {item!r}.")
    array = jnp.asarray(item)
    # This refuses a type that no Tensor has, and leaves no weak type to mix with others later.
    return array.astype(dtypes.dtype.as_dtype(array.dtype)._native)


def _check_static(name: str, static: dict[str, Any]) -> None:
    for keyword, value in static.items():
        if any(isinstance(leaf, Tensor) for leaf in jax.tree.leaves(value)):
            raise TypeError(
                f"The keyword `{keyword}` of the custom op `{name}` holds a Tensor, but keywords "
                "are static. Pass Tensors by position."
            )


def _users_line(error: Exception) -> str:
    """Point at the innermost line of the file that the traced function is in."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith((*_LIBRARIES, "<frozen"))]
    lines = [frame for frame in theirs if frame.filename == theirs[0].filename]
    return f" at {lines[-1].filename}:{lines[-1].lineno}" if lines else ""


def _is_inexact(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.inexact)


# Reading and editing the jaxprs that custom ops are traced to.

_CALLBACKS = frozenset({"debug_callback", "debug_print", "io_callback"})


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yield every equation, including those of nested functions, loops and branches."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _has_callbacks(jaxpr: core.Jaxpr) -> bool:
    """Whether running `jaxpr` has side effects on the host."""
    return any(equation.primitive.name in _CALLBACKS for equation in _equations(jaxpr))


def _silenced(item: Any) -> Any:
    """Return a jaxpr, or a parameter that holds some, without the callbacks that return nothing."""
    if type(item) is tuple:
        return tuple(map(_silenced, item))
    if isinstance(item, core.Jaxpr) and _has_callbacks(item):
        kept = [
            equation.replace(
                params={name: _silenced(value) for name, value in equation.params.items()},
                effects=core.no_effects,
            )
            for equation in item.eqns
            if equation.outvars or equation.primitive.name not in _CALLBACKS
        ]
        return item.replace(eqns=kept, effects=core.no_effects)
    if isinstance(item, core.ClosedJaxpr) and _has_callbacks(item.jaxpr):
        return item.replace(jaxpr=_silenced(item.jaxpr))
    return item


def _detached(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Return `closed` with copies of its NumPy arrays, which JAX shares with their owner."""

    def copied(data: Any) -> Any:
        return data if isinstance(data, jax.Array) or np.isscalar(data) else np.array(data)

    def atom(item: Any) -> Any:
        return core.Literal(copied(item.val), item.aval) if isinstance(item, core.Literal) else item

    jaxpr = closed.jaxpr.replace(
        eqns=[eqn.replace(invars=list(map(atom, eqn.invars))) for eqn in closed.jaxpr.eqns],
        outvars=list(map(atom, closed.jaxpr.outvars)),
    )
    return core.ClosedJaxpr(jaxpr, list(map(copied, closed.consts)))


def _fingerprint(item: Any) -> Hashable:
    """Return a key that two jaxprs of this process share only if they compute the same.

    `item` may be any parameter of an equation too. Custom derivatives count by identity.
    """
    if type(item) is tuple:
        return tuple(map(_fingerprint, item))
    if isinstance(item, core.ClosedJaxpr):
        return _structure(item.jaxpr), tuple(map(_content, item.consts))
    return _structure(item) if isinstance(item, core.Jaxpr) else item


def _structure(jaxpr: core.Jaxpr) -> Hashable:
    """Return the equations, with the variables numbered in order of appearance."""
    numbers: dict[core.Var, int] = {}

    def atoms(items: Any) -> Hashable:
        return tuple(
            (
                item.aval,
                _content(item.val)
                if isinstance(item, core.Literal)
                else numbers.setdefault(item, len(numbers)),
            )
            for item in items
        )

    parameters = atoms([*jaxpr.constvars, *jaxpr.invars])
    body = tuple(
        (eqn.primitive, _fingerprint((*eqn.params.items(),)), atoms(eqn.invars), atoms(eqn.outvars))
        for eqn in jaxpr.eqns
    )
    return parameters, body, atoms(jaxpr.outvars)


def _constants(closed: core.ClosedJaxpr) -> Iterator[Any]:
    """Yield every array that is part of `closed`, at any depth."""
    yield from closed.consts
    atoms = list(closed.jaxpr.outvars)
    for equation in _equations(closed.jaxpr):
        atoms += equation.invars
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, core.ClosedJaxpr):
                yield from inner.consts
                atoms += inner.jaxpr.outvars
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))


def _content(data: Any) -> bytes:
    """Return a hash of an array's elements."""
    if isinstance(data, jax.Array) and jax.dtypes.issubdtype(data.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(data)
    return hashlib.sha256(np.asarray(data).tobytes()).digest()
