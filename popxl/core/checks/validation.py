"""The errors that PopXL raises when a Session is made, rather than while graphs are built."""

from collections.abc import Sequence

from popxl import dtypes
from popxl.core.aliasing import Aliases
from popxl.core.builtins import REMOTE_LOAD, REMOTE_STORE
from popxl.core.ir import Body, Kind, Mode, Node, Program, Slot, Value, Weight
from popxl.errors import PopartError, PopxlError


def blame(node: Node, problem: object, error: type[Exception] = PopartError) -> Exception:
    """Return an error that names the op and the user's line that built it."""
    return error(f"{node}: {problem}")


def validate_program(program: Program, bodies: Sequence[Body]) -> None:
    """Check what belongs to no single node. The last of `bodies` is their root."""
    root = bodies[-1]
    if not root.nodes:
        if root is program.main:
            raise RuntimeError("The Ir has no ops. Add some inside `with ir.main_graph:`.")
        raise RuntimeError(
            f"There are no ops in {root}. Add some inside `with ir.entry_point({root.name!r}):`."
        )
    if not hasattr(root.transfers, "__index__") or root.transfers < 1:
        raise ValueError(
            f"{transfers_of(root)} is {root.transfers!r}, but must be a positive integer."
        )
    for weight in program.weights.values():
        _validate_weight(weight, program.replicas)


def transfers_of(root: Body) -> str:
    """Name the setting that gives `root` its number of transfers."""
    return f"the `num_host_transfers` of {root}" if root.name else "`ir.num_host_transfers`"


def validate_body(body: Body, aliases: Aliases) -> None:
    """Check every node of `body`, needed or not."""
    for node in body.nodes:
        try:
            _validate_node(node, body.program, aliases)
        except (PopxlError, ValueError, TypeError) as error:
            raise blame(node, error, type(error)) from None


def _validate_weight(weight: Weight, replicas: int) -> None:
    for layout in (weight.assignment, weight.pieces):
        if layout is not None and len(layout) != replicas:
            raise PopartError(f"Variable {weight.value} was {made_for(len(layout), replicas)}")
    if isinstance(weight.location, Slot):
        buffer, offset = weight.location
        if offset >= buffer.entries or buffer.dtype is not weight.value.dtype:
            raise PopartError(
                f"Variable {weight.value} is at offset {offset} of remote buffer {buffer.id}, "
                f"which has been changed to hold {buffer.entries} entries of {buffer.dtype.name}."
            )


def made_for(then: int, now: int) -> str:
    """Say that something was built when the Ir had another number of replicas."""
    return f"made for {then} replicas, but the Ir now has {now}. Set `ir.replication_factor` first."


def _validate_node(node: Node, program: Program, aliases: Aliases) -> None:
    for value in node.inputs:
        _validate_operand(value, program)
    if node.op.check is not None:
        node.op.check(*node.inputs, **node.attrs)
    if node.mode is Mode.IN_PLACE:
        _validate_write(node, aliases)
    if node.op is REMOTE_LOAD or node.op is REMOTE_STORE:
        _validate_remote_transfer(node)
    for index, callee in enumerate(node.callees):
        if unbound := callee.inputs[len(node.arguments(index)) :]:
            raise PopartError(
                f"nothing is bound to {unbound} of {callee}. Add all inputs to a graph before "
                "calling it."
            )


def _validate_operand(value: Value, program: Program) -> None:
    if value.kind is Kind.VARIABLE and program.weights[value].location is not value:
        raise PopartError(
            f"{value} is the Session's handle of a remote or sharded variable. Compute with the "
            "result of `ops.remote_load`, or with the shard."
        )
    if value.kind is Kind.STREAM:
        raise PopartError(f"{value} stands for a stream. Read it with `ops.host_load`.")
    if value.kind is Kind.INPUT and value.body.is_root:
        raise PopartError(f"{value} is an input of {value.body}. Use a stream or a variable.")


def _validate_write(node: Node, aliases: Aliases) -> None:
    target, result = node.inputs[0], node.op.infer(*node.inputs, **node.attrs)
    if result.shape != target.shape or result.dtype is not target.dtype:
        raise PopartError(
            f"a {result.dtype.name} result of shape {result.shape} cannot be written into "
            f"{target}. Use `ops.{node.op.name}` to get a new tensor."
        )
    if node.op.is_var_update and not aliases.is_writable(target):
        raise PopartError(unwritable(target))


def unwritable(target: Value) -> str:
    """Say why a write to `target` is refused."""
    return (
        f"{target} cannot be written: it is constant, or has an element twice. Use a variable, or "
        "a copy from `ops.identity`."
    )


def _validate_remote_transfer(node: Node) -> None:
    (t, offset), buffer = node.inputs, node.attrs["buffer"]
    if offset.dtype not in (dtypes.int32, dtypes.uint32) or offset.nelms != 1:
        raise PopartError(f"the offset {offset} must be one int32 or uint32.")
    if t.shape != buffer.shape or t.dtype is not buffer.dtype:
        raise PopartError(
            f"{t} no longer fits remote buffer {buffer.id}, which has been changed to hold "
            f"{buffer.dtype.name} of shape {buffer.shape}."
        )
