"""Working out the IPU and tile set of a value, which PopXL reports and checks."""

from collections.abc import Callable, Iterable, Sequence

from popxl.core.ir import IpuTag, Kind, Program, Value
from popxl.core.op import Op, OpTable

# The operands that may be on any IPU and tile set. An empty entry stands for all of them.
EXEMPT_OPERANDS = OpTable[tuple[int, ...]]()


def on_any_ipu(*operands: int) -> Callable[[Op], Op]:
    """Exempt these operands of an op, or by default all, from having to share an IPU tag."""
    return EXEMPT_OPERANDS.declare(operands)


def check_operand_tags(op: Op, operands: Sequence[Value]) -> None:
    """Raise ValueError unless the operands that must share an IPU tag do."""
    exempt = EXEMPT_OPERANDS.get(op)
    if exempt != ():
        checked = [i for i in range(len(operands)) if i not in (exempt or ())]
        check_same_ipu_tag((op.operand_name(i), operands[i]) for i in checked)


def ipu_tag_of(value: Value, trust_sites: bool = True) -> IpuTag | None:
    """Return the IPU tag of `value`'s producer, else of what a site binds to it, else of its user.

    A site's own tag says little about where its callee puts things, so checks do not trust it.
    """
    candidates, seen = [value], {value.body}
    while value.kind is Kind.INPUT and value.body.sites:
        parent, site = value.body.sites[0]
        arguments = site.arguments(site.callees.index(value.body))
        position = value.body.inputs.index(value)
        if parent in seen or position >= len(arguments):
            break
        value = arguments[position]
        candidates.append(value)
        seen.add(parent)
    for candidate in reversed(candidates):
        node = candidate.producer or candidate.first_consumer
        if node is not None and (trust_sites or not node.callees):
            return _chosen_by_callee(candidate) or candidate.ipu_tag or node.origin.ipu_tag
    return None


def _chosen_by_callee(value: Value) -> IpuTag | None:
    """Return where a callee put the result of a site, unless it left that at the default."""
    site = value.producer
    if site is None or not site.callees:
        return None
    output = dict(zip(site.outputs, site.callees[0].outputs, strict=False)).get(value)
    if output is None:
        return None
    return _chosen_by_callee(output) or (output.ipu_tag if output.ipu_tag != IpuTag() else None)


def check_same_ipu_tag(operands: Iterable[tuple[str, Value]]) -> None:
    """Raise ValueError if two of the named values are on different IPUs or tile sets."""
    tagged = [(name, value, ipu_tag_of(value, trust_sites=False)) for name, value in operands]
    for part, plural, way_out in (
        ("ipu", "IPUs", "ipu_copy"),
        ("tile_set", "tile sets", "io_tile_copy"),
    ):
        known = [
            (f"`{name}` ('{value.name}')", getattr(tag, part))
            for name, value, tag in tagged
            if tag is not None and getattr(tag, part) is not None
        ]
        for name, where in known[1:]:
            if where != known[0][1]:
                raise ValueError(
                    f"{known[0][0]} and {name} are on different {plural}: {known[0][1]!r} and "
                    f"{where!r}. Move one with `ops.{way_out}`."
                )


def ipus_needed(program: Program) -> int:
    """Return the number of IPUs that PopXL would acquire: a power of two."""
    nodes = (node for body in program.bodies.values() for node in body.nodes)
    tags = (value.ipu_tag for node in nodes for value in node.outputs)
    highest = max((tag.ipu or 0 for tag in tags if tag), default=0) if program.has_ipu_tags else 0
    return 1 << ((highest + 1) * program.local_replicas - 1).bit_length()
