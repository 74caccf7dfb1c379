"""What can go wrong during a run. The program records the first fault as a value; `run` raises."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from popxl import dtypes
from popxl.core.builtins import REMOTE_LOAD, REMOTE_STORE
from popxl.core.checks.validation import transfers_of
from popxl.core.ir import Body, Node, Program, Value
from popxl.core.op import Op, OpTable, Spec
from popxl.errors import ApplicationRuntimeError, PopartRuntimeError
from popxl.lowering.replicas.agreement import NEEDS_AGREEMENT
from popxl.ssa.ir import internal_op

# The number of the first `Bound` that was broken, counted from 1, and the value that broke it.
# With the floating-point checks a trail follows: the number and iteration of each site.
FAULT_RECORD = Spec((2,), dtypes.int64)
NOT_A_LOOP = -1

_LOG2_SCALES = OpTable[int]()


def takes_log2_scale(operand: int) -> Callable[[Op], Op]:
    """Declare which operand of an op is a float8 scale, whose range is checked during a run."""
    return _LOG2_SCALES.declare(operand)


@dataclass(frozen=True)
class Bound:
    """A node's promise that some integer is in `allowed`.

    Attributes:
        trace: Says more, given the sites that led to the node, from the outermost in.
    """

    node: Node
    allowed: range
    error: type[Exception]
    describe: Callable[[int], str]
    trace: Callable[[Sequence[Node]], str] = lambda sites: ""

    def broken_by(self, value: int, consequence: str) -> Exception:
        """Return the error for the integer being `value`."""
        return self.error(f"{self.node}: {self.describe(value)} {consequence}")


# What the numbers in a fault record stand for. Within a graph, they rise in the order of its nodes.
FaultSites = Sequence[Bound | Node]


def first_fault(
    records: Sequence[list[int]], fault_sites: FaultSites, consequence: str, is_located: bool
) -> Exception | None:
    """Return the error for the replicas' `records`. If `is_located`, it says where and when."""
    faulted = [replica for replica, record in enumerate(records) if record[0]]
    if not faulted:
        return None
    # A fault can spread through a collective, so the cause is the one that came first.
    first = min(faulted, key=lambda r: _moment(records[r])) if is_located else faulted[0]
    number, value, *_ = records[first]
    bound = fault_sites[number - 1]
    assert isinstance(bound, Bound)
    if not is_located:
        return bound.broken_by(value, consequence)

    others = sum(_moment(records[r]) == _moment(records[first]) for r in faulted) - 1
    lines = [f"on replica {first}{f' and {others} more' * bool(others)}{_in_scope(bound.node)}"]
    sites: list[Node] = []
    for site, iteration in reversed(_trail(records[first])):
        node = fault_sites[site - 1]
        assert isinstance(node, Node)
        sites.insert(0, node)
        graphs = " or ".join(f"'{body.name}'" for body in node.callees)
        when = "" if iteration == NOT_A_LOOP else f"iteration {iteration} of "
        lines.append(f"in {when}{node}, which runs {graphs}{_in_scope(node)}")
    where = "".join(f"\n  {line}" for line in lines)
    problem = bound.describe(value) + bound.trace(sites)
    return bound.error(f"{bound.node}: {problem}{where}\n{consequence}")


def _trail(record: list[int]) -> list[tuple[int, int]]:
    """Return each site and its iteration, from the outermost in."""
    return [pair for pair in zip(record[2::2], record[3::2], strict=True) if pair[0]]


def _moment(record: list[int]) -> list[tuple[int, int]]:
    """Return a key that sorts faults by when they arose."""
    return [*_trail(record), (record[0], NOT_A_LOOP)]


def _in_scope(node: Node) -> str:
    return f", in the scope '{node.origin.scope[:-1]}'" if node.origin.scope else ""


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
            "collective. Give the enclosing `ops.conditional` or `ops.repeat_while` the same "
            "condition on all of them."
        ),
    )


def agreement_bound(node: Node) -> Bound:
    """Return the bound on whether the members of a group give `node` different operands."""
    problem = str(NEEDS_AGREEMENT.get(node.op))
    return Bound(node, range(1), PopartRuntimeError, lambda value: problem)


def stop_bound(node: Node) -> Bound:
    """Return the bound on the flag with which the host stops the loop `node`."""
    return Bound(node, range(1), PopartRuntimeError, lambda value: "Ctrl-C has stopped this loop.")


@internal_op
def check(
    record: Array, active: Array, value: Array, *, number: int, allowed: range
) -> tuple[Array, Array]:
    """Return the fault record, and whether the guarded effect may go ahead."""
    value = value.reshape(()).astype(jnp.int64)
    holds = (allowed.start <= value) & (value < allowed.stop)
    is_first_fault = active & ~holds & (record[0] == 0)
    fault = jnp.stack([jnp.int64(number), value])
    if record.size > fault.size:
        fault = jnp.pad(fault, (0, record.size - fault.size))
    return jnp.where(is_first_fault, fault, record), active & holds
