"""Running a graph in a loop."""

from collections.abc import Mapping, Sequence
from typing import Any

from popxl import dtypes
from popxl._build.arguments import captured_inputs
from popxl._build.sites import Argument, add_site, bind, by_ref_positions, callee_of, describe
from popxl.core.builtins import REPEAT, REPEAT_WHILE
from popxl.core.ir import Body, Value
from popxl.errors import PopartError
from popxl.graph import Graph
from popxl.ops._shared.numbers import as_int
from popxl.ops.call import CallSiteInfo
from popxl.tensor import Tensor

__all__ = ["repeat", "repeat_while", "repeat_with_info"]


class _RepeatSiteInfo(CallSiteInfo):
    """PopXL numbers a loop as if two inputs and one output came before the user's."""

    def parent_input(self, idx: int) -> Tensor:
        return Tensor._of(self._at(self._site.inputs, idx, "input", first=2))

    def graph_to_parent_output_index(self, idx: int) -> int:
        return idx - 1

    def parent_to_graph_output_index(self, idx: int) -> int:
        return idx + 1


def repeat(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: Mapping[Tensor, Any] | None = None,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    """Run `graph` `repeat_count` times and return the outputs of the last iteration.

    Output `i` is the next iteration's input `i`. Each further input starts every iteration with
    its original value, unless it is by reference: then writes to it add up. With a count of 0,
    the results are copies of the first inputs. Inputs are given as for `call`.
    """
    return repeat_with_info(
        graph, repeat_count, *inputs, inputs_dict=inputs_dict, **keywords
    ).outputs


def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: Mapping[Tensor, Any] | None = None,
    check_inputs: bool = True,
    **keywords: Any,
) -> CallSiteInfo:
    """Like `repeat`, but return a description of the site.

    Its `parent_input` finds input `k` at `k + 2`. `check_inputs` is as for `call_with_info`.
    """
    callee = callee_of(graph, "graph")
    count = as_int("repeat_count", repeat_count)
    if count < 0:
        raise ValueError(f"Repeat count must be >= 0, but got {count}.")
    _check_output_count(callee)
    arguments = bind(callee, inputs, inputs_dict, check_inputs, keywords)
    _check_carried(callee)
    by_ref = _by_ref(callee, arguments)
    return _RepeatSiteInfo(add_site(REPEAT, (callee,), arguments, by_ref, count=count))


def repeat_while(
    graph: Graph,
    cond: Any,
    *inputs: Any,
    inputs_dict: Mapping[Tensor, Any] | None = None,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    """Run `graph` for as long as a condition holds, and return the outputs of the last iteration.

    It is `repeat`, with the condition as the first value that is carried: input 0 and output 0 of
    `graph` are one bool, which starts as `cond`. If that is false, the results are copies of the
    first inputs. Each replica stops at its own iteration. No gradient passes through the loop.
    """
    callee = callee_of(graph, "graph")
    for role, values in (("input", callee.inputs), ("output", callee.outputs)):
        if not values or values[0].dtype is not dtypes.bool or values[0].nelms != 1:
            found = f"is {values[0]}" if values else "is missing"
            raise PopartError(
                f"The first {role} of {callee} {found}, but must be one bool: `repeat_while` "
                "carries the condition before all other values."
            )
    _check_output_count(callee)
    arguments = bind(callee, (cond, *inputs), inputs_dict, complete=True, keywords=keywords)
    _check_carried(callee)
    site = add_site(REPEAT_WHILE, (callee,), arguments, _by_ref(callee, arguments))
    return tuple(map(Tensor._of, site.outputs))


def _by_ref(callee: Body, arguments: Sequence[Argument]) -> frozenset[int]:
    positions = by_ref_positions(callee, arguments)
    written = {x for i, x in enumerate(arguments) if i in positions and isinstance(x, Value)}
    for i, x in enumerate(arguments):
        if (
            i >= len(callee.outputs)
            and i not in positions
            and isinstance(x, Value)
            and x in written
        ):
            raise ValueError(
                f"{callee} updates '{x.name}', but its input '{callee.inputs[i].name}' would hold "
                "the first value in every iteration. Annotate that parameter `popxl.TensorByRef`."
            )
    return positions


def _check_output_count(callee: Body) -> None:
    unasked = captured_inputs(callee)
    inputs = next((i for i, x in enumerate(callee.inputs) if x in unasked), len(callee.inputs))
    if len(callee.outputs) > inputs:
        raise ValueError(
            f"To repeat the subgraph, each of its outputs needs an input to be carried to, but "
            f"{callee} has {len(callee.outputs)} outputs and {inputs} inputs."
        )


def _check_carried(callee: Body) -> None:
    for i, (output, target) in enumerate(zip(callee.outputs, callee.inputs, strict=False)):
        if output.shape != target.shape or output.dtype is not target.dtype:
            raise PopartError(
                f"Output {i} of {callee}, '{output.name}', is {describe(output.spec)}, but it is "
                f"carried to input {i}, '{target.name}', which is {describe(target.spec)}. Put "
                "the carried inputs first, in the order of the outputs."
            )
