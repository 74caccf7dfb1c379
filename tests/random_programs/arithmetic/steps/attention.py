"""A step of masked attention, with NaN and infinities planted behind the mask."""

import math
from typing import NamedTuple

from tests.random_programs.arithmetic.bounds import FLOATS
from tests.random_programs.arithmetic.steps import blocks

# Heads, queries and keys, from which a CPU uses its fused kernel. Some do not fill their tiles.
_FUSED = ((1, 1024, 1024), (4, 512, 512), (16, 128, 512), (2, 700, 777), (8, 130, 1030))


class _Sizes(NamedTuple):
    batch: tuple[int, ...]
    heads: int
    groups: int
    queries: int
    keys: int
    depth: int
    value_depth: int

    @property
    def operands(self):
        return (
            (*self.batch, self.heads, self.queries, self.depth),
            (*self.batch, self.groups, self.keys, self.depth),
            (*self.batch, self.groups, self.keys, self.value_depth),
        )

    @property
    def scores(self):
        return (*self.batch, self.heads, self.queries, self.keys)


def attention(draft, x):
    if x.dtype not in FLOATS:
        return None
    is_written = draft.chance(0.45)
    sizes = _sizes(draft, is_written)
    # Which of the queries, keys, values and an added mask are made from the chain.
    roles = draft.rng.choice([{0}, {0}, {1}, {2}, {0, 1, 2}, {1, 2}, {0, 3}])

    def attend(x):
        return _attend(draft, x, roles, sizes, is_written)

    x = draft.perhaps_fresh(x, sizes.operands[min(roles)])
    return draft.watch((draft.chance(0.45) and blocks.gradient(draft, x, attend)) or attend(x))


def _sizes(draft, is_written):
    rng, batch = draft.rng, ()
    depth, value_depth = rng.choices([1, 4, 8, 8, 16], k=2)
    if draft.replicas <= 4 and draft.chance(0.1):
        heads, queries, keys = rng.choice(_FUSED)
    elif not is_written and draft.chance(0.4):  # A cache, which a CPU reads a block at a time.
        heads, queries = rng.choice([1, 2, 4]), rng.choice([1, 1, 1, 3, 70])
        keys = rng.choice([256, 257, 300, 512, 600])
    else:
        batch, heads = rng.choice([(), (), (2,)]), rng.choice([1, 2, 4, 6])
        queries, keys = rng.choices([1, 2, 5, 16, 16, 33], k=2)
    # Written out, heads are shared only by broadcasting.
    groups = rng.choice([heads, 1] if is_written else [heads, *draft.divisors(heads)])
    return _Sizes(batch, heads, groups, queries, keys, depth, value_depth)


def _attend(draft, x, roles, sizes, is_written):
    rng = draft.rng
    q, k, v = (
        draft.fitted(x, shape) if role in roles else draft.mostly_tame(shape, x.dtype)
        for role, shape in enumerate(sizes.operands)
    )
    # No query sees a key from `filled` on, unless the mask is only causal.
    filled = rng.choice([sizes.keys, *(rng.randint(1, sizes.keys) for _ in range(3))])
    # Written out, a hidden NaN spoils most of a gradient, which leaves little else to check.
    if draft.chance(0.3 if is_written and draft.needs_gradient else 0.6):
        # From half of `filled` on, a key is hidden from only some of the queries.
        start = min(rng.choice([filled, filled, filled * 3 // 4]), sizes.keys - 1)
        k = _poisoned(draft, k, start) if draft.chance(0.7) else k
        v = _poisoned(draft, v, start) if draft.chance(0.2 if is_written else 0.7) else v
    q = _poisoned(draft, q, 0) if draft.chance(0.1) else q

    selects = draft.chance(0.7)
    attrs = {"selects": selects, "scale": rng.choice([1, sizes.depth**-0.5, 0.3])}
    hidden = rng.choice([-math.inf, -math.inf, -math.inf, -1e4, -2.0])
    dtype = "bool" if selects else x.dtype if is_written else rng.choice([x.dtype, "float32"])
    cleans = selects and draft.chance(0.6)
    has_empty_rows = draft.chance(0.6 if cleans or not is_written else 0.15)
    masks = [_mask(draft, sizes, dtype, hidden, filled=filled, empty_rows=0.2 * has_empty_rows)]
    if 3 in roles and dtype == x.dtype and math.prod(masks[0].shape) <= draft.limit:
        masks = [draft.emit("add", draft.fitted(x, masks[0].shape), masks[0])]
    if is_written:
        attrs |= {"held_in": x.dtype, "hidden": hidden, "cleans": cleans}
    elif draft.chance(0.3):
        attrs["is_causal"], masks = True, rng.choice([masks, []])
    op, shape = "written_attention" if is_written else "attention", sizes.scores[:-1]
    return draft.emit(op, q, k, v, *masks, shape=(*shape, v.shape[-1]), dtype=x.dtype, **attrs)


def _mask(draft, sizes, dtype, hidden, **rows):
    rng, attrs = draft.rng, {} if dtype == "bool" else {"hidden": hidden}
    if draft.chance(0.25):
        op = rng.choice(["constant", "constant", None])
        return draft.source(sizes.scores[-2:], dtype, op, pattern="causal", **attrs)
    shape = (*(rng.choice([1, n]) for n in sizes.scores[:-2]), *sizes.scores[-2:])
    shape = rng.choice([shape, shape, shape[-2:], shape[-1:], (*shape[:-2], 1, sizes.keys)])
    if dtype != "bool":
        attrs["bias"] = rng.choice([0, 2])
    return draft.source(
        shape, dtype, pattern=rng.choice(["prefixes", "scattered"]), **attrs, **rows
    )


def _poisoned(draft, x, start):
    """Return `x` with a few elements that are not finite, in the tokens from `start` on."""
    spots = draft.source(x.shape, "bool", pattern="spots", start=start)
    poison = draft.number(x, draft.rng.choice([math.nan, math.nan, math.inf, -math.inf]))
    return draft.emit("where", spots, poison, x)
