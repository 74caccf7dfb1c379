"""The mutable things that a function touches, turned into its parameters and results."""

import enum
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from popxl import dtypes
from popxl.core.ir import Value
from popxl.core.op import Spec
from popxl.ssa.ir import Builder, Function, Temp, Typed, internal_op

# What names a mutable thing: a root `Value`, a stream's placeholder, a `Buffer`, or one of these.
Key = Hashable


class Register(enum.Enum):
    """State that the lowering adds."""

    ACTIVE = "whether this replica really takes the branch or the iteration that is being run"
    FAULT = "the fault record"
    PRINTS = "the token that orders prints"
    ROUNDINGS = "the counter of stochastic roundings, which lasts from run to run"
    STOP = "the flag with which the host stops loops"


class Cursor(NamedTuple):
    """The next row of a stream."""

    stream: Value


FLAG = Spec((), dtypes.bool)
COUNTER = Spec((), dtypes.int32)


@internal_op
def _full(*, spec: Spec, fill: Any) -> Array:
    return jnp.full(spec.shape, fill, spec.dtype._native)


def full(builder: Builder, typed: Typed, fill: Any) -> Temp:
    """Return a temporary of the given type with `fill` in every element."""
    return builder.emit(_full, spec=Spec(typed.shape, typed.dtype), fill=fill, out=typed)


class Scope(Builder):
    """A function under construction, with the current content of each mutable thing.

    A thing that is read before it is made here becomes a parameter.
    """

    def __init__(self) -> None:
        super().__init__()
        self.params: dict[Key, Temp] = {}
        self.current: dict[Key, Temp] = {}

    def read(self, key: Key, typed: Typed) -> Temp:
        """Return the current content of `key`, which has the given type."""
        if key not in self.current:
            self.current[key] = self.params[key] = Temp(typed.shape, typed.dtype)
        return self.current[key]

    def write(self, key: Key, temp: Temp) -> None:
        """Replace the content of `key`, which belongs to the caller unless it was made here."""
        self.read(key, temp)
        self.current[key] = temp

    def changed(self) -> list[Key]:
        """Return the parameters that have been written."""
        return [key for key, temp in self.params.items() if self.current[key] is not temp]

    def nested(self) -> "Scope":
        """Return a scope for a function that the current node runs."""
        inner = Scope()
        inner.node = self.node
        return inner

    def close(
        self, name: str, reads: Sequence[Key], writes: Sequence[Key], outputs: Sequence[Temp] = ()
    ) -> Function:
        """Return the function from `reads` to the content of `writes`, and then `outputs`."""
        results = [*(self.current[key] for key in writes), *outputs]
        return self.finish(name, [self.params[key] for key in reads], results)
