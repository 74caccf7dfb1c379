"""Checking that every instance has built the same program.

A program is described as a list of facts, and the instances compare a digest of it. Only if those
differ do the lists travel, to find the first fact that does. Names of graphs and tensors, files and
line numbers are shown but not compared, because they change no value.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jaxlib

from popxl._base.instance import this_instance
from popxl._base.version import __version__
from popxl.core.call_graph import callees_first
from popxl.core.display import listing
from popxl.core.ir import Buffer, Kind, Node, Program, Slot, Value
from popxl.lowering.pipeline import Lowered
from popxl.runtime.distributed import job
from popxl.runtime.distributed.links import JobError

_OPTIONS = (
    "enableStochasticRounding",
    "groupNormStridedChannelGrouping",
    "throwIfLog2ScaleTensorNotInRange",
)


class _Fact(NamedTuple):
    """What an error shows of one part of a program, and what is compared."""

    text: str
    digest: str


def require_same_program(program: Program, roots: Mapping[str | None, Lowered]) -> None:
    """Raise `JobError` in every instance, unless all have this program. One alone always has."""
    if program.replicas == program.local_replicas:
        return
    facts = list(_Describer().facts(program, roots))
    digests = job.exchange("compare its program", _digest([fact.digest for fact in facts]))
    other = next((rank for rank, each in enumerate(digests) if each != digests[0]), None)
    if other is None:
        return
    is_compared = this_instance().rank in (0, other)
    lists = job.exchange("show its program", facts if is_compared else None)
    pairs = itertools.zip_longest(lists[0], lists[other], fillvalue=("nothing more", ""))
    ours, theirs = next((a[0], b[0]) for a, b in pairs if a[1] != b[1])
    raise JobError(
        f"The instances have different programs. This is the first part that differs:\n"
        f"  instance 0: {ours}\n"
        f"  instance {other}: {theirs}{', with other operands or content' * (ours == theirs)}\n"
        "All must build the same Ir. Give a value that depends on the instance through a stream, "
        "or through a variable with a `replica_grouping`."
    )


class _Describer:
    """Graphs, tensors and buffers count by their order of appearance."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}

    def facts(self, program: Program, roots: Mapping[str | None, Lowered]) -> Iterator[_Fact]:
        yield _stated(f"popxl {__version__}, jax {jax.__version__}, jaxlib {jaxlib.__version__}")
        for name in _OPTIONS:
            yield _stated(f"the option {name}={getattr(program.options, name)}")
        for lowered in roots.values():
            yield _stated(f"the placement {lowered.placement}")
            yield _stated(f"check_nans={lowered.floats.is_checked}")
            yield _stated(f"float16_overflow={'saturate' if lowered.floats.saturates else 'inf'}")
            yield _stated(f"{lowered.root}, with {lowered.transfers} host transfers")
        for weight in program.weights.values():
            value, location = weight.value, weight.location
            storage, offset = location if isinstance(location, Slot) else (location, None)
            groups = f", in the groups {weight.assignment}" * bool(weight.assignment)
            text = f"the variable {value}{groups}"
            layout = weight.all_replicas, weight.pieces, self._typed(storage), offset
            yield _Fact(text, _digest(text, self._typed(value), layout))
        for body in callees_first(*(lowered.root for lowered in roots.values())):
            signature = [self._typed(value) for value in body.inputs]
            for node in body.nodes:
                yield from self._constants(node.inputs, f"of {node}")
                yield self._node(node)
            yield from self._constants(body.outputs, f"that {body} returns")
            signature += self._numbered([body, *body.outputs])
            yield _Fact(f"the inputs and outputs of {body}", _digest(signature))

    def _constants(self, values: Iterable[Value], where: str) -> Iterator[_Fact]:
        for value in values:
            if value.kind is Kind.CONSTANT and value not in self._numbers:
                assert value.data is not None
                content = hashlib.sha256(value.data.reshape(-1).view("u1").data).hexdigest()
                shown = f"{listing.type_text(value)} {listing.content_text(value)}".rstrip()
                yield _Fact(f"the constant {shown} {where}", _digest(self._typed(value), content))

    def _node(self, node: Node) -> _Fact:
        attrs = {
            name: self._typed(item) if isinstance(item, Value | Buffer) else item
            for name, item in node.attrs.items()
        }
        values = [self._typed(value) for value in (*node.inputs, *node.outputs)]
        site = self._numbered(node.callees), sorted(node.by_ref)
        shown = [*map(listing.type_text, node.inputs), *listing.attribute_texts(node.attrs.items())]
        text = f"{node.name}({', '.join(shown)}) at {node.origin}"
        return _Fact(text, _digest(node.op, node.mode.name, attrs, values, site))

    def _typed(self, item: Value | Buffer) -> object:
        extra = item.entries if isinstance(item, Buffer) else item.kind.name
        return *self._numbered([item]), item.shape, item.dtype.name, item.meta_shape, extra

    def _numbered(self, items: Iterable[object]) -> list[int]:
        return [self._numbers.setdefault(item, len(self._numbers)) for item in items]


def _stated(text: str) -> _Fact:
    return _Fact(text, _digest(text))


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode(errors="backslashreplace")).hexdigest()[:32]
