"""Runs a program with popxl, and says what is wrong with the results."""

import collections
import traceback
from typing import NamedTuple

import numpy as np

import popxl
from popxl import ops
from tests.programs import load, store
from tests.random_programs.arithmetic.operations import OPERATIONS
from tests.random_programs.arithmetic.oracle import Mismatch, compare
from tests.random_programs.arithmetic.program import data_of, walk

# How a tensor is sent to the host, and how the host undoes that.
_ROUTES = {
    "plain": (lambda t: t, lambda array: array),
    "negated": (ops.negate, np.negative),
    "transposed": (ops.transpose, lambda array: np.moveaxis(array.T, -1, 0)),
}


class Verdict(NamedTuple):
    """`failure` names the kind of what went wrong, and is empty if nothing did."""

    failure: str
    message: str = ""
    counts: collections.Counter | None = None


def check(program):
    try:
        with np.errstate(all="ignore"):
            return Verdict("", counts=compare(program, run(program)))
    except Mismatch as mismatch:
        return Verdict("wrong value", str(mismatch))
    except Exception as error:
        return Verdict(type(error).__name__, traceback.format_exc(-3))


def run(program):
    """Return the outputs of `program`, each with the replicas as its first axis."""
    ir, inputs, tensors = popxl.Ir(program.replicas), {}, {}
    with ir.main_graph:
        for statement in program.statements:
            if statement.op == "input":
                data = data_of(statement, program.replicas)
                stream, tensors[statement.name] = load(data[0, ...])
                inputs[stream] = data if program.replicas > 1 else data[0, ...]
            else:
                tensors[statement.name] = _build(statement, tensors)
        streams = [store(_ROUTES[route][0](tensors[name])) for name, route in program.outputs]
    with popxl.Session(ir, "cpu", placement=program.devices) as session:
        arrays = session.run({stream: inputs[stream] for stream in session.expected_inputs()})
    return [
        _ROUTES[output.route][1](arrays[stream].reshape(program.replicas, *stream.shape))
        for output, stream in zip(program.outputs, streams, strict=True)
    ]


def _build(statement, tensors):
    operands, attrs = [tensors[name] for name in statement.operands], statement.attrs
    if statement.op in OPERATIONS:
        return OPERATIONS[statement.op].build(*operands, **attrs)
    if statement.body:
        return _build_site(statement, tensors, *operands)
    data, dtype = data_of(statement, 1), getattr(popxl, statement.dtype)
    if len(data) > 1:
        grouping = popxl.gir().replica_grouping_from_assignments(attrs["group"])
        return popxl.variable(data, dtype, replica_grouping=grouping)
    return getattr(popxl, statement.op)(data[0, ...], dtype)


def _build_site(statement, tensors, argument, passed_back=None):
    read = dict.fromkeys(name for inner in walk(statement.body) for name in inner.operands)
    outer = [name for name in read if name in tensors]

    def body(*parameters):
        known = dict(zip([statement.parameter, *outer], parameters, strict=True))
        for inner in statement.body:
            known[inner.name] = _build(inner, known)
        return known[statement.body[-1].name]

    arguments = [argument, *(tensors[name] for name in outer)]
    graph = popxl.gir().create_graph(body, *(t.spec for t in arguments))
    if statement.op == "repeat":
        return ops.repeat(graph, statement.attrs["count"], *arguments)[0]
    site = ops.call_with_info(graph, *arguments)
    if statement.op == "call":
        return site.outputs[0]
    info = popxl.transforms.autodiff(graph, graph.outputs[:1], graph.inputs[:1])
    grad = site.outputs[0] if passed_back is None else passed_back
    return ops.call(info.graph, grad, inputs_dict=info.inputs_dict(site))[0]
