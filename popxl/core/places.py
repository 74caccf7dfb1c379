"""Working out the IPU and tile set of a value, which PopXL reports and checks."""

from collections.abc import Iterable

from popxl.core.ir import Kind, Place, Value


def place_of(value: Value, trust_sites: bool = True) -> Place | None:
    """Return the place of `value`'s producer, else of what a site binds to it, else of its user.

    A site's own place says little about where its callee puts things, so checks do not trust it.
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
            return _chosen_by_callee(candidate) or candidate.place or node.origin.place
    return None


def _chosen_by_callee(value: Value) -> Place | None:
    """Return where a callee put the result of a site, unless it left that at the default."""
    site = value.producer
    if site is None or not site.callees:
        return None
    output = dict(zip(site.outputs, site.callees[0].outputs, strict=False)).get(value)
    if output is None:
        return None
    return _chosen_by_callee(output) or (output.place if output.place != Place() else None)


def check_same_place(operands: Iterable[tuple[str, Value]]) -> None:
    """Raise ValueError if two of the named values are known to be in different places."""
    placed = [(name, value, place_of(value, trust_sites=False)) for name, value in operands]
    for part, plural, way_out in (
        ("ipu", "IPUs", "ipu_copy"),
        ("tile_set", "tile sets", "io_tile_copy"),
    ):
        known = [
            (f"`{name}` ('{value.name}')", getattr(place, part))
            for name, value, place in placed
            if place is not None and getattr(place, part) is not None
        ]
        for name, where in known[1:]:
            if where != known[0][1]:
                raise ValueError(
                    f"{known[0][0]} and {name} are on different {plural}: {known[0][1]!r} and "
                    f"{where!r}. Move one with `ops.{way_out}`."
                )
