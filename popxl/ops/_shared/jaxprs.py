"""Reading and editing the jaxprs that custom ops are traced to."""

import hashlib
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from popxl.lowering.equations import nested_equations

_CALLBACKS = frozenset({"debug_callback", "debug_print", "io_callback"})


def has_callbacks(jaxpr: core.Jaxpr) -> bool:
    """Whether running `jaxpr` has side effects on the host."""
    return any(equation.primitive.name in _CALLBACKS for equation in nested_equations(jaxpr.eqns))


def silenced(item: Any) -> Any:
    """Return a jaxpr, or a parameter that holds some, without the callbacks that return nothing."""
    if type(item) is tuple:
        return tuple(map(silenced, item))
    if isinstance(item, core.Jaxpr) and has_callbacks(item):
        kept = [
            equation.replace(
                params={name: silenced(value) for name, value in equation.params.items()},
                effects=core.no_effects,
            )
            for equation in item.eqns
            if equation.outvars or equation.primitive.name not in _CALLBACKS
        ]
        return item.replace(eqns=kept, effects=core.no_effects)
    if isinstance(item, core.ClosedJaxpr) and has_callbacks(item.jaxpr):
        return item.replace(jaxpr=silenced(item.jaxpr))
    return item


def detached(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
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


def fingerprint(item: Any) -> Hashable:
    """Return a key that two jaxprs of this process share only if they compute the same.

    `item` may be any parameter of an equation too. Custom derivatives count by identity.
    """
    if type(item) is tuple:
        return tuple(map(fingerprint, item))
    if isinstance(item, core.ClosedJaxpr):
        return _structure(item.jaxpr), tuple(map(content, item.consts))
    if isinstance(item, core.Jaxpr):
        return _structure(item)
    try:
        hash(item)
    except TypeError:
        return object()  # It equals nothing else, so its op is not shared.
    return item


def _structure(jaxpr: core.Jaxpr) -> Hashable:
    """Return the equations, with the variables numbered in order of appearance."""
    numbers: dict[core.Var, int] = {}

    def atoms(items: Any) -> Hashable:
        return tuple(
            (
                item.aval,
                content(item.val)
                if isinstance(item, core.Literal)
                else numbers.setdefault(item, len(numbers)),
            )
            for item in items
        )

    parameters = atoms([*jaxpr.constvars, *jaxpr.invars])
    body = tuple(
        (eqn.primitive, fingerprint((*eqn.params.items(),)), atoms(eqn.invars), atoms(eqn.outvars))
        for eqn in jaxpr.eqns
    )
    return parameters, body, atoms(jaxpr.outvars)


def constants(closed: core.ClosedJaxpr) -> Iterator[Any]:
    """Yield every array that is part of `closed`, at any depth."""
    yield from closed.consts
    atoms = list(closed.jaxpr.outvars)
    for equation in nested_equations(closed.jaxpr.eqns):
        atoms += equation.invars
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, core.ClosedJaxpr):
                yield from inner.consts
                atoms += inner.jaxpr.outvars
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))


def content(data: Any) -> bytes:
    """Return a hash of an array's elements."""
    if isinstance(data, jax.Array) and jax.dtypes.issubdtype(data.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(data)
    return hashlib.sha256(np.asarray(data).tobytes()).digest()
