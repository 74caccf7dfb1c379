"""The public handle of a graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from popxl._build.stand_ins import PbGraph
from popxl.context import _thread, get_current_context
from popxl.core.display.listing import list_body
from popxl.core.ir import Body
from popxl.errors import PopartError
from popxl.tensor import Constant, Tensor, Variable

if TYPE_CHECKING:
    from popxl.ir import Ir

_hook_handles = itertools.count(1)


class Graph:
    """A list of ops with inputs and outputs. `with graph:` appends to it, at any time.

    Make one with `Ir.create_graph`, `Ir.create_empty_graph` or `Ir.entry_point`.
    """

    _body: Body
    _pb_graph: PbGraph

    def __init__(self) -> None:
        raise TypeError("A Graph cannot be constructed directly. Use `ir.create_graph`.")

    @classmethod
    def _of(cls, body: Body) -> Graph:
        if body.handle is None:
            body.handle = object.__new__(cls)
            body.handle._body, body.handle._pb_graph = body, PbGraph(body)
        return body.handle

    @property
    def name(self) -> str:
        """The name, which is unique in the Ir, and empty for the main graph."""
        return self._body.name

    @property
    def id(self) -> str:
        """The same as `name`."""
        return self._body.name

    @property
    def ir(self) -> Ir:
        """The Ir that holds this graph."""
        return self._body.program.handle

    _ir = ir

    @property
    def main_graph(self) -> Graph:
        """The main graph of the Ir."""
        return Graph._of(self._body.program.main)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The inputs, in order."""
        return tuple(map(Tensor._of, self._body.inputs))

    @property
    def inputs_by_name(self) -> dict[str, Tensor]:
        """The inputs, keyed by `Tensor.name`."""
        return {t.name: t for t in self.inputs}

    @property
    def _by_ref_inputs(self) -> set[Tensor]:
        """The inputs whose writes reach the caller."""
        return {Tensor._of(value) for value in self._body.inputs if value.by_ref}

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The outputs, in order."""
        return tuple(map(Tensor._of, self._body.outputs))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every tensor of this graph, sorted by id."""
        values = self._body.values
        return tuple(Tensor._of(values[name]) for name in sorted(values))

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The variables, sorted by id."""
        return tuple(t for t in self.tensors if isinstance(t, Variable))

    @property
    def constants(self) -> tuple[Constant, ...]:
        """The constants, sorted by id."""
        return tuple(t for t in self.tensors if isinstance(t, Constant))

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        """The graphs that this one runs directly."""
        return tuple(map(Graph._of, self._body.callees))

    def get_tensor(self, tensor_id: str) -> Tensor:
        """Return the tensor whose `id` is `tensor_id`."""
        value = self._body.values.get(tensor_id.removeprefix(self.name and self.name + "/"))
        if value is None or value.id != tensor_id:
            raise PopartError(
                f"There is no tensor with id '{tensor_id}' in {self._body}. Pass `Tensor.id`, "
                "which starts with the graph's name."
            )
        return Tensor._of(value)

    def _create_tensor_id(self, name: str | None = None) -> str:
        """Return an id for the result that the wrapper of a C++ op is about to ask for."""
        return self._pb_graph.reserve_id(get_current_context()._scoped(name))

    def listing(self) -> str:
        """Return this graph as text: each op with its tensors' names and types, and its line."""
        return list_body(self._body)

    def register_op_created_hook(self, fn: Callable[[Any], Any]) -> int:
        """Call `fn(op)` after each op is added to this graph. Returns a handle for removal."""
        handle = next(_hook_handles)
        self._body.hooks[handle] = fn
        return handle

    def remove_op_created_hook(self, handle: int) -> None:
        """Undo `register_op_created_hook`."""
        if self._body.hooks.pop(handle, None) is None:
            raise ValueError(f"No hook with handle {handle} is registered on {self._body}.")

    def __contains__(self, value: object) -> bool:
        if not isinstance(value, Tensor):
            raise TypeError(f"A Graph contains only Tensors, not {type(value).__name__}.")
        if value.scope != self.name:
            return self._body.can_use(value._value)
        return value.name in self._body.values

    def __enter__(self) -> Graph:
        if self._body.is_replaced:
            raise ValueError(
                f"This is an earlier definition of {self._body}, which has been replaced. Enter "
                "the graph that `ir.entry_point(..., replace=True)` returned."
            )
        _thread.context._enter(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        _thread.context._leave()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph):
            raise TypeError(f"A Graph cannot be compared with {type(other).__name__}.")
        return self._body is other._body

    def __hash__(self) -> int:
        return hash((self.id, self.ir))

    def __repr__(self) -> str:
        return f"Graph[id={self.id} name={self.name}]"
