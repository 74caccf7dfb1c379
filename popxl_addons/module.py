"""Modules: graph builders that declare their own variables."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, Self, get_args

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl_addons import _core
from popxl_addons._build_grad import Aux, VariableGradients, build_gradient_graph
from popxl_addons._module_state import ModuleState, RegisteredGradients, VariableInput
from popxl_addons.dot_tree import DotTree, Key
from popxl_addons.graph import AutodiffMethod, GraphWithNamedArgs
from popxl_addons.graph_cache import GraphCache
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import (
    DataSource,
    NamedVariableFactories,
    VariableFactory,
    _shard_count,
)

_InliningError = Literal["error", "warning", "none"]
_Selector = Callable[[GraphWithNamedArgs], Iterable[Tensor]]


def _in_name_scope(build: Callable[..., Any]) -> Callable[..., Any]:
    """Make `build` run in its module's name scope, which `super().build` does not open again."""

    @functools.wraps(build)
    def scoped(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        state = self._module_state
        if state.name_scope is None or state.is_in_scope:
            return build(self, *args, **kwargs)
        state.is_in_scope = True
        try:
            with popxl.name_scope(state.name_scope):
                return build(self, *args, **kwargs)
        finally:
            state.is_in_scope = False

    return scoped


class Module(popxl.Module):
    """A `popxl.Module` that collects the variable inputs which are added while it builds.

    A module that is assigned to an attribute is a child: its variables show under that name.

    Args:
        cache: Whether `create_graph` returns an earlier graph for the same kind of arguments.
        grad_inlining_error: What happens if a module with a `build_grad` is called directly, which
            leaves that gradient unused: `"error"`, `"warning"` or `"none"`.
    """

    def __init__(self, cache: bool = False, grad_inlining_error: _InliningError = "error") -> None:
        super().__init__()
        if cache and self.implements_grad_graph:
            raise ValueError(
                "You cannot use graph caching if you have implemented `build_grad`, because each "
                "gradient adds outputs to its forward graph. Leave out `cache`."
            )
        if grad_inlining_error not in get_args(_InliningError):
            raise ValueError(
                f"grad_inlining_error should be one of {get_args(_InliningError)}, not "
                f"{grad_inlining_error!r}."
            )
        self._module_state.cache = GraphCache() if cache else None
        self._module_state.grad_inlining_error = grad_inlining_error

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A `build` from another Module has its scope already, but one from a mixin does not.
        owner = next(base for base in cls.__mro__ if "build" in vars(base))
        build = vars(owner)["build"]
        inherited = owner is popxl.Module or (owner is not cls and issubclass(owner, Module))
        if inspect.isfunction(build) and not inherited:
            cls.build = _in_name_scope(build)  # type: ignore[method-assign]

    @functools.cached_property
    def _module_state(self) -> ModuleState:
        """Made at its first use, because some subclasses never call `Module.__init__`."""
        return ModuleState()

    @functools.cached_property
    def aux(self) -> Aux:
        """Where `build` stores, by name, the tensors and other values that `build_grad` reads."""
        return self._module_state.aux

    @functools.cached_property
    def var_grad(self) -> VariableGradients:
        """Where `build_grad` stores the gradient of each variable, by dotted key."""
        return self._module_state.var_grad

    @functools.cached_property
    def called_graphs_grad_info(self) -> RegisteredGradients:
        """The gradients of graphs that `build` calls. They go with the graph that is made."""
        return self._module_state.gradients

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module):
            self._module_state.adopt(name, value._module_state)
        super().__setattr__(name, value)

    def set_name_scope(self, name: str) -> None:
        """Put `name/` before the names of the tensors that `build` makes."""
        self._module_state.name_scope = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run `build` in the current graph."""
        state = self._module_state
        if self.implements_grad_graph and not state.is_creating_graph:
            problem = (
                f"`build_grad` has been implemented for {type(self).__name__}, but is not used if "
                "the module is called directly. Use `call_module` or `create_graph`."
            )
            if state.grad_inlining_error == "error":
                raise RuntimeError(problem)
            if state.grad_inlining_error == "warning":
                warnings.warn(problem, stacklevel=2)
        return self.build(*args, **kwargs)

    def create_graph(
        self, /, *args: Any, **kwargs: Any
    ) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
        """Run `build` in a new graph, and return the factories of its variables, and the graph.

        The graph's inputs are the tensors among the arguments, and then the variable inputs.
        """
        cache, build = self._module_state.cache, functools.partial(self._build_graph, args, kwargs)
        factories, graph = build() if cache is None else cache._remember(self, args, kwargs, build)
        return factories.copy(), graph.copy()

    def _build_graph(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
        state = self._module_state
        with state.building():
            graph = popxl.gir().create_graph(self, *args, **kwargs)
            if self.implements_grad_graph:
                graph._pb_graph.setCanBeRecursivelyAutodiffed(False)
            gradients: dict[Any, Any] = {}
            for member in state.family():
                gradients |= member.gradients
            factories = state.variables._as(NamedVariableFactories, lambda each: each.factory)
            inputs = state.variables._as(NamedTensors, lambda each: each.tensor)
            wrapper = GraphWithNamedArgs(graph, inputs, None, self, state.aux.stored, gradients)
            return factories, wrapper

    def build_grad(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the gradients by hand. Subclasses may define it, with one parameter per output.

        It returns the gradients of the inputs that are not variables, and puts those of the
        variables into `var_grad`. It reads what `build` stored in `aux`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define `build_grad`.")

    @property
    def implements_grad_graph(self) -> bool:
        """Whether the class has a `build_grad` of its own."""
        return type(self).build_grad is not Module.build_grad

    def create_grad_graph(
        self,
        fwd_graph: GraphWithNamedArgs,
        grads_provided: Iterable[Tensor] | None = None,
        grads_required: Iterable[Tensor] | None = None,
    ) -> GraphWithNamedArgs:
        """Return the gradient graph that `build_grad` makes. `fwd_graph` gains its `aux` tensors.

        The new graph takes the provided gradients, then the `aux` tensors that it reads. It returns
        the required gradients, with those of variables last.
        """
        if not self.implements_grad_graph:
            raise NotImplementedError(
                f"{type(self).__name__} does not define `build_grad`. Use `autodiff`."
            )
        state = self._module_state
        return build_gradient_graph(
            self.build_grad, state.aux, state.var_grad, fwd_graph, grads_provided, grads_required
        )

    def add_variable_input(
        self,
        name: str,
        data_iter: DataSource,
        dtype: popxl.dtype | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        overwrite: bool = False,
    ) -> Tensor:
        """Add an input that stands for a variable, under the key `name`. See `VariableFactory`."""
        factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping)
        return self._add_input(name, factory, overwrite)

    def add_replica_sharded_variable_input(
        self,
        name: str,
        data_iter: DataSource,
        dtype: popxl.dtype | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        shard_over: int | None = None,
    ) -> Tensor:
        """Like `add_variable_input`, for one of `shard_over` shards: by default, the group size."""
        shards = _shard_count(replica_grouping, shard_over)
        factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping, shards)
        return self._add_input(name, factory)

    def add_variable_factory(self, variable_f: VariableFactory, name: Key | None = None) -> Tensor:
        """Add an input from a factory that exists, under the key `name` or the factory's name."""
        key = variable_f.name if name is None else name
        if key is None:
            raise ValueError("The factory has no name. Pass `name`, to be its key.")
        return self._add_input(key, variable_f)

    def _add_input(self, key: Key, factory: VariableFactory, overwrite: bool = False) -> Tensor:
        variables = self._module_state.variables
        variables._check_insert(key, overwrite)
        tensor = factory.create_input()
        variables.insert(key, VariableInput(factory, tensor), overwrite)
        return tensor

    def add_variable_inputs(
        self, name: Key, variable_f: NamedVariableFactories, overwrite: bool = False
    ) -> NamedTensors:
        """Add an input for each factory of a tree, below the key `name`, and return those inputs.

        This is how `build` calls a graph that has variables: it binds the result to that graph.
        """
        variables = self._module_state.variables
        variables._check_insert(name, overwrite)
        added = variable_f._as(DotTree, lambda f: VariableInput(f, f.create_input()))
        variables.insert(name, added, overwrite)
        return NamedTensors.from_dict({key: each.tensor for key, each in added.to_dict().items()})

    def call_module(
        self,
        module: Module,
        name: Key | None = None,
        autodiff: AutodiffMethod | Literal["none"] = "auto",
        grads_provided: _Selector | None = None,
        grads_required: _Selector | None = None,
    ) -> _ModuleCall:
        """Return a function that builds `module` as a graph of its own, and calls it.

        Args:
            module: The module. The function takes the arguments of its `build`.
            name: The key for its variables in this module. By default, the name of its class.
            autodiff: How to differentiate its graph at once, if at all. `"auto"` does so only for
                a module with a `build_grad`.
            grads_provided: A function from its `GraphWithNamedArgs` to that argument of `autodiff`.
            grads_required: Likewise.
        """
        if autodiff not in (methods := (*get_args(AutodiffMethod), "none")):
            raise ValueError(f"`autodiff` is {autodiff!r}, but must be one of {methods}.")
        if autodiff == "auto" and not module.implements_grad_graph:
            autodiff = "none"
        name = type(module).__name__ if name is None else name
        return _ModuleCall(self, module, name, autodiff, (grads_provided, grads_required))

    @classmethod
    def from_list(cls, sub_modules: Iterable[Module]) -> Self:
        """Return a module whose children are called `0`, `1`, ... It can be iterated over."""
        module, children = cls(), list(sub_modules)
        for i, child in enumerate(children):
            setattr(module, str(i), child)
        module._module_state.listed = len(children)
        return module

    @classmethod
    def from_variable_factories(cls, inputs: Iterable[VariableFactory]) -> Self:
        """Return a module with an input from each factory, as the attributes `0`, `1`, ..."""
        module = cls()
        for i, factory in enumerate(inputs):
            setattr(module, str(i), module.add_variable_factory(factory, i))
        return module

    def get(self, key: Key) -> Any:
        """Return the attribute `key`, which may be an int."""
        return getattr(self, str(key))

    def __getitem__(self, key: Key) -> Any:
        return self.get(key)

    def __iter__(self) -> Iterator[Module]:
        if self._module_state.listed is None:
            raise AttributeError("Only a module from `Module.from_list` can be iterated over.")
        return map(self.get, range(self._module_state.listed))


class _ModuleCall:
    """What `call_module` returns. After a call it has the callee's factories and graph."""

    var_factories: NamedVariableFactories
    graph: GraphWithNamedArgs
    n_outputs_pre_autodiff: int

    def __init__(
        self,
        caller: Module,
        callee: Module,
        name: Key,
        method: AutodiffMethod | Literal["none"],
        selectors: tuple[_Selector | None, _Selector | None],
    ) -> None:
        self._caller, self._callee, self._name = caller, callee, name
        self._method, self._selectors = method, selectors

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        self.var_factories, self.graph = self._callee.create_graph(*args, **kwargs)
        graph, gradients = self.graph, self._caller._module_state.gradients
        self.n_outputs_pre_autodiff = _core.own_output_count(graph.graph)
        variables = self._caller.add_variable_inputs(self._name, self.var_factories)
        gradients.add_submap(graph.called_graphs_grad_info)
        if self._method != "none":
            provided, required = (select and select(graph) for select in self._selectors)
            if provided is None:
                provided = graph.graph.outputs[: self.n_outputs_pre_autodiff]
            gradients.add(graph, graph.autodiff(provided, required, method=self._method))
        outputs = graph.bind(variables).call(*_core.tensor_arguments(self._callee, args, kwargs))
        return outputs[: self.n_outputs_pre_autodiff]
