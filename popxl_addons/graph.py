"""Graphs whose inputs have keys, and graphs whose inputs are bound to a caller's tensors."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from popxl import Graph, Tensor, ops
from popxl.ops.call import CallSiteInfo
from popxl.transforms.autodiff import GradGraphInfo
from popxl_addons.graph_common import CalledGraphsGradInfoLike, _core_infos, _differentiate
from popxl_addons.named_tensors import NamedTensors, TensorMap

if TYPE_CHECKING:
    from popxl_addons.module import Module

AutodiffMethod = Literal["auto", "build_grad", "autodiff"]


class BoundGraph:
    """A graph, and the tensors that each call passes to some of its inputs."""

    def __init__(self, graph: Graph, args: TensorMap | None = None) -> None:
        self.graph = graph
        self.args = dict(args or {})

    def bind(self, args: TensorMap) -> BoundGraph:
        """Return a `BoundGraph` with these inputs bound too, or bound anew."""
        return BoundGraph(self.graph, {**self.args, **args})

    def call_with_info(self, *targs: Any, args: TensorMap | None = None) -> CallSiteInfo:
        """Call the graph. `targs` fill its first inputs, and `args` binds more for this call."""
        return ops.call_with_info(self.graph, *targs, inputs_dict={**self.args, **(args or {})})

    def call(self, *targs: Any, args: TensorMap | None = None) -> tuple[Tensor, ...]:
        """Like `call_with_info`, but return all outputs, those saved for a gradient included."""
        return self.call_with_info(*targs, args=args).outputs

    def subgraph_io_map(
        self, *targs: Tensor, args: TensorMap | None = None, outs: Iterable[Tensor] | None = None
    ) -> dict[Tensor, Tensor]:
        """Map the graph's outputs to `outs`, and its inputs to what such a call would pass."""
        passed = [t for x in targs for t in (x if isinstance(x, list | tuple) else [x])]
        return {
            **dict(zip(self.graph.outputs, () if outs is None else outs, strict=False)),
            **dict(zip(self.graph.inputs, passed, strict=False)),
            **self.args,
            **(args or {}),
        }


class GraphWithNamedArgs:
    """A graph, and a tree of some of its inputs: usually those that stand for variables.

    Args:
        graph: The graph.
        args: Its named inputs.
        grad_graph_info: How to call it, if it is a gradient graph.
        from_module: The module that built it.
        aux: What that module's `build` left for its `build_grad`.
        called_graphs_grad_info: The gradients to use for graphs that it calls.
    """

    def __init__(
        self,
        graph: Graph,
        args: NamedTensors | None = None,
        grad_graph_info: GradGraphInfo | None = None,
        from_module: Module | None = None,
        aux: Mapping[str, Any] | None = None,
        called_graphs_grad_info: CalledGraphsGradInfoLike | None = None,
    ) -> None:
        self.graph = graph
        self.args = NamedTensors() if args is None else args
        self.from_module = from_module
        self.aux = dict(aux or {})
        self.called_graphs_grad_info: dict[Any, Any] = _core_infos(called_graphs_grad_info)
        self.autodiff_applied = False
        self._grad_graph_info = grad_graph_info

    @classmethod
    def from_grad_graph(
        cls, grad_graph_info: GradGraphInfo, args: NamedTensors | None = None
    ) -> Self:
        """Wrap the gradient graph that `grad_graph_info` describes."""
        return cls(grad_graph_info.graph, args, grad_graph_info)

    @property
    def grad_graph_info(self) -> GradGraphInfo:
        """How this gradient graph is connected to its forward graph."""
        if self._grad_graph_info is None:
            raise AttributeError(
                f"{self.graph} has no `grad_graph_info`, because it is not a gradient graph. Use "
                "the graph that `autodiff` returned."
            )
        return self._grad_graph_info

    @grad_graph_info.setter
    def grad_graph_info(self, info: GradGraphInfo) -> None:
        self._grad_graph_info = info

    def bind(self, args: NamedTensors | None = None) -> BoundGraph:
        """Bind each named input to the tensor with its key in `args`, if there is one."""
        return BoundGraph(self.graph, None if args is None else self.args.to_mapping(args))

    def call(self, *targs: Any, args: TensorMap | None = None) -> tuple[Tensor, ...]:
        """See `BoundGraph.call`."""
        return self.bind().call(*targs, args=args)

    def call_with_info(self, *targs: Any, args: TensorMap | None = None) -> CallSiteInfo:
        """See `BoundGraph.call_with_info`."""
        return self.bind().call_with_info(*targs, args=args)

    def autodiff(
        self,
        grads_provided: Iterable[Tensor] | None = None,
        grads_required: Iterable[Tensor] | None = None,
        called_graphs_grad_info: CalledGraphsGradInfoLike | None = None,
        method: AutodiffMethod = "auto",
        force: bool = False,
    ) -> GraphWithNamedArgs:
        """Return the gradient graph, from the module's `build_grad` if it has one.

        `method` can insist on `"build_grad"` or on `"autodiff"`. A second call needs `force`,
        because the first has added outputs. The other arguments are those of `popxl`'s `autodiff`.
        """
        if method not in get_args(AutodiffMethod):
            raise ValueError(f"`method` is {method!r}, but must be in {get_args(AutodiffMethod)}.")
        if self.autodiff_applied and not force:
            raise RuntimeError(
                f"Autodiff has already been applied to {self.graph}. Use the gradient graph that "
                "it returned, or pass `force=True`."
            )
        module = self.from_module
        if method != "autodiff" and module is not None and module.implements_grad_graph:
            gradient = module.create_grad_graph(self, grads_provided, grads_required)
        elif method == "build_grad":
            raise RuntimeError(
                'The method "build_grad" works only if `from_module` is specified and implements '
                f'`build_grad`, which is not so for {self.graph}. Use "auto".'
            )
        else:
            info = _differentiate(self, grads_provided, grads_required, called_graphs_grad_info)
            gradient = GraphWithNamedArgs.from_grad_graph(info)
        self.autodiff_applied = True
        return gradient

    def copy(self) -> Self:
        """Return a wrapper of the same graph, whose trees and dicts can be changed separately."""
        other = copy.copy(self)
        other.args, other.aux = self.args.copy(), dict(self.aux)
        other.called_graphs_grad_info = dict(self.called_graphs_grad_info)
        other.autodiff_applied = False
        return other

    def print_schedule(self) -> str:
        """Return the graph's listing, followed by the key of each named input."""
        keys = (f"  {key} = {t.name}" for key, t in self.args.to_dict().items())
        return "\n".join([self.graph.listing().rstrip(), "named inputs:", *keys])
