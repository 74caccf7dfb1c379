"""Reading and editing jaxprs, above all those that custom ops are traced to."""

import hashlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from popxl.xla.primitives import names

# From jax 0.12 on, a jaxpr holds its own constants. Before, a `ClosedJaxpr` wraps it to add them.
_IS_WRAPPED = not hasattr(core.Jaxpr, "with_consts")
_CALLBACKS = names("debug_callback debug_print io_callback")
_LOOPS, _BRANCHES = names("scan while"), names("cond")


def is_jaxpr(item: Any) -> bool:
    """Whether `item` is a jaxpr, with constants or without."""
    return isinstance(item, core.Jaxpr) or (_IS_WRAPPED and isinstance(item, core.ClosedJaxpr))


def opened(jaxpr: Any) -> core.Jaxpr:
    """Return what has the equations and variables of a jaxpr of either kind."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def consts_of(jaxpr: Any) -> Sequence[Any]:
    """Return the values of a jaxpr's constant variables."""
    return getattr(jaxpr, "consts", ())


def with_consts(jaxpr: Any, consts: Sequence[Any]) -> Any:
    """Return a jaxpr of either kind with these values for its constants."""
    return core.ClosedJaxpr(opened(jaxpr), consts) if _IS_WRAPPED else jaxpr.with_consts(consts)


class Nested(NamedTuple):
    """An equation, whether it is in a loop, and how many branches are around it."""

    equation: core.JaxprEqn
    is_in_a_loop: bool
    branches: int

    @property
    def name(self) -> str:
        """That of its primitive."""
        return self.equation.primitive.name

    @property
    def result(self) -> Any:
        """The abstract value of its first result."""
        return self.equation.outvars[0].aval


def nested(jaxpr: Any) -> Iterator[Nested]:
    """Yield the equations in and below `jaxpr`. A function with many like sites counts once."""
    pending = [(opened(jaxpr), False, 0)]
    seen = set(pending)
    for current, is_in_a_loop, branches in pending:
        for equation in current.eqns:
            yield Nested(equation, is_in_a_loop, branches)
            for inner in core.jaxprs_in_params(equation.params):
                name = equation.primitive.name
                below = inner, is_in_a_loop or name in _LOOPS, branches + (name in _BRANCHES)
                if below not in seen:
                    seen.add(below)
                    pending.append(below)


def primitives_in(jaxpr: Any) -> set[str]:
    """Return the names of the primitives in and below `jaxpr`."""
    return {each.name for each in nested(jaxpr)}


def has_callbacks(jaxpr: Any) -> bool:
    """Whether running `jaxpr` has side effects on the host."""
    return not primitives_in(jaxpr).isdisjoint(_CALLBACKS)


def silenced(item: Any) -> Any:
    """Return a jaxpr, or a parameter that holds some, without the callbacks that return nothing."""
    if type(item) is tuple:
        return tuple(map(silenced, item))
    if not (is_jaxpr(item) and has_callbacks(item)):
        return item
    kept = [
        equation.replace(
            params={name: silenced(value) for name, value in equation.params.items()},
            effects=core.no_effects,
        )
        for equation in item.eqns
        if equation.outvars or equation.primitive.name not in _CALLBACKS
    ]
    jaxpr = opened(item).replace(eqns=kept, effects=core.no_effects)
    return jaxpr if item is opened(item) else with_consts(jaxpr, item.consts)


def detached(closed: Any) -> Any:
    """Return `closed` with copies of its NumPy arrays, which JAX shares with their owner."""

    def copied(data: Any) -> Any:
        return data if isinstance(data, jax.Array) or np.isscalar(data) else np.array(data)

    def atom(item: Any) -> Any:
        return core.Literal(copied(item.val), item.aval) if isinstance(item, core.Literal) else item

    jaxpr = opened(closed).replace(
        eqns=[eqn.replace(invars=list(map(atom, eqn.invars))) for eqn in closed.eqns],
        outvars=list(map(atom, opened(closed).outvars)),
    )
    return with_consts(jaxpr, list(map(copied, closed.consts)))


def fingerprint(item: Any) -> Hashable:
    """Return a key that two jaxprs of this process share only if they compute the same.

    `item` may be any parameter of an equation too. Custom derivatives count by identity.
    """
    if type(item) is tuple:
        return tuple(map(fingerprint, item))
    if is_jaxpr(item):
        return _structure(opened(item)), tuple(map(content, consts_of(item)))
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


def constants(closed: Any) -> Iterator[Any]:
    """Yield every array that is part of `closed`, at any depth."""
    yield from closed.consts
    atoms = list(opened(closed).outvars)
    for equation, _, _ in nested(closed):
        atoms += equation.invars
        for inner in filter(is_jaxpr, jax.tree.leaves(equation.params)):
            yield from consts_of(inner)
            atoms += opened(inner).outvars
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))


def content(data: Any) -> bytes:
    """Return a hash of an array's elements."""
    if isinstance(data, jax.Array) and jax.dtypes.issubdtype(data.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(data)
    return hashlib.sha256(np.asarray(data).tobytes()).digest()
