"""An op's own loops and branches, as sites whose functions the passes can reach.

They occur in custom ops, and in ops and kernels that work block by block. Like the program's sites,
each takes any number of further inputs at the end, and passes them on to its functions unchanged.

| Op | Inputs | Functions |
|---|---|---|
| `SCAN` | `carried` values, then `stacks` | One, from those and a row of each stack to the same |
| `WHILE` | the carried values | The condition and the body |
| `SWITCH` | an index, then the parameters | One for each index |
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jax import Array, lax

from popxl.ssa.ir import Function, Primitive, Step, Temp
from popxl.xla.primitives import names

SCAN, WHILE, SWITCH = names("scan while cond")

Run = Callable[..., list[Array]]  # From a function and its arguments to its results.


def is_own_site(step: Step) -> bool:
    """Whether `step` is one of these."""
    return bool(step.functions) and isinstance(step.op, Primitive)


def as_site(step: Step, read: Callable[[Any], Function]) -> Step | None:
    """Return a primitive's step as a site, if it is one of these. `read` converts a jaxpr."""
    params = step.attrs
    if step.op == SCAN:
        return _scan_site(step, read(params["jaxpr"]))
    if step.op == WHILE:
        return _while_site(step, read(params["cond_jaxpr"]), read(params["body_jaxpr"]))
    # With `branches_platforms`, each branch can be lowered only for its own platform.
    if step.op == SWITCH and "branches_platforms" not in params:
        return replace(step, attrs={}, functions=tuple(map(read, params["branches"])))
    return None


def _scan_site(step: Step, body: Function) -> Step:
    def unstacked(outside: Sequence[Temp], inside: Sequence[Temp]) -> int:
        return sum(a.shape == b.shape for a, b in zip(outside, inside, strict=True))

    # The parameters that hold these counts differ between versions of JAX.
    carried, whole = unstacked(step.outputs, body.results), unstacked(step.inputs, body.params)
    fixed = whole - carried
    attrs = {key: step.attrs[key] for key in ("length", "reverse", "unroll")}
    return replace(
        step,
        inputs=(*step.inputs[fixed:], *step.inputs[:fixed]),
        attrs=attrs | {"carried": carried, "stacks": len(step.inputs) - whole},
        functions=(replace(body, params=[*body.params[fixed:], *body.params[:fixed]]),),
    )


def _while_site(step: Step, condition: Function, body: Function) -> Step:
    middle = step.attrs["cond_nconsts"]
    end = middle + step.attrs["body_nconsts"]
    unused = [Temp(temp.shape, temp.dtype) for temp in step.inputs[:end]]
    for_condition = [*condition.params[middle:], *condition.params[:middle], *unused[middle:]]
    for_body = [*body.params[end - middle :], *unused[:middle], *body.params[: end - middle]]
    functions = replace(condition, params=for_condition), replace(body, params=for_body)
    inputs = *step.inputs[end:], *step.inputs[:end]
    return replace(step, inputs=inputs, attrs={}, functions=functions)


def _scan(site: Step, run: Run, arrays: list[Array]) -> list[Array]:
    attrs = dict(site.attrs)
    carried = attrs.pop("carried")
    end = carried + attrs.pop("stacks")

    def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = run(site.functions[0], *carry, *rows, *arrays[end:])
        return results[:carried], results[carried:]

    carry, stacked = lax.scan(step, arrays[:carried], arrays[carried:end], **attrs)
    return [*carry, *stacked]


def _while(site: Step, run: Run, arrays: list[Array]) -> list[Array]:
    (condition, body), carried = site.functions, len(site.outputs)

    def goes_on(carry: list[Array]) -> Array:
        return run(condition, *carry, *arrays[carried:])[0]

    def step(carry: list[Array]) -> list[Array]:
        results = run(body, *carry, *arrays[carried:])
        if not condition.results[0].shape:
            return results
        # Under `vmap` each row has its own condition, and keeps its values once that fails.
        rows = goes_on(carry)
        return [
            lax.select(lax.broadcast_in_dim(rows, new.shape, range(rows.ndim)), new, old)
            for new, old in zip(results, carry, strict=True)
        ]

    return lax.while_loop(lambda carry: goes_on(carry).any(), step, arrays[:carried])


def _switch(site: Step, run: Run, arrays: list[Array]) -> list[Array]:
    index, *operands = arrays
    return lax.switch(index, [lambda side=side: run(side, *operands) for side in site.functions])


# Each runs a site on JAX's arrays.
EMITTERS = {SCAN: _scan, WHILE: _while, SWITCH: _switch}
