"""Appending well-typed statements to one graph of a description."""

import math
from typing import NamedTuple

import numpy as np

from tests.random_programs.description import Statement, Type
from tests.random_programs.interpreter import FUNCTIONS, VIEWS, collective, writable

SHAPES = [(), (1,), (2,), (3,), (4,), (6,), (2, 2), (2, 3), (3, 2), (4, 2), (1, 3), (2, 1, 2)]
DTYPES = ["int32", "float32", "float32"]


class Tensor(NamedTuple):
    """The addresses say which tensors can be written."""

    number: int
    type: Type
    addresses: np.ndarray

    @property
    def shape(self):
        return self.type.shape

    @property
    def dtype(self):
        return self.type.dtype


class Writer:
    """`pool` holds the tensors that later statements may pick as operands."""

    def __init__(self, rng, graph):
        self.rng, self.graph = rng, graph
        self.tensors, self.addresses, self.constants = 0, 0, set()
        self.inputs = [self.new(type) for type in graph.inputs]
        self.pool = list(self.inputs)

    def new(self, type, addresses=None):
        if addresses is None:
            addresses = self.addresses + np.arange(math.prod(type.shape)).reshape(type.shape)
            self.addresses += addresses.size
        self.tensors += 1
        return Tensor(self.tensors - 1, type, np.asarray(addresses))

    def emit_all(self, op, operands, types, /, **attrs):
        self.graph.statements.append(Statement(op, tuple(t.number for t in operands), attrs))
        return [self.new(type) for type in types]

    def emit(self, op, *operands, **attrs):
        """Append a function, view, writer or collective."""
        self.emit_all(op, operands, (), **attrs)
        name, first = op.removesuffix("_"), operands[0]
        if op != name and name in VIEWS:
            addresses = VIEWS[name](*(t.addresses for t in operands), **attrs)
            return self.new(Type(addresses.shape, first.dtype), addresses)
        if op != name:
            return self.new(first.type, first.addresses if self.is_writable(first) else None)
        if "groups" in attrs:
            others = {key: value for key, value in attrs.items() if key != "groups"}
            shape = collective(
                op, np.ones((attrs["groups"].count(0), *first.shape)), 0, **others
            ).shape
        else:
            shape = FUNCTIONS[op](*(np.ones(t.shape) for t in operands), **attrs).shape
        return self.new(Type(shape, "bool" if op == "greater" else attrs.get("dtype", first.dtype)))

    def is_writable(self, t):
        return writable(t.addresses, self.constants)

    def chance(self, probability):
        return self.rng.random() < probability

    def any_type(self):
        return Type(self.rng.choice(SHAPES), self.rng.choice(DTYPES))

    def constant(self, type, data=None):
        if data is None:
            data = np.reshape([self.rng.randint(-3, 3) for _ in np.ndindex(type.shape)], type.shape)
        data = np.broadcast_to(data, type.shape).tolist()
        (t,) = self.emit_all("constant", (), [type], data=data, dtype=type.dtype)
        self.constants.update(t.addresses.ravel().tolist())
        return t

    def pick(self, accept=lambda t: True):
        """Return a tensor of the pool, preferring recent ones, or None."""
        candidates = [t for t in self.pool if accept(t)]
        if not candidates:
            return None
        return self.rng.choice(candidates[-3:] if self.chance(0.5) else candidates)

    def any(self):
        return self.pick() or self.constant(self.any_type())

    def fit(self, type):
        """Return a tensor of `type`, made of views if need be."""
        if self.chance(0.7) and (t := self.pick(lambda t: t.type == type)):
            return t
        if not self.pool or self.chance(0.1):
            return self.constant(type)
        size, parts = math.prod(type.shape), []
        while (available := sum(part.shape[0] for part in parts)) < size:
            t = self.pick(lambda t: t.dtype == type.dtype) if self.chance(0.8) else None
            t = t or self.emit("cast", self.any(), dtype=type.dtype)
            parts.append(t if len(t.shape) == 1 else self.emit("reshape_", t, shape=(-1,)))
        t = self.emit("concat_", *parts, axis=0) if len(parts) > 1 else parts[0]
        if available > size:
            start = self.rng.randint(0, available - size)
            t = self.emit("slice_", t, axis=0, bounds=(start, start + size, 1))
        return t if t.shape == type.shape else self.emit("reshape_", t, shape=type.shape)

    def made_writable(self, t):
        return t if self.is_writable(t) else self.emit("detach", t)

    def small(self, t, below=4):
        """Keep products exact."""
        return self.emit("fmod", t, self.constant(Type((), t.dtype), below))

    def view(self, t):
        rng, kind = self.rng, self.rng.choice(["slice", "slice", "concat", "transpose", "reshape"])
        if kind == "slice" and t.shape:
            axis = rng.randrange(len(t.shape))
            start, step = rng.randrange(t.shape[axis]), rng.choice([1, 1, 2, -1, -1, -2])
            stop = rng.choice([None, start + rng.randint(1, 2) * step])
            stop = None if stop is None or stop < 0 else stop
            return self.emit("slice_", t, axis=axis, bounds=(start, stop, step))
        if kind == "concat" and t.shape and t.addresses.size <= 8:
            parts = [t, self.fit(t.type)]
            rng.shuffle(parts)
            return self.emit("concat_", *parts, axis=rng.randrange(len(t.shape)))
        if kind == "transpose":
            return self.emit("transpose_", t)
        size = t.addresses.size
        shapes = [(size,), *(shape for shape in SHAPES if math.prod(shape) == size)]
        return self.emit("reshape_", t, shape=rng.choice(shapes))
