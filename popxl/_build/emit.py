"""The steps that every op function shares: checks, shape rule, naming, source line and hooks."""

from collections.abc import Iterable, Sequence
from typing import Any

from popxl.context import get_current_context
from popxl.core.ir import Body, Mode, Node, IpuTag, Value
from popxl.core.op import Op, Spec
from popxl.core.ipu_tags import check_operand_tags
from popxl.errors import PopartError
from popxl.tensor import Tensor, value_in

_DEFAULT_TAG = IpuTag()


def emit(op: Op, *operands: Tensor, name: str | None = None, **attrs: Any) -> Tensor:
    """Add `op` to the current graph and return its first result, in fresh storage.

    Attributes must be hashable and have a `repr` that says all about them: numbers, strings,
    dtypes, None, and tuples or frozen dataclasses of those.
    """
    return Tensor._of(add_op(op, operands, attrs, Mode.FRESH, name).outputs[0])


def emit_all(op: Op, *operands: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
    """Like `emit`, but return every result."""
    return tuple(map(Tensor._of, add_op(op, operands, attrs).outputs))


def emit_inplace(op: Op, *operands: Tensor, name: str | None = None, **attrs: Any) -> Tensor:
    """Like `emit`, but overwrite the first operand and return an alias of it."""
    return Tensor._of(add_op(op, operands, attrs, Mode.IN_PLACE, name).outputs[0])


def emit_view(op: Op, *operands: Tensor, **attrs: Any) -> Tensor:
    """Like `emit`, but the result shares its elements with the operands."""
    return Tensor._of(add_op(op, operands, attrs, Mode.VIEW).outputs[0])


def check_operands(**operands: object) -> None:
    """Raise unless each is a Tensor of the current graph. Call it before reading their shapes."""
    body = get_current_context().graph._body
    for name, t in operands.items():
        value_in(body, name, t)


def add_op(
    op: Op,
    operands: Sequence[Tensor],
    attrs: dict[str, Any],
    mode: Mode = Mode.FRESH,
    name: str | None = None,
    ipu_tags: Sequence[IpuTag] = (),
) -> Node:
    """Check the operands, apply the shape rule and add the node. `ipu_tags` moves its results."""
    context = get_current_context()
    body = context.graph._body
    inputs = tuple([value_in(body, op.operand_name(i), t) for i, t in enumerate(operands)])
    if body.program.has_ipu_tags:
        check_operand_tags(op, inputs)
    node = Node(op, inputs, attrs, context._origin(), mode)
    try:
        inferred = op.infer(*inputs, **attrs)
    except PopartError as error:
        raise type(error)(f"`{node.name}`: {error}") from None
    specs = inferred if isinstance(inferred, list) else [inferred]
    if mode is Mode.IN_PLACE:
        # A result that does not fit its target is an error only once a Session is made.
        specs = [Spec(inputs[0].shape, inputs[0].dtype, specs[0].meta_shape)]
    name = name or f"{op.name}_out"
    append(body, node, [(name, spec) for spec in specs], ipu_tags)
    return node


def append(
    body: Body,
    node: Node,
    results: Iterable[tuple[str, Spec | Value]],
    ipu_tags: Sequence[IpuTag] = (),
) -> None:
    """Append a node whose operands are checked, give it its named results, and run the hooks."""
    context = get_current_context()
    context._add_node(body, node)
    for name, spec in results:
        body.add_result(node, context._scoped(name), spec)
    for value, tag in zip(node.outputs, ipu_tags, strict=False):
        value.ipu_tag = tag
    if ipu_tags or node.origin.ipu_tag != _DEFAULT_TAG:
        body.program.has_ipu_tags = True
    if body.hooks:
        for hook in list(body.hooks.values()):
            hook(node)
