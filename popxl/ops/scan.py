"""A loop over the rows of tensors."""

from collections.abc import Callable
from typing import Any

from popxl._build import closures, nests
from popxl._build.graph_function import name_of
from popxl._build.sites import add_site, by_ref_positions, captured_arguments, describe
from popxl.context import get_current_graph
from popxl.core.builtins import SCAN
from popxl.core.op import Spec
from popxl.ops._shared.numbers import as_int
from popxl.tensor import Tensor, constant, value_in

__all__ = ["scan"]


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`. Return `carry` and the stacked `y`.

    It is `jax.lax.scan`: one loop on the device, with a gradient. `f` is called once, and may use
    and update the tensors around it.

    Args:
        f: Returns a carry of the same structure and types, and a `y` to stack.
        carry: The first carry. It, `xs` and `y` are each a tensor, None, or a nest of dicts, lists
            and tuples of those. Numbers and arrays become constants.
        xs: What to loop over, along the first axis.
        length: The number of iterations. It is needed if `xs` holds no tensor.
        reverse: Start at the last row. Row `i` of the result still belongs to row `i` of `xs`.
    """
    carry, xs = closures.with_constants(carry, "carry"), closures.with_constants(xs, "xs")
    parent = get_current_graph()._body
    initial = [value_in(parent, "carry", t) for t in nests.leaves(carry, Tensor)]
    stacks = [value_in(parent, "xs", t) for t in nests.leaves(xs, Tensor)]
    count = _count(xs, length)

    def row_of(path: nests.Path, t: Tensor | None) -> Tensor | None:
        return None if t is None else closures.input_like(Spec(t.shape[1:], t.dtype), ("x", *path))

    def iteration(before: Any) -> tuple[Any, Any]:
        # `f` may change the containers that it is given.
        model = nests.mapped(lambda _, leaf: leaf, before)
        returned = f(before, nests.mapped(row_of, xs))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(
                f"`{name_of(f)}` must return a pair `(carry, y)`, but returned {returned!r}. Use "
                "None for a part that it does not need."
            )
        return _carried_like(model, returned[0]), closures.with_constants(returned[1], "y")

    step = closures.trace(iteration, carry, name=name_of(f))
    operands = [*initial, *stacks, *captured_arguments(step.body).values()]
    attrs = {"count": count, "carried": len(initial), "stacks": len(stacks)}
    by_ref = by_ref_positions(step.body, operands)
    site = add_site(SCAN, (step.body,), operands, by_ref, **attrs, reverse=bool(reverse))
    return step.results(site.outputs)


def _count(xs: Any, length: int | None) -> int:
    lengths = {} if length is None else {as_int("length", length): "`length` is"}
    for path, t in nests.items(xs):
        if t is not None and not t.shape:
            raise ValueError(f"`{nests.spelled('xs', path)}` is a scalar, so it has no rows.")
        if t is not None:
            lengths.setdefault(len(t), f"`{nests.spelled('xs', path)}` has a length of")
    if not lengths:
        raise ValueError("`xs` holds no tensor, so `scan` needs a `length`.")
    if len(lengths) > 1 or min(lengths) < 0:
        found = " and ".join(f"{source} {count}" for count, source in lengths.items())
        raise ValueError(f"`scan` needs one length, which is not negative, but {found}.")
    return next(iter(lengths))


def _carried_like(before: Any, after: Any) -> Any:
    """Return the carry `after` in the structure and the order of `before`."""
    found = nests.matched(before, after, "carry", TypeError)
    for i, ((path, old), new) in enumerate(zip(nests.items(before), found, strict=True)):
        if old is not None and not isinstance(new, Tensor | None) and not nests.is_nest(new):
            new = found[i] = constant(new, old.dtype)
        if _type_of(old) != _type_of(new):
            raise TypeError(
                f"`{nests.spelled('carry', path)}` is {_type_of(old)} before an iteration, but "
                f"{_type_of(new)} after it. Start with a carry of the type that `f` returns."
            )
    return nests.refilled(before, object, found)


def _type_of(x: Any) -> str:
    return describe(Spec(x.shape, x.dtype)) if isinstance(x, Tensor) else repr(x)
