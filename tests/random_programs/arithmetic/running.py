"""Builds a program with popxl, and runs it."""

import numpy as np

import popxl
from popxl import ops
from tests.programs import load, store
from tests.random_programs.arithmetic.data import data_of
from tests.random_programs.arithmetic.operations import OPERATIONS, UPDATES
from tests.random_programs.arithmetic.program import SOURCES, names_read

# How a tensor is sent to the host, and how the host undoes that.
_ROUTES = {
    "plain": (lambda t: t, lambda array: array),
    "state": (lambda t: t, lambda array: array),
    "negated": (ops.negate, np.negative),
    "transposed": (ops.transpose, lambda array: np.moveaxis(array.T, -1, 0)),
}


def run(program):
    """Return the outputs of `program`, each with the replicas as its first axis."""
    ir, inputs, tensors, carriers = popxl.Ir(program.replicas), {}, {}, {}
    states = {name for name, route in program.outputs if route == "state"}
    with ir.main_graph, popxl.in_sequence():
        for statement, expendable in _with_expendable(program.statements, kept=states):
            if statement.op == "input":
                data = data_of(statement, program.replicas)
                stream, t = load(data[0, ...])
                inputs[stream] = data if program.replicas > 1 else data[0, ...]
            elif statement.op == "variable":
                t = _variable(statement, "all_replicas" if states else None)
            else:
                t = _build(statement, tensors, expendable)
            tensors[statement.name] = t
            for output in dict.fromkeys(o for o in program.outputs if o.name == statement.name):
                is_state = output.route == "state" and t in ir.main_graph.variables
                carriers[output] = t if is_state else store(_ROUTES[output.route][0](t))
    with popxl.Session(ir, "cpu", placement=program.devices) as session:
        arrays = session.run({stream: inputs[stream] for stream in session.expected_inputs()})
        arrays |= session.get_tensors_data(t for t in carriers.values() if t not in arrays)
    return [
        _ROUTES[output.route][1](arrays[carrier].reshape(program.replicas, *carrier.shape))
        for output in program.outputs
        for carrier in [carriers[output]]
    ]


def _with_expendable(statements, own=(), kept=()):
    """Yield each statement, with the tensors of its graph that it is free to overwrite."""
    own = {*own, *(s.name for s in statements if s.op != "constant")} - set(kept)
    for i, statement in enumerate(statements):
        later = (*statement.body, *statement.otherwise, *statements[i + 1 :])
        yield statement, own.difference(names_read(later))


def _variable(source, retrieval_mode):
    data, dtype, grouping = data_of(source, 1), getattr(popxl, source.dtype), None
    if len(data) > 1:
        grouping = popxl.gir().replica_grouping_from_assignments(source.attrs["group"])
    else:
        data = data[0, ...]
    return popxl.variable(data, dtype, replica_grouping=grouping, retrieval_mode=retrieval_mode)


def _build(statement, tensors, expendable):
    if statement.op in SOURCES:
        return popxl.constant(data_of(statement, 1)[0, ...], getattr(popxl, statement.dtype))
    operands = [tensors[name] for name in statement.operands]
    overwrites = statement.op in UPDATES or statement.attrs.get("by_ref")
    if overwrites and statement.operands[0] not in expendable:
        operands[0] = ops.identity(operands[0])
    if statement.body:
        result = _build_site(statement, tensors, *operands)
    else:
        result = OPERATIONS[statement.op].build(*operands, **statement.attrs)
    # Reading the target, and not the alias that is returned, shows that it was written.
    return operands[0] if overwrites else result


def _graph(site, body, tensors, argument):
    """Return a graph for one body of `site`, and its arguments."""
    outer = [name for name in dict.fromkeys(names_read(body)) if name in tensors]
    graph, by_ref = popxl.gir().create_empty_graph(), site.attrs.get("by_ref", False)
    with graph, popxl.in_sequence():
        result = parameter = popxl.graph_input(argument.shape, argument.dtype, by_ref=by_ref)
        known = {
            name: popxl.graph_input(tensors[name].shape, tensors[name].dtype) for name in outer
        }
        known[site.parameter] = parameter
        for statement, expendable in _with_expendable(body, own=[site.parameter]):
            result = known[statement.name] = _build(statement, known, expendable)
        if not by_ref:
            popxl.graph_output(result)
        elif result is not parameter:
            ops.var_updates.copy_var_update_(parameter, result)
    return graph, [argument, *(tensors[name] for name in outer)]


def _build_site(statement, tensors, argument, second=None):
    graph, arguments = _graph(statement, statement.body, tensors, argument)
    if statement.op == "conditional":
        other, others = _graph(statement, statement.otherwise, tensors, argument)
        results = ops.conditional(second, graph, other, arguments, others, allow_by_ref=True)
    elif statement.op == "repeat":
        results = ops.repeat(graph, statement.attrs["count"], *arguments)
    elif statement.op == "call":
        results = ops.call(graph, *arguments)
    else:
        site = ops.call_with_info(graph, *arguments)
        info = popxl.transforms.autodiff(graph, graph.outputs[:1], graph.inputs[:1])
        grad = site.outputs[0] if second is None else second
        results = ops.call(info.graph, grad, inputs_dict=info.inputs_dict(site))
    return results[0] if results else None
