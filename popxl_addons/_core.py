"""What graphs, modules and transforms need of popxl beyond its public API, all in one place."""

import contextlib
import operator
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import popxl
from popxl import Graph, ReplicaGrouping, Tensor, TensorSpec, context
from popxl._base.atomic_file import replacing
from popxl._base.instance import launched
from popxl._build import nests
from popxl._build.graph_function import GraphFunction
from popxl._build.tensor_spec import as_spec
from popxl.core import edit
from popxl.core.call_graph import callees_first
from popxl.core.ipu_tags import ipu_tag_of
from popxl.core.ir import IpuTag
from popxl.ops.call import CallSiteInfo
from popxl.tensor import value_in
from popxl.transforms.autodiff import GradGraphInfo
from popxl.transforms.autodiff._edits import own_outputs

__all__ = ["launched", "replacing"]

# Errors name the line that used a layer. `contextlib` runs the layers that have a decorator.
context._LIBRARY_FOLDERS += [os.path.dirname(__file__) + os.sep, contextlib.__file__]

describe_gradient = GradGraphInfo._from_connections


def is_by_ref(t: Tensor) -> bool:
    """Whether `t` is an input that its graph takes by reference."""
    return t._value.by_ref


def graphs_of(t: Tensor) -> list[Graph]:
    """Return the graph that `t` belongs to and, if it is a variable, the entry points."""
    return list(map(Graph._of, edit.users_of(t._value)))


def reaches(parent: Graph, graph: Graph) -> bool:
    """Whether `graph` is `parent`, or is run from it."""
    return graph._body in callees_first(parent._body)


def own_output_count(graph: Graph) -> int:
    """Return the number of outputs, less those that `autodiff` has added to a cached graph."""
    return len(own_outputs(graph._body))


def op_count(graph: Graph) -> int:
    """Return the number of ops in `graph`."""
    return len(graph._body.nodes)


def op_of(made: Tensor | CallSiteInfo) -> Hashable:
    """Return the op that made a tensor or a site, as hooks see it, or None if no op did."""
    return made._producer if isinstance(made, Tensor) else made._site


def bound_arguments(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments that are not defaults, by parameter, as `create_graph` binds them."""
    bound = GraphFunction(fn, args, kwargs)._bound
    parameters = bound.signature.parameters
    return {name: x for name, x in bound.arguments.items() if x is not parameters[name].default}


def tensor_arguments(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Tensor]:
    """Return the tensors among the arguments that `create_graph` turns into inputs, in order."""
    return nests.leaves(GraphFunction(fn, args, kwargs).tensor_arguments(), Tensor)


def owned_by(ir: popxl.Ir, owner: Hashable) -> dict[Any, Any]:
    """Return a dict for `owner` that `ir` holds, so that what is in it does not keep `ir` alive."""
    return vars(ir).setdefault("_addons_tables", {}).setdefault(owner, {})


def current_ipu_tag() -> IpuTag:
    """Return the IPU and tile set that new ops get."""
    return context.get_current_context()._ipu_tag


def beside(t: Tensor) -> contextlib.AbstractContextManager[None]:
    """Give new ops the IPU and tile set of `t`, if it has them."""
    return context._setting("_ipu_tag", ipu_tag_of(t._value) or current_ipu_tag())


def brought_here(t: Tensor) -> Tensor:
    """Return `t`, or a copy on the current IPU if it is on another."""
    here, there = current_ipu_tag().ipu, (ipu_tag_of(t._value) or IpuTag(None)).ipu
    return t if here is None or there in (None, here) else popxl.ops.ipu_copy(t, here)


@contextlib.contextmanager
def editing(graph: Graph) -> Iterator[Graph]:
    """Add to `graph` in sequence, and outside the caller's name scopes."""
    with context._setting("_scopes", []), context._setting("_prefix", ""):  # noqa: SIM117
        with graph, popxl.in_sequence():
            yield graph


def add_input(graph: Graph, name: str, spec: TensorSpec, by_ref: bool = False) -> Tensor:
    """Append an input to `graph`, whichever graph and name scope are current."""
    return Tensor._of(graph._body.add_input(name, as_spec(**spec), by_ref))


def spec_of(model: Any) -> TensorSpec:
    """Return the spec of a Tensor, a variable factory, or anything with their attributes."""
    return TensorSpec(tuple(model.shape), model.dtype, tuple(model.meta_shape or ()))


def input_like(model: Any, by_ref: bool = False, name: str = "t") -> Tensor:
    """Append an input like `model` to the current graph. `name` is for a model that has none."""
    return add_input(popxl.gcg(), model.name or name, spec_of(model), by_ref)


def append_outputs(graph: Graph, tensors: Iterable[Tensor]) -> None:
    """Append outputs to `graph` and to its existing calls."""
    edit.append_outputs(graph._body, [value_in(graph._body, "output", t) for t in tensors])


def remove_outputs(graph: Graph, positions: Collection[int]) -> None:
    """Remove outputs from `graph` and from its existing calls."""
    edit.remove_outputs(graph._body, positions)


def pass_down(t: Tensor, graph: Graph, by_ref: bool) -> Tensor:
    """Return the input of `graph` that stands for `t`, having passed `t` through every site."""
    return Tensor._of(edit.pass_down(t._value, graph._body, by_ref))


def move_into_loop(graph: Graph, start: int, count: int, name: str) -> Graph:
    """Move the ops of `graph` from position `start` on into a new graph, which a loop runs."""
    origin, count = context.get_current_context()._origin(), operator.index(count)
    return Graph._of(edit.move_into_loop(graph._body, start, name, count, origin).callees[0])


def ir_of(grouping: ReplicaGrouping) -> popxl.Ir:
    """Return the Ir that `grouping` belongs to."""
    assert isinstance(grouping._ir, popxl.Ir)
    return grouping._ir
