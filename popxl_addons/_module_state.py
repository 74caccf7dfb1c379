"""What a module collects while it builds: variable inputs, children and gradients of callees."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from popxl import Graph, Tensor
from popxl.transforms.autodiff import GradGraphInfo
from popxl_addons._build_grad import Aux, VariableGradients
from popxl_addons.dot_tree import DotTree
from popxl_addons.graph_cache import GraphCache
from popxl_addons.graph_common import (
    CalledGraphsGradInfoLike,
    GradGraphInfoLike,
    GraphLike,
    _core_infos,
)
from popxl_addons.variable_factory import VariableFactory


class VariableInput(NamedTuple):
    """A graph input, and the factory of the variables that it stands for."""

    factory: VariableFactory
    tensor: Tensor


class RegisteredGradients(dict[Graph, GradGraphInfo]):
    """The gradients to use for graphs that a module calls."""

    def add(self, forward: GraphLike, gradient: GradGraphInfoLike) -> None:
        """Register the gradient of one graph."""
        self.add_submap({forward: gradient})

    def add_submap(self, mapping: CalledGraphsGradInfoLike) -> None:
        """Register the gradients of several graphs."""
        self.update(_core_infos(mapping))


class ModuleState:
    """A module's own data, kept apart from the attributes that its subclasses choose."""

    def __init__(self) -> None:
        self.cache: GraphCache | None = None
        self.grad_inlining_error = "error"
        self.name_scope: str | None = None
        self.is_in_scope = False
        self.is_creating_graph = False
        self.listed: int | None = None  # The number of children, if `from_list` made the module.
        # Each child's own tree is a subtree of this one, so what it records later shows here too.
        self.variables = DotTree[VariableInput]()
        self.gradients = RegisteredGradients()
        self.aux, self.var_grad = Aux(), VariableGradients()
        self._children: dict[str, ModuleState] = {}
        self._from_earlier_builds: set[str] = set()  # Children that the next build may replace.

    def adopt(self, name: str, child: ModuleState) -> None:
        """Make `child` the child called `name`."""
        if self in child.family():
            raise ValueError(
                f"The module assigned to '{name}' would be its own descendant. To refer to it "
                "without making it a child, keep it in a list."
            )
        if name in self._from_earlier_builds:
            self._from_earlier_builds.remove(name)
            del self._children[name]
            self.variables.pop(name)
        if self._children.get(name) is not child:
            self.variables.insert(name, child.variables)
            self._children[name] = child
        child.name_scope = name

    def family(self) -> list[ModuleState]:
        """Return this state and those of all descendants."""
        return [self, *(state for child in self._children.values() for state in child.family())]

    @contextmanager
    def building(self) -> Iterator[None]:
        """Collect for one graph: start without variables, and leave nothing of it behind.

        Variables that were there before come back, since an enclosing build may be collecting them.
        """
        before = {state: state.variables._map for state in self.family()}
        lasting = {state: state._children.keys() - state._from_earlier_builds for state in before}
        for state in before:
            state.variables._map = state._children_trees()
        self.is_creating_graph = True
        try:
            yield
        finally:
            self.is_creating_graph = False
            for state in dict.fromkeys([*before, *self.family()]):
                state.variables._map = before.get(state, {}) | state._children_trees()
                state._from_earlier_builds = state._children.keys() - lasting.get(state, ())
                state.gradients.clear()
                state.aux.stored.clear()

    def _children_trees(self) -> dict[str, DotTree[VariableInput]]:
        return {name: child.variables for name, child in self._children.items()}
