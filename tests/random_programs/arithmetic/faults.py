"""Mistakes that a compiler could make, planted in how ops are built, for the checks to notice."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import popxl
from popxl import ops
from tests.random_programs.arithmetic.operations import OPERATIONS


class Fault(NamedTuple):
    """`plant` takes pytest's `monkeypatch`. Only programs of `family` with `op` can show it."""

    family: str
    op: str
    plant: Callable


def _in_op(family, op, faulty):
    """`faulty` takes the right way to build `op`, and then its arguments."""
    return Fault(family, op, functools.partial(_rebuild, op=op, faulty=faulty))


def _rebuild(monkeypatch, op, faulty):
    row = OPERATIONS[op]
    monkeypatch.setitem(OPERATIONS, op, row._replace(build=functools.partial(faulty, row.build)))


def _with_every_value(build, q, k, v, *mask, **attrs):
    return build(q, k, v, *mask, **attrs) + ops.sum(v * 0)


def _with_the_gradient_of_every_key(build, q, k, v, *mask, **attrs):
    """The result is right, but 0 times each key is added to the gradient of the queries."""
    never = popxl.constant(False, popxl.bool)
    return build(ops.where(never, q * ops.sum(k), q), k, v, *mask, **attrs)


def _not_cleaned(build, *operands, **attrs):
    return build(*operands, **attrs | {"cleans": False})


def _padded_at_the_other_end(build, x, w, *, padding, **attrs):
    middle = len(padding) // 2
    return build(x, w, padding=padding[middle:] + padding[:middle], **attrs)


def _with_the_old_value(build, old, new, *step, **attrs):
    return build(old, new + ops.cast(old * 0, new.dtype), *step, **attrs)


def _in_32_bits(build, x, **attrs):
    narrow = {popxl.float64: popxl.float32, popxl.int64: popxl.int32}.get(x.dtype, x.dtype)
    return ops.cast(build(ops.cast(x, narrow), **attrs), x.dtype)


def _branch_together(monkeypatch):
    def conditional(cond, *arguments, right=ops.conditional, **attrs):
        return right(ops.collectives.replicated_all_reduce(cond, "or"), *arguments, **attrs)

    monkeypatch.setattr(ops, "conditional", conditional)


def _split_sums(monkeypatch):
    terms = {}

    def add(build, x, y):
        terms[total := build(x, y)] = x, y
        return total

    def all_reduce(build, total, **attrs):
        first, *others = (build(term, **attrs) for term in terms.get(total, [total]))
        return sum(others, first)

    _rebuild(monkeypatch, "add", add)
    _rebuild(monkeypatch, "all_reduce", all_reduce)


FAULTS = {
    "a hidden value reaches the result": _in_op("attention", "attention", _with_every_value),
    "a hidden key reaches a gradient": _in_op(
        "attention", "attention", _with_the_gradient_of_every_key
    ),
    "a row that `where` clears stays NaN": _in_op("attention", "written_attention", _not_cleaned),
    "the padding is at the wrong end": _in_op("convolutions", "conv", _padded_at_the_other_end),
    "all replicas take one branch": Fault("conditionals", "conditional", _branch_together),
    "a restart keeps an old NaN": _in_op("updates", "accumulate_mean_", _with_the_old_value),
    "a sum is narrowed": _in_op("sums", "sum", _in_32_bits),
    "an all-reduce is narrowed": _in_op("sums", "all_reduce", _in_32_bits),
    "an all-reduce is split over a difference": Fault("sums", "negate", _split_sums),
}
