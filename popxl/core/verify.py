"""The invariants of the IR. The public API and `core/edit.py` keep them, and other edits may not.

A program that broke one would compile to wrong values, so they are checked for each Session.
"""

from popxl.core.ir import Body, Kind, Node, Value
from popxl.errors import PopartInternalError

_WAY_OUT = "Change graphs through the public API or the functions of `popxl.core.edit`."


def verify(body: Body) -> None:
    """Raise PopartInternalError if `body` breaks an invariant. Its callees are not looked into."""
    defined = {value for value in body.values.values() if value.kind is not Kind.RESULT}
    if body.is_root:
        defined.update(body.borrowed())
    earlier: set[Node] = set()
    for node in body.nodes:
        if not defined.issuperset(node.inputs):
            missing = next(value for value in node.inputs if value not in defined)
            raise _broken(body, f"{node} reads {missing}, which is not defined before it")
        if not earlier.issuperset(node.after):
            raise _broken(body, f"{node} is ordered after an op that does not come before it")
        for value in node.outputs:
            if value.producer is not node or body.values.get(value.name) is not value:
                raise _broken(body, f"{value} is not recorded as a result of {node}")
        if node.callees:
            _verify_site(body, node)
        defined.update(node.outputs)
        earlier.add(node)
    for value in body.outputs:
        if value not in defined:
            raise _broken(body, f"the output {value} is not defined in it")
    if {value for value in defined if value.kind is Kind.INPUT} != set(body.inputs):
        raise _broken(body, "its list of inputs has gained or lost a tensor")
    if any(site not in earlier for site in body.callees.values()):
        raise _broken(body, "it is recorded as running a graph from an op that it does not have")


def _verify_site(body: Body, site: Node) -> None:
    for index, (callee, returned) in enumerate(zip(site.callees, site.returned, strict=True)):
        if callee not in body.callees or (body, site) not in callee.sites:
            raise _broken(body, f"{site} is not recorded as running {callee}")
        if len(returned) != len(site.outputs) or returned != tuple(callee.outputs[: len(returned)]):
            raise _broken(
                body,
                f"{site} was made when {callee} returned {_names(returned)}, but it now returns "
                f"{_names(tuple(callee.outputs))}",
            )
        arguments, references = site.arguments(index), site.references(index)
        if len({arguments[i] for i in references}) < len(references):
            raise _broken(
                body, f"{site} passes one tensor by reference twice, so a write would be lost"
            )
        if len(arguments) > len(callee.inputs):
            raise _broken(body, f"{site} has more operands than {callee} has inputs")
        # An input that is left unbound is the user's error, which validation reports.
        scanned = site.scanned
        for i, (argument, target) in enumerate(zip(arguments, callee.inputs, strict=False)):
            shape = (site.attrs["count"], *target.shape) if i in scanned else target.shape
            if argument.shape != shape or argument.dtype is not target.dtype:
                raise _broken(body, f"{site} passes {argument} to {target}, of another type")


def _names(values: tuple[Value, ...]) -> list[str]:
    return [value.name for value in values]


def _broken(body: Body, problem: str) -> PopartInternalError:
    return PopartInternalError(f"An edit has left {body} inconsistent: {problem}. {_WAY_OUT}")
