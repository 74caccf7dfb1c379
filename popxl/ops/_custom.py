"""Ops that users write as JAX functions."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import traceback
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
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
from popxl.lowering.replicas.axes import one_replica_at_a_time
from popxl.ops.init import _init
from popxl.tensor import Tensor, value_in
from popxl.xla import jaxprs
from popxl.xla.control_flow import WHILE
from popxl.xla.formulas import is_inexact
from popxl.xla.primitives import names

_WIDE = (dtypes.int64, dtypes.uint64, dtypes.float64, dtypes.complex128)
_FOREIGN = names("pure_callback ffi_call")
_REFS = names("new_ref empty_ref")
_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (jax, dtypes))


def custom_op(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a JAX function into a function that adds an op. It works as a decorator too.

    Positional arguments are Tensors, or any pytrees of them, and `fn` receives one replica's
    arrays in their place. Keywords, and the other leaves of a pytree, reach it unchanged. It
    returns an array or a pytree of arrays, and the op returns Tensors in their place.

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
    def add_custom_op(*arguments: Any, **static: Any) -> Any:
        _check_static(name, static)
        values, rebuilt = _flattened(name, arguments)
        is_wide = any(value.dtype in _WIDE for value in values)
        closed, returned = _trace(name, lambda *xs: fn(*rebuilt(xs), **static), values, is_wide)
        key = jaxprs.fingerprint(closed)
        op = ops.get(key) or ops.setdefault(key, _Traced(name, closed, is_wide).as_op())
        results = returned.unflatten(emit_all(op, *map(Tensor._of, values)))
        return tuple(results) if isinstance(results, list) else results

    # `create_graph` would follow it, and pass the defaults of `fn` by position.
    del add_custom_op.__wrapped__
    return add_custom_op


def _flattened(name: str, arguments: Sequence[Any]) -> tuple[list[Value], Callable[..., Any]]:
    """Return the tensors in `arguments`, and a function that puts arrays in their place."""
    body = get_current_graph()._body
    leaves, tree = jax.tree.flatten_with_path(arguments)
    # A bare argument that is no Tensor is refused, since it would silently get no gradient.
    values = {
        i: value_in(body, f"{name}: argument {path[0].idx}{jax.tree_util.keystr(path[1:])}", leaf)
        for i, (path, leaf) in enumerate(leaves)
        if isinstance(leaf, Tensor) or len(path) == 1
    }

    def rebuilt(arrays: Sequence[Array]) -> Any:
        given = dict(zip(values, arrays, strict=True))
        return jax.tree.unflatten(tree, [given.get(i, leaf) for i, (_, leaf) in enumerate(leaves)])

    return list(values.values()), rebuilt


def without_callbacks(node: Node) -> Op:
    """Return an op that computes what `node` does, for doing so a second time."""
    traced = node.op.compute
    if isinstance(traced, _Traced) and jaxprs.has_callbacks(traced.closed):
        return _Traced(traced.name, traced.silenced(node), traced.is_wide).as_op()
    return node.op


class _Traced:
    """The `compute` of a custom op: a jaxpr, which nothing that the user does later can change."""

    def __init__(self, name: str, closed: Any, is_wide: bool) -> None:
        self.name, self.closed, self.is_wide = name, jaxprs.detached(closed), is_wide
        self._primitives = jaxprs.primitives_in(closed)
        self._gradients: dict[tuple[int, ...], Op] = {}

    def as_op(self) -> Op:
        built = Built(self._gradient)
        rules = tuple(built if is_inexact(aval) else STOP for aval in self.closed.in_avals)
        op = Op(self.name, self, self._infer, grad=rules or STOP)
        if not self._primitives.isdisjoint((*_FOREIGN, *_REFS)):
            # Foreign code was written for one replica, and JAX cannot map every use of a ref.
            one_replica_at_a_time(op)
        is_harmless = not self.closed.effects and self._primitives.isdisjoint({WHILE, *_FOREIGN})
        return op if is_harmless else NEEDS_A_GUARD.declare(True)(op)

    def silenced(self, node: Node) -> Any:
        closed = jaxprs.silenced(self.closed)
        if jaxprs.has_callbacks(closed):
            raise PopartError(
                f"The gradient must compute {node} again, but that would repeat an `io_callback` "
                "whose result it uses. Move the callback into an op of its own, outside the graph."
            )
        return closed

    def __call__(self, *arrays: Array) -> Any:
        with jax.enable_x64(self.is_wide):
            results = core.jaxpr_as_fun(self.closed)(*arrays)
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
                return core.jaxpr_as_fun(jaxprs.with_consts(self.closed, consts))(*arrays)

        operands = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self.closed.in_avals]
        with jax.enable_x64(True):
            lowered = jax.jit(custom, keep_unused=True).lower(self.closed.consts, *operands)
        # JAX may turn a constant into a parameter, which leaves its content out of the text.
        parts = [lowered.as_text().encode(), *map(jaxprs.content, jaxprs.constants(self.closed))]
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
        moving = [i for i, aval in enumerate(self.closed.in_avals) if is_inexact(aval)]
        # Zero gradients are left out, because an infinite derivative would make them NaN.
        given = tuple(
            k
            for k, grad in enumerate(grads)
            if is_inexact(self.closed.out_avals[k])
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
    closed: Any, moving: Sequence[int], given: Sequence[int], *arrays: Array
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
) -> tuple[Any, Any]:
    """Return the jaxpr of `fn`, and the structure of what it returns."""

    def custom(*arrays: Array) -> Any:
        returned = fn(*arrays)
        if not jax.tree.leaves(returned):
            raise TypeError(f"it must return at least one array, but gave {returned!r}.")
        return jax.tree.map(_as_result, returned)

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
    return closed, jax.tree.structure(returned)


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
    if isinstance(item, Tensor | str):
        raise TypeError(f"it must return JAX arrays, but gave {item!r}.")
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
