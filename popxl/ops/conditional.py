"""Running one of two graphs."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from popxl import dtypes
from popxl._build.sites import add_site, bind, by_ref_positions, callee_of, describe
from popxl.context import get_current_graph
from popxl.core.builtins import CONDITIONAL
from popxl.core.ir import Body
from popxl.errors import PopartError
from popxl.graph import Graph
from popxl.ops._shared.site_info import SiteInfo
from popxl.tensor import Tensor, value_in

__all__ = ["ConditionalSiteInfo", "conditional", "conditional_with_info"]


class ConditionalSiteInfo(SiteInfo):
    """A view of a conditional. Its inputs are the condition, the then inputs, the else inputs."""

    @property
    def called_graph(self) -> tuple[Graph, ...]:
        """The then branch and the else branch."""
        return tuple(map(Graph._of, self._site.callees))

    def is_parent_index_in_then_branch(self, idx: int) -> bool:
        """Whether the site's input `idx` goes to the then branch. The condition goes to neither."""
        self._at(self._site.inputs[1:], idx, "branch input", first=1)
        return idx in self._indices(then_branch=True)

    def graph_to_parent_input_index(self, idx: int, then_branch: bool = True) -> int:
        """Return the site's index for a branch's input `idx`."""
        return self._at(self._indices(then_branch), idx, "input of that branch")

    def parent_to_graph_input_index(self, idx: int) -> int:
        """Return the index, within its branch, of the site's input `idx`."""
        return self._indices(self.is_parent_index_in_then_branch(idx)).index(idx)

    def graph_to_parent_output_index(self, idx: int, then_branch: bool = True) -> int:
        """Return the site's index for a branch's output `idx`."""
        return self._at(range(len(self._site.outputs)), idx, "output")

    def parent_to_graph_output_index(self, idx: int, then_branch: bool = True) -> int:
        """Return a branch's index for the site's output `idx`."""
        return self.graph_to_parent_output_index(idx, then_branch)

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """Return the first branch input that `parent_tensor` is passed to."""
        idx = self._position(parent_tensor)
        branch = self._site.callees[0 if self.is_parent_index_in_then_branch(idx) else 1]
        return Tensor._of(branch.inputs[self.parent_to_graph_input_index(idx)])

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> NoReturn:
        """Raise NotImplementedError: a branch takes by reference only what it declares."""
        raise NotImplementedError(
            "An input of a conditional cannot be marked as modified. Declare it in the branch, "
            "with `popxl.TensorByRef` or `graph_input(by_ref=True)`, and pass `allow_by_ref=True`."
        )

    def _indices(self, then_branch: bool) -> range:
        split = 1 + self._site.attrs["then_inputs"]
        return range(1, split) if then_branch else range(split, len(self._site.inputs))


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: Mapping[Tensor, Any] | None = None,
    else_inputs_dict: Mapping[Tensor, Any] | None = None,
    *,
    allow_by_ref: bool = False,
) -> tuple[Tensor, ...]:
    """Run `then_branch` if `cond` is true, else `else_branch`, and return its outputs.

    `cond` is one bool. Each branch has its own inputs, given as for `call`, and their outputs must
    agree in shape and dtype. Only the branch that runs transfers data, or writes the inputs that
    it takes by reference. PopXL refuses such inputs, so they need `allow_by_ref=True`.
    """
    return conditional_with_info(
        cond,
        then_branch,
        else_branch,
        then_inputs,
        else_inputs,
        then_inputs_dict,
        else_inputs_dict,
        allow_by_ref=allow_by_ref,
    ).outputs


def conditional_with_info(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: Mapping[Tensor, Any] | None = None,
    else_inputs_dict: Mapping[Tensor, Any] | None = None,
    check_inputs: bool = True,
    *,
    allow_by_ref: bool = False,
) -> ConditionalSiteInfo:
    """Like `conditional`, but return a description of the site.

    `check_inputs` is as for `call_with_info`.
    """
    condition = value_in(get_current_graph()._body, "cond", cond)
    branches = callee_of(then_branch, "then_branch"), callee_of(else_branch, "else_branch")
    _check_branches(*branches)
    if_true = bind(branches[0], _positional(then_inputs), then_inputs_dict, check_inputs)
    if_false = bind(branches[1], _positional(else_inputs), else_inputs_dict, check_inputs)
    if condition.dtype is not dtypes.bool or condition.nelms != 1:
        raise PopartError(f"`cond` must be one bool, of shape () or (1,), but is {condition}.")
    arguments = [condition, *if_true, *if_false]
    by_ref = {1 + i for i in by_ref_positions(branches[0], if_true)}
    by_ref |= {1 + len(if_true) + i for i in by_ref_positions(branches[1], if_false)}
    if by_ref and not allow_by_ref:
        raise NotImplementedError(
            f"A branch takes {arguments[min(by_ref)]} by reference, which PopXL does not support. "
            "Pass `allow_by_ref=True` to let the branch that runs write it."
        )
    site = add_site(CONDITIONAL, branches, arguments, frozenset(by_ref), then_inputs=len(if_true))
    return ConditionalSiteInfo(site)


def _positional(inputs: Any) -> Iterable[Any]:
    if inputs is None:
        return ()
    is_one = hasattr(inputs, "shape") or isinstance(inputs, dict)
    return (inputs,) if is_one or not isinstance(inputs, Iterable) else inputs


def _check_branches(then_branch: Body, else_branch: Body) -> None:
    if len(then_branch.outputs) != len(else_branch.outputs):
        raise ValueError(
            f"The branches must have the same number of outputs, but {then_branch} has "
            f"{len(then_branch.outputs)} and {else_branch} has {len(else_branch.outputs)}."
        )
    for i, (a, b) in enumerate(zip(then_branch.outputs, else_branch.outputs, strict=True)):
        if a.shape != b.shape or a.dtype is not b.dtype:
            raise PopartError(
                f"The branches must return the same types, but output {i} is {describe(a.spec)} "
                f"in {then_branch} and {describe(b.spec)} in {else_branch}."
            )
