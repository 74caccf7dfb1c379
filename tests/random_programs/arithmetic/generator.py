"""Makes a program from a seed: chains of steps, each of which takes the result of the last."""

from tests.random_programs.arithmetic.bounds import FLOATS
from tests.random_programs.arithmetic.draft import MOST_ELEMENTS, Draft
from tests.random_programs.arithmetic.program import Output, Program
from tests.random_programs.arithmetic.steps import (
    arrays,
    attention,
    blocks,
    collectives,
    convolutions,
    formulas,
    sums,
    updates,
)

# The weight of each step, by family.
FAMILIES = {
    "formulas": {
        formulas.formula: 10,
        formulas.cast: 2,
        formulas.mask: 1,
        formulas.scaled_add: 0.5,
    },
    "arrays": {
        arrays.reduction: 3,
        arrays.move: 3,
        arrays.matmul: 2,
        arrays.pool: 1,
        arrays.cumsum: 0.3,
    },
    "collectives": {collectives.collective: 3},
    "blocks": {blocks.call: 0.7, blocks.repeat: 1, blocks.gradient: 3},
    "conditionals": {blocks.conditional: 1.2},
    "updates": {updates.update: 2},
    "attention": {attention.attention: 1.5},
    "convolutions": {convolutions.convolution: 1.2},
    "sums": {sums.wide_sum: 1.2, sums.difference: 1.5},
}


def _steps(focus=None):
    return {
        step: weight * (10 if name == focus else 1)
        for name, family in FAMILIES.items()
        for step, weight in family.items()
    }


def generate(seed, focus=None):
    """Return the program of `seed`. The steps of the family `focus` are 10 times as likely."""
    draft = Draft(seed, _steps(focus))
    rng, outputs = draft.rng, draft.outputs
    for _ in range(rng.randint(2, 4)):
        old = [t for t in draft.scopes[0] if draft.can_start_a_chain(t)]
        if old and draft.chance(0.3):
            x = rng.choice(old)
        else:
            x = draft.source(draft.shape(), draft.dtype())
        draft.watch(draft.chain(x, rng.randint(1, 5)))
    share = rng.choice([0, 0.1, 0.3])
    for t in draft.scopes[0]:
        if t.operands and t.dtype != "bool" and draft.chance(share):
            routes = rng.sample(["plain", "negated", "transposed"], rng.randint(1, 2))
            outputs += [Output(t.name, route) for route in routes]
    return draft.program()


def one_step(seed, family):
    """Return a program that is one step of `family`, from a source. It must apply to floats."""
    draft = Draft(seed, _steps())
    x = draft.source(draft.shape(), draft.rng.choice(FLOATS))
    draft.watch(draft.chain(x, 1, FAMILIES[family]))
    return draft.program()


def every_formula(seed, dtype, shape):
    """Return a program that applies each formula once, to arrays full of extreme values."""
    draft = Draft(seed, {})
    draft.replicas, draft.extremes = 1, MOST_ELEMENTS
    attrs = {"kind": "normal", "extremes": MOST_ELEMENTS}
    operands = [draft.emit("input", shape=shape, dtype=dtype, **attrs, seed=i) for i in range(3)]
    outputs = tuple(Output(t.name) for t in formulas.each_formula(draft, *operands))
    return Program(1, 1, tuple(draft.scopes[0]), outputs)
