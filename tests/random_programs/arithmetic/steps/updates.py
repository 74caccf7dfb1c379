"""Steps that overwrite a tensor: the chain's own, or an accumulator that it is added to."""

from tests.random_programs.arithmetic.bounds import FLOATS
from tests.random_programs.arithmetic.operations import UPDATES
from tests.random_programs.arithmetic.steps import arrays, blocks, formulas
from tests.random_programs.arithmetic.steps.collectives import perhaps_all_reduced

_FACTORS = (0, 0, 1, -1, 0.5, 0.9, 0.999, -1e-3, -0.3, 3)
_STEPS = (0, 0, 0, 1, 2, 7, 1000)


def update(draft, x):
    if draft.needs_gradient:
        return None
    if draft.chance(0.5):
        # The new value is made first, from the old one. So an earlier op reads the target.
        new = formulas.formula(draft, x) if draft.chance(0.6) else draft.like(x.shape, x.dtype)
        return _overwrite(draft, x, new)
    x = arrays.product(draft, x) if draft.chance(0.3) else x
    total = _accumulator(draft, x)
    if draft.chance(0.5):
        draft.watch(formulas.formula(draft, total))
    if draft.may_nest and draft.chance(0.4):
        result = blocks.by_reference(draft, total, lambda target: _overwrite(draft, target, x))
    else:
        result = _overwrite(draft, total, x)
    if total.op == "variable" and draft.chance(0.5):
        draft.watch(result, "state")
    return perhaps_all_reduced(draft, result)


def _accumulator(draft, x):
    dtype = draft.rng.choice([x.dtype, x.dtype, *FLOATS]) if x.dtype in FLOATS else x.dtype
    if draft.chance(0.4):
        return draft.like(x.shape, dtype)
    # What is left from an overflow must not survive a restart.
    return draft.source(x.shape, dtype, "variable", extremes=draft.rng.choice([0, 60]))


def _overwrite(draft, target, new):
    op = draft.rng.choice(["add_", *UPDATES]) if target.dtype in FLOATS else "add_"
    if op == "add_":
        new = new if new.dtype == target.dtype else draft.converted(new, target.dtype)
        return draft.emit(op, target, new)
    operands, factors = [target] if op == "accumulator_scale_" else [target, new], []
    for _ in range(2 if op == "scaled_add_" else 1):
        choices = _STEPS if op == "accumulate_mean_" else _FACTORS
        if draft.chance(0.5):
            factors.append(draft.rng.choice(choices))
        else:
            dtype = draft.rng.choice(["float32", "uint32" if choices is _STEPS else "float32"])
            operands.append(draft.source((), dtype, among=choices))
            factors.append(None)
    return draft.emit(op, *operands, dtype=target.dtype, factors=tuple(factors))
