"""Running a one-way branch as a loop of one iteration or none.

    state = branch(c, side, skip)   ->   while c:
                                             c, state = False, side(state)

XLA updates in place what a loop carries. What a branch writes, it copies on the way in and again
on the way out: a whole cache or remote buffer, for the sake of one row.
"""

from collections.abc import Sequence

from jax import Array

from popxl.lowering.functionalise.scope import FLAG, full
from popxl.ssa.ir import BRANCH, CALL, LOOP, Builder, Function, Step, Temp, internal_op
from popxl.ssa.rewrite import Rewriter, pattern, rewrite


def one_way_branches_as_loops(main: Function) -> Function:
    """Replace each one-way branch that writes state. Run it once folding has predicated them."""
    return rewrite(main, _as_loop)


@internal_op
def _as_flag(predicate: Array) -> Array:
    return predicate.reshape(())


@pattern(BRANCH)
def _as_loop(rewriter: Rewriter, site: Step) -> Sequence[Temp] | None:
    (side, skip), threaded = site.functions, site.attrs["threaded"]
    if not site.attrs.get("is_one_way") or set(side.results[:threaded]) <= set(side.params):
        return None
    predicate, *operands = site.inputs
    is_taken = rewriter.emit(_as_flag, predicate, out=FLAG)
    if_skipped = rewriter.emit_all(CALL, operands, site.outputs, {}, (skip,))

    carried = [Temp(result.shape, result.dtype, result.varying) for result in side.results]
    for i, param in enumerate(side.params[1 : 1 + threaded]):
        # Where folding has widened the result, the side goes on reading the original.
        if param.varying == carried[i].varying:
            carried[i] = param
    is_carried = set(carried)
    fixed = {p: x for p, x in zip(side.params, operands, strict=True) if p not in is_carried}
    builder = Builder(list(side.steps), site.node)
    params = [Temp(FLAG.shape, FLAG.dtype), *carried, *fixed]
    body = builder.finish(side.name, params, [full(builder, FLAG, False), *side.results])
    inputs = [is_taken, *if_skipped, *fixed.values()]
    return rewriter.emit_all(LOOP, inputs, body.results, {"count": None}, (body,))[1:]
