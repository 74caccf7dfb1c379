"""Makes a program from a seed: chains of steps, each of which takes the result of the last."""

import ast
import itertools
import math
import random

import numpy as np

from tests.random_programs.arithmetic.bounds import FLOATS
from tests.random_programs.arithmetic.operations import OPERATIONS
from tests.random_programs.arithmetic.program import Output, Program, Statement

_MOST_ELEMENTS = 100_000
_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")
_FRACTIONS = (0.0, -0.0, 1, -1, 2, 0.5, 3, 41, 0.3, -0.1, 1e-3, 1e-5, 1e-8, 256, 12288, 6e4, 1e30)
_WHOLE = (0, 1, -1, 2, 3, 4, 7, 16, 100, 127, 128, 255)

# What a simplifier likes to rewrite. `x` is the chain, `y` and `z` are any other operands, `s` and
# `t` have one element, and `c` and `d` are constants.
_FOR_NUMBERS = """
    x + y; y + x; x - y; y - x; x * y; y * x; x / y; y / x; x + c; c - x; x * c; x / c; c / x
    x * 0; 0 * x; x + 0; 0 - x; x - 0; x * 1; x / 1; x * -1; 0 / x; x - x; x / x; x * x; x + x
    (x + y) - x; (x - y) + y; (x + c) - c; (c - x) + d; (x + c) + (y + d); (x + s) + t; x + -y
    x * c * d; x * s * t; x * s * y; (x * c) * (y * d); x * y / y; x / y * y; x / c / d; x / s
    x / y / z; x / (y / z); (x / y) / (z / x); x * c + y * c; x * y + x * z; x / c + y / c
    x * y + z; z - x * y; x * y - y * x; x + s * c; -x * -y; -(-x); -(x - y); abs(x * x); abs(-x)
    maximum(x, y); minimum(y, x); maximum(x, c); minimum(maximum(x, c), d); maximum(x, x)
    maximum(maximum(x, c), d); maximum(minimum(x, s), t); relu(x); relu(-x); clip(x); abs(x)
    where(x > y, x, y); where(x > y, y, x); where(c > x, c, x); where(x == x, x, c); sign(x) * x
    where(x == y, y, x); where(x + c > d, x, y); where(x * c > 0, x, -x); where(x - y == 0, z, x)
    where(0 > abs(x), y, x); where(0 > x * x, y, x); where(y > z, x, 0) + where(y > z, 0, x)
    where(y > z, x * c, x); x * where(y > z, 1, 0); x + where(y > z, c, 0); x / where(y > z, c, d)
"""
_FOR_FLOATS = """
    exp(x); log(x); sqrt(x); rsqrt(x); tanh(x); sigmoid(x); gelu(x); swish(x); floor(x / c)
    exp(x) * exp(y); exp(x) / exp(y); y / exp(x); log(exp(x)); exp(log(x)); log(1 + x); exp(x) - 1
    1 / sqrt(x); y / sqrt(x); y / rsqrt(x); sqrt(x * x); sqrt(x) * sqrt(x); rsqrt(x) * rsqrt(x)
    log(sqrt(x)); log(rsqrt(x)); rsqrt(1 / x); 1 / (1 / x); abs(sqrt(x)); abs(exp(x))
    log(1 - x + c); x * sigmoid(x); tanh(x / c) * c; exp(x - maximum(x, y)); exp(-abs(x))
    1 / (1 + exp(-x)); where(isnan(x), c, x); sqrt(abs(x)); log(abs(x) + c); x * rsqrt(y * y + c)
"""
_OPERATORS = {
    "Add": "add",
    "Sub": "sub",
    "Mult": "mul",
    "Div": "div",
    "Gt": "greater",
    "Eq": "equal",
}


def _formulas(text):
    return [formula.strip() for line in text.strip().splitlines() for formula in line.split(";")]


def _parsed(formula):
    return ast.parse(formula, mode="eval").body


def generate(seed):
    return _Generator(seed).program()


def every_formula(seed, dtype, shape):
    """Return a program that applies each formula once, to arrays full of extreme values."""
    generator = _Generator(seed)
    generator.replicas, generator.extremes, outputs = 1, _MOST_ELEMENTS, []
    attrs = {"kind": "normal", "extremes": _MOST_ELEMENTS}
    x, y, z = (generator.emit("input", shape=shape, dtype=dtype, **attrs, seed=i) for i in range(3))
    for formula in _formulas(_FOR_NUMBERS) + _formulas(_FOR_FLOATS) * (dtype in FLOATS):
        result = generator.expression(_parsed(formula), {"x": x, "y": y, "z": z})
        outputs.append(Output(result.name))
    return Program(1, 1, tuple(generator.scopes[0]), tuple(outputs))


class _Generator:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.replicas = rng.choice([1, 1, 1, 1, 2, 2, 3, 4, 4, 6, 8])
        self.extremes = rng.choice([0, 0, 1, 3, 60, 1000])
        self.limit = min(_MOST_ELEMENTS, 2 * _MOST_ELEMENTS // self.replicas)
        self.names = (f"t{number}" for number in itertools.count())
        # The main graph, then the bodies that are being made.
        self.scopes = [[]]
        self.needs_gradient = False

    def program(self):
        rng, outputs = self.rng, []
        for _ in range(rng.randint(2, 4)):
            if self.scopes[0] and self.chance(0.3):
                x = rng.choice([t for t in self.scopes[0] if t.dtype != "bool"])
            else:
                x = self.source(self.shape(), self.dtype())
            outputs.append(Output(self.chain(x, rng.randint(1, 5)).name))
        share = rng.choice([0, 0.1, 0.3])
        for t in self.scopes[0]:
            if t.operands and t.dtype != "bool" and self.chance(share):
                routes = rng.sample(["plain", "negated", "transposed"], rng.randint(1, 2))
                outputs += [Output(t.name, route) for route in routes]
        devices = rng.choice([1, *self.divisors(self.replicas)])
        return Program(self.replicas, devices, tuple(self.scopes[0]), tuple(outputs))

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

    def source(self, shape, dtype, op=None):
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
        return self.emit(op, shape=shape, dtype=dtype, **attrs)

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

    def with_rank(self, x, rank):
        shape = list(x.shape[-rank:])
        shape[:1] = [math.prod(x.shape) // math.prod(shape[1:])]
        while len(shape) < rank:
            factor = self.rng.choice([n for n in range(1, 33) if shape[0] % n == 0])
            shape[:1] = [factor, shape[0] // factor]
        return self.reshaped(x, shape)

    # Steps

    def chain(self, x, length):
        weights = {self.formula: 10, self.cast: 2, self.mask: 1, self.reduction: 3, self.move: 3}
        weights |= {self.matmul: 2, self.pool: 1, self.scaled_add: 0.5, self.cumsum: 0.3}
        if self.replicas > 1:
            weights[self.collective] = 3
        if len(self.scopes) < 3:
            weights |= {self.call: 0.7, self.repeat: 1, self.gradient: 3}
        while length:
            (step,) = self.rng.choices(list(weights), list(weights.values()))
            if result := step(x):  # A step gives None if it does not apply.
                x, length = result, length - 1
        return x

    def formula(self, x):
        text = _FOR_FLOATS if x.dtype in FLOATS and self.chance(0.3) else _FOR_NUMBERS
        formula = self.rng.choice(_formulas(text))
        if self.needs_gradient and ("sign" in formula or "floor" in formula):
            return None
        return self.expression(_parsed(formula), {"x": x})

    def expression(self, node, known):
        x = known["x"]
        match node:
            case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
                return self.number(x, ast.literal_eval(node))
            case ast.Name(id=name):
                if name not in known:
                    makers = {
                        "c": self.number,
                        "d": self.number,
                        "y": self.partner,
                        "z": self.partner,
                    }
                    known[name] = makers.get(name, lambda x: self.source((), x.dtype))(x)
                return known[name]
            case ast.UnaryOp():
                op, operands = "negate", [node.operand]
            case ast.BinOp():
                op, operands = _OPERATORS[type(node.op).__name__], [node.left, node.right]
            case ast.Compare():
                op, operands = (
                    _OPERATORS[type(node.ops[0]).__name__],
                    [node.left, *node.comparators],
                )
            case ast.Call():
                op, operands = node.func.id, node.args
        dtype = "bool" if op in ("greater", "equal", "isnan") else None
        return self.emit(op, *(self.expression(each, known) for each in operands), dtype=dtype)

    def cast(self, x):
        y = x
        for _ in range(self.rng.choice([1, 1, 2])):
            y = self.converted(y, self.dtype())
        if self.chance(0.6):
            y = self.converted(y, x.dtype)
            return self.emit("sub", x, y) if self.chance(0.4) else y
        return y

    def mask(self, x):
        y = self.partner(x)
        mask = (
            self.converted(y, "bool")
            if self.chance(0.3)
            else self.emit("greater", x, y, dtype="bool")
        )
        if self.chance(0.3):
            mask = self.converted(mask, self.dtype())
        return self.emit("mul", *self.rng.sample([x, self.converted(mask, x.dtype)], 2))

    def scaled_add(self, x):
        if x.dtype in FLOATS:
            factors = tuple(self.rng.choices([1.0, 0.9, -1e-3, 3.0], k=2))
            return self.emit("scaled_add", x, self.like(x.shape, x.dtype), factors=factors)

    def reduction(self, x):
        rng, rank = self.rng, len(x.shape)
        op = rng.choice(["sum", "sum", "mean", "sumsquare", "max", "min", "has_its_max", "softmax"])
        if not rank or (op in ("mean", "softmax") and x.dtype not in FLOATS):
            return None
        if op == "softmax":
            return self.emit(op, x, axes=tuple(range(rng.randrange(rank), rank)))
        if self.needs_gradient and not OPERATIONS[op].gradients:
            return None
        axes = tuple(sorted(rng.sample(range(rank), rng.choice([1, rng.randint(1, rank)]))))
        kept = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
        y = self.emit(op, x, shape=kept, axes=axes)
        if self.chance(0.4):
            return self.emit(rng.choice(["sub", "div", "mul"]), x, y)
        return self.reshaped(y, [n for axis, n in enumerate(x.shape) if axis not in axes])

    def cumsum(self, x):
        if x.shape:
            return self.emit("cumsum", x, axis=self.rng.randrange(len(x.shape)))

    def move(self, x):
        rng, rank = self.rng, len(x.shape)
        op = rng.choice(["reshape", "transpose", "slice", "pad", "gather", "concat", "broadcast"])
        room = self.limit // math.prod(x.shape)
        if op == "broadcast" and room > 1:
            # An op that changes no value but broadcasts, so that a reduction may follow that.
            shape = (rng.randint(2, min(room, 70)), *[1] * rank)
            always = self.emit("constant", shape=shape, dtype="bool", value=True)
            return self.emit("where", always, x, x)
        if op in ("reshape", "broadcast") or not rank:
            return self.with_rank(x, rng.choice([n for n in range(1, 5) if n != rank]))
        if op == "transpose":
            order = tuple(rng.sample(range(rank), rank))
            return self.emit(op, x, shape=[x.shape[axis] for axis in order], permutation=order)
        axis = rng.randrange(rank)
        length = x.shape[axis]

        def resized(n):
            return (*x.shape[:axis], n, *x.shape[axis + 1 :])

        if op == "slice":
            start, step = rng.randint(0, length // 2), rng.randint(1, 2)
            shape = resized(len(range(start, length, step)))
            return self.emit(op, x, shape=shape, axis=axis, start=start, step=step)
        if op == "gather":
            count = rng.randint(1, length * max(1, min(room, 4)))
            return self.emit(op, x, shape=resized(count), axis=axis, count=count)
        if room < 2:
            return None
        if op == "pad":
            widths = tuple((1, 2) if i == axis else (0, 0) for i in range(rank))
            return self.emit(op, x, shape=resized(length + 3), pad_width=widths)
        pair = rng.sample([x, self.like(x.shape, x.dtype)], 2)
        return self.emit(op, *pair, shape=resized(2 * length), axis=axis)

    def matmul(self, x):
        rng = self.rng
        x = self.with_rank(x, 2) if len(x.shape) < 2 else x
        *stack, rows, columns = x.shape
        is_left = self.chance(0.6)
        depth, free = (columns, rows) if is_left else (rows, columns)
        most = max(1, self.limit // (math.prod(stack) * max(depth, free)))
        n = min(most, rng.choice([1, 2, 3, 8, 17, 64, 200]))
        shape = (*rng.choice([(), stack]), *((depth, n) if is_left else (n, depth)))
        if self.chance(0.3):
            order = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
            other = self.like(tuple(shape[axis] for axis in order), x.dtype)
            other = self.emit("transpose", other, shape=shape, permutation=order)
        else:
            other = self.like(shape, x.dtype)
        operands, shape = ((x, other), (rows, n)) if is_left else ((other, x), (n, columns))
        return self.perhaps_all_reduced(self.emit("matmul", *operands, shape=(*stack, *shape)))

    def pool(self, x):
        rng = self.rng
        op = (
            rng.choice(["max_pool", "max_pool", "average_pool"])
            if x.dtype in FLOATS
            else "max_pool"
        )
        x = self.with_rank(x, 4)
        lengths = x.shape[2:]
        kernel = tuple(min(n, rng.choice([2, 2, 3, 4])) for n in lengths)
        stride = tuple(rng.choice([1, 2, k]) for k in kernel)
        padding = tuple(rng.choice([0, 0, k // 2]) for k in kernel)
        steps = [
            (n + 2 * p - k) // s + 1
            for n, p, k, s in zip(lengths, padding, kernel, stride, strict=True)
        ]
        shape = (*x.shape[:2], *steps)
        return self.emit(op, x, shape=shape, kernel_size=kernel, stride=stride, padding=padding * 2)

    def collective(self, x):
        group, size = self.group(), math.prod(x.shape)
        reductions = (
            ["add", "add"] + ["mean"] * (x.dtype in FLOATS) + ["max"] * (not self.needs_gradient)
        )
        attrs = {"reduction": self.rng.choice(reductions), "group": group}
        if self.chance(0.2) and size * group.count(0) <= self.limit:
            return self.emit("all_gather", x, shape=(group.count(0), *x.shape), group=group)
        if self.chance(0.2) and not self.needs_gradient:
            return self.emit("reduce_scatter", x, shape=(-(-size // group.count(0)),), **attrs)
        return self.emit("all_reduce", x, **attrs)

    def perhaps_all_reduced(self, x):
        """A sum over replicas may join the product before it, so it often follows one."""
        if self.replicas == 1 or self.chance(0.5):
            return x
        return self.collective((self.chance(0.5) and self.formula(x)) or x)

    def block(self, op, x, **attrs):
        statement = Statement(next(self.names), x.shape, x.dtype, op, (x.name,), attrs)
        parameter = x._replace(name=statement.parameter)
        self.scopes.append([parameter])
        y = self.chain(parameter, self.rng.randint(1, 3))
        if y is parameter:
            y = self.emit("negate", y)
        if op == "repeat":
            y = y if y.dtype == x.dtype else self.converted(y, x.dtype)
            if y.shape != x.shape:
                total = self.emit("sum", self.with_rank(y, 1), shape=(1,), axes=(0,))
                y = self.emit("add", parameter, self.reshaped(total, ()))
        statement = statement._replace(body=tuple(self.scopes.pop()[1:]))
        if op != "gradient":
            statement = statement._replace(shape=y.shape, dtype=y.dtype)
        elif self.chance(0.7):
            if self.chance(0.3):
                passed_back = self.emit("constant", shape=y.shape, dtype=y.dtype, value=1)
            else:
                passed_back = self.like(y.shape, y.dtype)
            statement = statement._replace(operands=(x.name, passed_back.name))
        self.scopes[-1].append(statement)
        return statement

    def call(self, x):
        return self.block("call", x)

    def repeat(self, x):
        return self.block("repeat", x, count=self.rng.randint(1, 3))

    def gradient(self, x):
        if x.dtype in FLOATS and not self.needs_gradient:
            self.needs_gradient = True
            grad = self.block("gradient", x)
            self.needs_gradient = False
            return self.perhaps_all_reduced(grad)
