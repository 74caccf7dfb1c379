"""What can go wrong during a run. The program records the first fault as a value; `run` raises."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from popxl import dtypes
from popxl.core.builtins import REMOTE_LOAD, REMOTE_STORE
from popxl.core.checks.validation import transfers_of
from popxl.core.ir import Body, Node, Program, Value
from popxl.core.op import Op, OpTable, Spec
from popxl.errors import ApplicationRuntimeError, PopartRuntimeError
from popxl.ssa.ir import primitive

# The number of the first `Bound` that was broken, counted from 1, and the value that broke it.
FAULT_RECORD = Spec((2,), dtypes.int64)

_LOG2_SCALES = OpTable[int]("log2 scales")


def takes_log2_scale(operand: int) -> Callable[[Op], Op]:
    """Declare which operand of an op is a float8 scale, whose range is checked during a run."""
    return _LOG2_SCALES.declare(operand)


@dataclass(frozen=True)
class Bound:
    """A node's promise that some integer is in `allowed`."""

    node: Node
    allowed: range
    error: type[Exception]
    describe: Callable[[int], str]

    def broken_by(self, value: int, consequence: str) -> Exception:
        """Return the error for the integer being `value`."""
        return self.error(f"{self.node}: {self.describe(value)} {consequence}")


def operand_bound(node: Node, program: Program) -> tuple[Value, Bound] | None:
    """Return the operand of `node` that has a range, and the bound on it."""
    if node.op is REMOTE_LOAD or node.op is REMOTE_STORE:
        buffer, offset = node.attrs["buffer"], node.inputs[1]
        return offset, Bound(
            node,
            range(buffer.entries),
            PopartRuntimeError,
            lambda value: (
                f"the offset '{offset.name}' is {value}, which is out of range for "
                f"remote buffer {buffer.id} with its {buffer.entries} entries."
            ),
        )
    position = _LOG2_SCALES.get(node.op)
    if position is not None and program.options.throwIfLog2ScaleTensorNotInRange:
        scale = node.inputs[position]
        return scale, Bound(
            node,
            range(-32, 32),
            ApplicationRuntimeError,
            lambda value: (
                f"the log2 scale '{scale.name}' is {value}, which is not in the range [-32, 32)."
            ),
        )
    return None


def cursor_bound(node: Node, root: Body) -> Bound:
    """Return the bound on the cursor of the stream that `node` uses, in a run of `root`."""
    stream, transfers = node.attrs["stream"], root.transfers
    return Bound(
        node,
        range(transfers),
        PopartRuntimeError,
        lambda value: (
            f"the stream '{stream.name}' is used more than {transfers} times in one "
            f"run. Raise {transfers_of(root)}."
        ),
    )


def attendance_bound(node: Node, members: int) -> Bound:
    """Return the bound on how many of a group reach the collective `node`."""
    return Bound(
        node,
        range(members, members + 1),
        PopartRuntimeError,
        lambda value: (
            f"only {value} of the {members} replicas of a group reached this "
            "collective. Give the enclosing `ops.conditional` the same condition on all of them."
        ),
    )


@primitive
def check(
    record: Array, active: Array, value: Array, *, number: int, allowed: range
) -> tuple[Array, Array]:
    """Return the fault record, and whether the guarded effect may go ahead."""
    value = value.reshape(()).astype(jnp.int64)
    holds = (allowed.start <= value) & (value < allowed.stop)
    is_first_fault = active & ~holds & (record[0] == 0)
    return jnp.where(is_first_fault, jnp.stack([jnp.int64(number), value]), record), active & holds
