"""An arithmetic program as plain data, its listing, and the arrays that it starts from."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.random_programs.arithmetic.bounds import FLOATS, native

SOURCES = ("input", "variable", "constant")


class Statement(NamedTuple):
    """Defines the tensor `name`. The op is a source, a row of `OPERATIONS`, or has a body.

    A body knows the first operand as `parameter`, may read all that is defined before it, and gives
    its last tensor. `call` runs it once, and `repeat` runs it `count` times on its own result.
    `gradient` differentiates it. What is passed back is the second operand, or else the result.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    op: str
    operands: tuple[str, ...]
    attrs: dict
    body: tuple["Statement", ...] = ()

    @property
    def parameter(self):
        return f"{self.name}_in"

    def lines(self):
        arguments = [*self.operands, *(f"{key}={value!r}" for key, value in self.attrs.items())]
        yield f"{self.name}: {self.dtype}{list(self.shape)} = {self.op}({', '.join(arguments)})"
        for statement in self.body:
            yield from (f"    {line}" for line in statement.lines())


class Output(NamedTuple):
    """A tensor that the host sees. Each `route` makes another kernel read it, and loses no bits."""

    name: str
    route: str = "plain"  # Or "negated", or "transposed".


class Program(NamedTuple):
    replicas: int
    devices: int
    statements: tuple[Statement, ...]
    outputs: tuple[Output, ...]

    def __str__(self):
        lines = [line for statement in self.statements for line in statement.lines()]
        lines += [f"output {name}, {route}" for name, route in self.outputs]
        return "\n".join([f"{self.replicas} replica(s) on {self.devices} device(s)", *lines])


def walk(statements):
    for statement in statements:
        yield from walk(statement.body)
        yield statement


def _floats(rng, kind, shape, info):
    if kind == "whole":
        return rng.integers(-4, 5, shape)
    if kind == "positive":
        return rng.uniform(0.01, 4, shape)
    if kind == "close":
        return 1 + rng.integers(-8, 9, shape) * float(info.eps)
    scale = 2 ** rng.uniform(info.minexp, info.maxexp - 2, shape) if kind == "wide" else 1
    return rng.standard_normal(shape) * scale


def data_of(source, replicas):
    """Return the arrays of a source: one for each replica, for each group, or for all."""
    attrs, dtype = source.attrs, native(source.dtype)
    count = replicas if source.op == "input" else max(attrs.get("group", [0])) + 1
    shape = (count, *source.shape)
    if "value" in attrs:
        return np.full(shape, attrs["value"]).astype(dtype)
    rng = np.random.default_rng(attrs["seed"])
    if source.dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        data = _floats(rng, attrs["kind"], shape, info).astype(float)
        extremes = [0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
        extremes = np.outer([1, -1], np.array(extremes, float)).ravel()
    elif source.dtype == "bool":
        return rng.random(shape) < 0.5
    else:
        info = np.iinfo(dtype)
        limits = (info.min, info.max) if attrs["kind"] in ("wide", "normal") else (-4, 9)
        data, extremes = rng.integers(*limits, shape), [0, -1, info.min, info.max]
    places = rng.integers(data.size, size=min(attrs["extremes"], -(-data.size // 4)))
    data.flat[places] = rng.choice(extremes, len(places))
    return data.astype(dtype)
