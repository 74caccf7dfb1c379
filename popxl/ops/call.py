"""Running one graph from another."""

from collections.abc import Mapping
from typing import Any

from popxl._build.sites import add_site, bind, by_ref_positions, callee_of
from popxl.core.builtins import CALL
from popxl.core.ir import Mode, Value
from popxl.errors import PopartInternalError
from popxl.graph import Graph
from popxl.ops._shared.site_info import SiteInfo
from popxl.tensor import Tensor

__all__ = ["CallSiteInfo", "call", "call_with_info"]


class CallSiteInfo(SiteInfo):
    """A live view of a call: its `outputs` grow when `autodiff` extends the called graph."""

    @property
    def called_graph(self) -> Graph:
        """The graph that the site runs."""
        return Graph._of(self._site.callees[0])

    def graph_to_parent_input_index(self, idx: int) -> int:
        """Return the site's index for the called graph's input `idx`."""
        return idx

    def parent_to_graph_input_index(self, idx: int) -> int:
        """Return the called graph's index for the site's input `idx`."""
        return idx

    def graph_to_parent_output_index(self, idx: int) -> int:
        """Return the site's index for the called graph's output `idx`."""
        return idx

    def parent_to_graph_output_index(self, idx: int) -> int:
        """Return the called graph's index for the site's output `idx`."""
        return idx

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """Return the first input of the called graph that `parent_tensor` is passed to."""
        return Tensor._of(self._site.callees[0].inputs[self._position(parent_tensor)])

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> None:
        """Pass `parent_tensor` by reference, at this site only.

        With `infer_modified_regions`, do so only if the called graph, as it is now, writes it.
        """
        site = self._site
        positions = [i for i, t in enumerate(self.inputs) if t == parent_tensor]
        if len(positions) != 1:
            raise PopartInternalError(
                f"{parent_tensor!r} is passed to {site} {len(positions)} times. Only a tensor of "
                "the parent graph that is passed exactly once can be marked as modified."
            )
        if not infer_modified_regions or _is_written(site.callees[0].inputs[positions[0]]):
            site.by_ref |= frozenset(positions)


def _is_written(value: Value) -> bool:
    aliases = {value}
    for node in value.body.nodes:
        if not aliases.isdisjoint(node.written):
            return True
        if node.mode is Mode.VIEW and not aliases.isdisjoint(node.inputs):
            aliases.update(node.outputs)
    return False


def call(
    graph: Graph, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None, **keywords: Any
) -> tuple[Tensor, ...]:
    """Run `graph` and return copies of its outputs, always as a tuple.

    Inputs are copied in. Those that `graph` takes by reference are copied back when it ends.

    Args:
        graph: The graph to run. Ops that are added to it later run too.
        inputs: Its first inputs, in order; a list counts as its items, and a dict is matched by
            key. Host data becomes a constant of the input's dtype. Nothing is broadcast or cast.
        inputs_dict: The remaining inputs, keyed by the tensors in `graph.inputs`.
        keywords: The same, by the parameters of the graph's function or the names of its inputs.
    """
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict, **keywords).outputs


def call_with_info(
    graph: Graph,
    *inputs: Any,
    inputs_dict: Mapping[Tensor, Any] | None = None,
    check_inputs: bool = True,
    **keywords: Any,
) -> CallSiteInfo:
    """Like `call`, but return a description of the site.

    Without `check_inputs`, an input that is not given is an error only once a Session is made.
    """
    callee = callee_of(graph, "graph")
    arguments = bind(callee, inputs, inputs_dict, check_inputs, keywords)
    return CallSiteInfo(add_site(CALL, (callee,), arguments, by_ref_positions(callee, arguments)))
