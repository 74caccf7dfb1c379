"""The reverse sweep over a graph, and the gradient graphs of all that it calls."""

from collections.abc import Mapping, Sequence

from popxl.context import get_current_context
from popxl.core.builtins import CALL, CONDITIONAL
from popxl.core.ir import Body, Origin, Value
from popxl.errors import PopartError
from popxl.transforms.autodiff._builder import BodyBuilder
from popxl.transforms.autodiff._derivative import Connection, Derivative
from popxl.transforms.autodiff._edits import Edits, own_outputs
from popxl.transforms.autodiff._flow import Flow, Positions, first_writer
from popxl.transforms.autodiff._gradient_ops import copy
from popxl.transforms.autodiff._op_gradients import check_not_refused, gradient_terms
from popxl.transforms.autodiff._replay import Replayer
from popxl.transforms.autodiff._site_gradients import SiteGradient

_Demand = tuple[Body, Positions, Positions]


class Differentiator:
    """The state of one `autodiff`: each callee is differentiated once for all its sites.

    If it `is_strict`, it follows PopXL, and else JAX: a tensor that no gradient reaches gets zeros,
    and an op needs a gradient only if it depends on a required tensor.
    """

    def __init__(
        self, edits: Edits, supplied: Mapping[Body, Derivative], is_strict: bool = True
    ) -> None:
        self.flow, self.replayer = Flow(supplied), Replayer(edits)
        self.edits, self._supplied, self._is_strict = edits, supplied, is_strict
        self._origin = get_current_context()._origin()
        self._general: dict[Body, Derivative | None] = {}
        self._not_general: set[Body] = set()
        self._for_calls: dict[_Demand, Derivative] = {}
        self._exact: dict[_Demand, Derivative] = {}

    def callable_derivative(
        self, body: Body, provided: Sequence[Value], required: Sequence[Value], may_grow: bool
    ) -> Derivative:
        """Return a derivative that takes only inputs and outputs of `body`, besides gradients.

        To that end `body` gains outputs, unless it may not, is to be recomputed, or is a branch:
        both branches must return the same. The derivative then computes the other values again.
        """
        if (
            may_grow
            and not body.is_recomputed
            and not any(site.op is CONDITIONAL for _, site in body.sites)
        ):
            derivative = self._derive(body, provided, required, "bwd")
            self.edits.expose(body, derivative.saved)
            return derivative
        inner = self._derive(body, provided, required, "bwd_inner")
        builder, seeds = self._start(body, provided, "bwd")
        visible = {*body.inputs, *body.outputs}
        missing = [value for value in inner.saved if value not in visible]
        asked = {"recomputes": True} if body.is_recomputed else {}
        computed = self.replayer.recompute(builder, body, missing, body.inputs.__getitem__, **asked)
        found = dict(zip(missing, computed, strict=True))
        operands = [*seeds, *(found.get(value, value) for value in inner.saved)]
        outputs = builder.add_site(CALL, (inner.graph,), operands)
        derivative = _connect(builder, body, provided, required, outputs)
        self.edits.expose(body, derivative.saved)
        return derivative

    def general(self, callee: Body) -> Derivative | None:
        """Return the derivative of `callee` for all its outputs and inputs, if there is one."""

        def derive() -> Derivative | None:
            _check_flag(callee)
            outputs = list(dict.fromkeys(own_outputs(callee)))
            arrived = self.flow.upstream(callee, outputs)
            required = [value for value in callee.inputs if value in arrived]
            active = self.flow.downstream(callee, required)
            provided = [value for value in outputs if value in active]
            is_called = any(site.op is CALL for _, site in callee.sites)
            if not required:
                return None
            return self.callable_derivative(callee, provided, required, may_grow=is_called)

        if callee not in self._not_general:
            try:
                with self.edits.all_or_nothing():
                    return self.edits.remember(self._general, callee, derive)
            except PopartError:
                # If a gradient that is needed meets the same obstacle, it is raised then.
                self._not_general.add(callee)
        return None

    def for_call(self, callee: Body, provided: Positions, required: Positions) -> Derivative:
        """Return a derivative for a call, with at least the given outputs and inputs."""

        def derive() -> Derivative:
            if callee in self._supplied:
                self.edits.expose(callee, self._supplied[callee].saved)
                return self._supplied[callee]
            outputs, inputs = _values(callee, provided, required)
            general = self.general(callee)
            if general and {*general.provided} >= {*outputs} and {*general.required} >= {*inputs}:
                return general
            _check_flag(callee)
            return self.callable_derivative(callee, outputs, inputs, may_grow=True)

        return self.edits.remember(self._for_calls, (callee, provided, required), derive)

    def exactly(self, callee: Body, provided: Positions, required: Positions) -> Derivative:
        """Return a derivative that leaves `callee` as it is, so may take any of its values."""

        def derive() -> Derivative:
            _check_flag(callee)
            return self._derive(callee, *_values(callee, provided, required), "bwd_inner")

        if callee in self._supplied:
            return self._supplied[callee]
        return self.edits.remember(self._exact, (callee, provided, required), derive)

    def has_entered(self, callee: Body) -> bool:
        """Whether a gradient has passed through `callee`."""
        return callee in {demand[0] for demand in [*self._for_calls, *self._exact]}

    def _derive(
        self, body: Body, provided: Sequence[Value], required: Sequence[Value], suffix: str
    ) -> Derivative:
        _check_no_writer(body)
        arrived, active = self.flow.upstream(body, provided), self.flow.downstream(body, required)
        if self._is_strict:
            _check_reached(body, required, arrived)
        builder, seeds = self._start(body, provided, suffix)
        grads: dict[Value, Value] = {}
        for value, seed in zip(provided, seeds, strict=True):
            if value in active:
                builder.origin = self._origin_of(value)
                builder.accumulate(grads, value, seed)

        for node in reversed(body.nodes):
            if arrived.isdisjoint(node.outputs):
                continue
            if self._is_strict or not active.isdisjoint(node.inputs):
                check_not_refused(node, arrived)
            if active.isdisjoint(node.inputs) or grads.keys().isdisjoint(node.outputs):
                continue
            builder.origin = node.origin
            if node.callees:
                terms = SiteGradient(self, builder, node, grads, active).terms()
            else:
                terms = list(gradient_terms(builder, node, grads, active))
            for value, term in terms:
                builder.accumulate(grads, value, term)

        outputs: list[Value] = []
        for value in required:
            # Storage of its own, which nothing else reads, so that an added writer is safe.
            builder.origin = self._origin_of(value)
            total = grads.get(value) or builder.zeros(value.spec)
            outputs += builder.add(copy, (total,), _gradient_name(value), spec=value.spec)
        return _connect(builder, body, provided, required, outputs)

    def _start(
        self, body: Body, provided: Sequence[Value], suffix: str
    ) -> tuple[BodyBuilder, list[Value]]:
        builder = BodyBuilder(self.edits, f"{body.name}_{suffix}", self._origin)
        return builder, [builder.body.add_input(_gradient_name(value), value) for value in provided]

    def _origin_of(self, value: Value) -> Origin:
        node = value.producer or value.first_consumer
        origin = node.origin if node else self._origin
        return origin._replace(ipu_tag=value.ipu_tag or origin.ipu_tag)


def _connect(
    builder: BodyBuilder,
    body: Body,
    provided: Sequence[Value],
    required: Sequence[Value],
    outputs: Sequence[Value],
) -> Derivative:
    """Finish a gradient graph. The forward tensors that it uses become inputs, sorted by id."""
    graph = builder.finish(outputs)
    saved = sorted(builder.captured, key=lambda value: value.name)
    graph.inputs[len(provided) :] = [builder.captured[value] for value in saved]
    inputs = [Connection(value, True) for value in provided]
    return Derivative(body, graph, inputs + [Connection(v, False) for v in saved], required)


def _values(body: Body, outputs: Positions, inputs: Positions) -> tuple[list[Value], list[Value]]:
    distinct_outputs = dict.fromkeys(body.outputs[i] for i in sorted(outputs))
    return list(distinct_outputs), [body.inputs[i] for i in sorted(inputs)]


def _gradient_name(value: Value) -> str:
    return f"Gradient___{value.name}"


def _check_no_writer(body: Body) -> None:
    if writer := first_writer(body):
        raise PopartError(
            f"The graph {body.name} contains a modifying op, so it cannot be differentiated: "
            f"{writer} may overwrite '{writer.written[0].name}'. Use ops that return a new tensor "
            "(`x = x + y` for `x += y`), and call other graphs by value."
        )


def _check_flag(callee: Body) -> None:
    if not callee.differentiable_as_callee:
        raise PopartError(
            f"The graph {callee.name} has been marked as unsafe to autodiff as part of another. "
            "Supply its gradient in `called_graphs_grad_info`."
        )


def _check_reached(body: Body, required: Sequence[Value], arrived: set[Value]) -> None:
    if unreached := [value for value in required if value not in arrived]:
        raise PopartError(
            f"No gradient reaches {', '.join(map(repr, unreached))} in {body}: it is unused, feeds "
            "no provided output, or is only detached or used as an index, label, seed or "
            "condition. List the tensors that need a gradient in `grads_required`."
        )
