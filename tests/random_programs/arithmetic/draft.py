"""A program that is being made, with the choices and statements that all steps need."""

import itertools
import math
import random

import numpy as np

from tests.random_programs.arithmetic.bounds import FLOATS
from tests.random_programs.arithmetic.program import Output, Program, Statement

MOST_ELEMENTS = 100_000
_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")
_FRACTIONS = (0.0, -0.0, 1, -1, 2, 0.5, 3, 41, 0.3, -0.1, 1e-3, 1e-5, 1e-8, 256, 12288, 6e4, 1e30)
_WHOLE = (0, 1, -1, 2, 3, 4, 7, 16, 100, 127, 128, 255)


class Draft:
    """`steps` gives the weight of each step: a function from a draft and a tensor to a tensor."""

    def __init__(self, seed, steps):
        self.steps = steps
        self.rng = rng = random.Random(seed)
        self.replicas = rng.choice([1, 1, 1, 1, 2, 2, 3, 4, 4, 6, 8])
        self.extremes = rng.choice([0, 0, 1, 3, 60, 1000])
        self.limit = min(MOST_ELEMENTS, 2 * MOST_ELEMENTS // self.replicas)
        self.names = (f"t{number}" for number in itertools.count())
        # The main graph, then the bodies that are being made.
        self.scopes = [[]]
        self.needs_gradient = False
        # Replicas with equal labels are sure to take the same branches up to here.
        self.paths = [()] * self.replicas
        self.outputs = []

    def program(self):
        devices = self.rng.choice([1, *self.divisors(self.replicas)])
        return Program(self.replicas, devices, tuple(self.scopes[0]), tuple(self.outputs))

    @property
    def may_nest(self):
        return len(self.scopes) < 3

    def can_start_a_chain(self, x):
        return x.dtype in (*FLOATS, *_INTEGERS) and math.prod(x.shape) <= self.limit

    # Choices

    def chance(self, probability):
        return self.rng.random() < probability

    def divisors(self, number):
        return [n for n in range(1, number + 1) if number % n == 0]

    def dtype(self):
        if self.needs_gradient or self.chance(0.8):
            return self.rng.choice(["float32", *FLOATS])
        return self.rng.choice(_INTEGERS)

    def shape(self):
        rng = self.rng
        size = rng.choice([1, 8, 60, 500, 500, 5000, 5000, 5000, 20_000, self.limit])
        shape = []
        for remaining in range(rng.choice([1, 2, 2, 2, 3, 4, 4, 6]), 1, -1):
            length = max(1, min(size, round(size ** (rng.uniform(0, 2) / remaining))))
            shape.append(2 ** int(math.log2(length)) if self.chance(0.4) else length)
            size //= shape[-1]
        return tuple(rng.sample([*shape, size], len(shape) + 1))

    def group(self):
        """Return a grouping like that of data or tensor parallelism, or now and then any other."""
        size = self.rng.choice([self.replicas, *self.divisors(self.replicas)])
        stride = self.rng.choice(self.divisors(self.replicas // size))
        labels = [(r % stride, r // (stride * size)) for r in range(self.replicas)]
        if self.chance(0.1):
            self.rng.shuffle(labels)
        return tuple(list(dict.fromkeys(labels)).index(label) for label in labels)

    def collective_group(self):
        """Return a grouping whose members are all in this branch, or none of them."""
        while True:
            group = self.group()
            if len(set(zip(group, self.paths, strict=True))) == len(set(group)):
                return group

    # Statements

    def emit(self, op, *operands, shape=None, dtype=None, **attrs):
        """Add a statement. By default its operands broadcast, and it has the last one's dtype."""
        if shape is None:
            shape = np.broadcast_shapes(*(t.shape for t in operands))
        if op == "reshape":
            attrs["shape"] = tuple(shape)
        names, dtype = tuple(t.name for t in operands), dtype or operands[-1].dtype
        statement = Statement(next(self.names), tuple(shape), dtype, op, names, attrs)
        self.scopes[0 if op in ("input", "variable") else -1].append(statement)
        return statement

    def watch(self, x, route="plain"):
        """Make `x` an output, unless it is in a body."""
        if len(self.scopes) == 1:
            self.outputs.append(Output(x.name, route))
        return x

    def source(self, shape, dtype, op=None, **fixed):
        rng = self.rng
        op = op or rng.choice(["input", "input", "input", "variable", "variable", "constant"])
        kind = rng.choice(["normal", "normal", "normal", "positive", "whole", "wide", "close"])
        attrs = {
            "kind": kind,
            "extremes": rng.choice([0, self.extremes]),
            "seed": rng.randrange(999),
        }
        if op == "variable" and self.replicas > 1 and self.chance(0.5):
            attrs["group"] = self.group()
        return self.emit(op, shape=shape, dtype=dtype, **attrs | fixed)

    def number(self, x, value=None):
        if value is None:
            value = self.rng.choice(_FRACTIONS if x.dtype in FLOATS else _WHOLE)
        shape = x.shape if self.chance(0.1) else ()
        return self.emit("constant", shape=shape, dtype=x.dtype, value=value)

    def partner(self, x):
        """Return a tensor, old or new, that broadcasts to `x`."""
        shape = x.shape
        if self.chance(0.4):
            shape = tuple(self.rng.choice([1, n]) for n in shape)[self.rng.randint(0, 1) :]
        return self.like(shape, x.dtype)

    def like(self, shape, dtype):
        old = [t for scope in self.scopes for t in scope if (t.shape, t.dtype) == (shape, dtype)]
        return self.rng.choice(old) if old and self.chance(0.4) else self.source(shape, dtype)

    def converted(self, x, dtype):
        return self.emit("cast", x, dtype=dtype, source=x.dtype, to=dtype)

    def reshaped(self, x, shape):
        return x if x.shape == tuple(shape) else self.emit("reshape", x, shape=shape)

    def mostly_tame(self, shape, dtype):
        """Return an operand for a long sum, where an extreme value leaves little to check."""
        if self.chance(0.2):
            return self.like(shape, dtype)
        return self.source(shape, dtype, kind="normal", extremes=self.rng.choice([0, 0, 0, 0, 2]))

    def perhaps_fresh(self, x, shape):
        """Return `x`, or end its chain and start another with a tensor of `shape`."""
        if len(self.scopes) > 1 or self.chance(0.5):
            return x
        return self.mostly_tame(shape, self.watch(x).dtype)

    def fitted(self, x, shape):
        """Return a tensor of `shape` that is made of the elements of `x`."""
        if (count := math.prod(shape)) != math.prod(x.shape):
            x = self.emit("gather", self.with_rank(x, 1), shape=(count,), axis=0, count=count)
        return self.reshaped(x, shape)

    def with_rank(self, x, rank):
        shape = list(x.shape[-rank:])
        shape[:1] = [math.prod(x.shape) // math.prod(shape[1:])]
        while len(shape) < rank:
            factor = self.rng.choice([n for n in range(1, 33) if shape[0] % n == 0])
            shape[:1] = [factor, shape[0] // factor]
        return self.reshaped(x, shape)

    def chain(self, x, length, steps=None):
        steps = steps or self.steps
        while length:
            (step,) = self.rng.choices(list(steps), list(steps.values()))
            if result := step(self, x):  # A step gives None if it does not apply.
                x, length = result, length - 1
        return x
