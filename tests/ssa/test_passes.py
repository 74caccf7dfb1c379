"""The listing, the verifier, the driver, inlining and pruning, from SSA to SSA."""

import dataclasses

import pytest

from popxl import float32, int32
from popxl._base import fallback
from popxl.errors import PopartInternalError
from popxl.ssa.inline import inline, inline_single_calls
from popxl.ssa.ir import CALL, Function, Step, Temp, all_steps
from popxl.ssa.listing import listing
from popxl.ssa.prune import prune
from popxl.ssa.rewrite import NoMatch, pattern, rewrite
from popxl.ssa.verify import verify
from tests.ssa.functions import add, after, function, mul, negate


def names(main):
    return [step.op.name for step in all_steps(main)]


@function
def both(w, a, b, c):
    return w.op(add, a, b), w.op(mul, b, c)


def test_the_listing_shows_each_function_once():
    @function
    def main(w, x):
        return [w.call(both, x, *w.call(both, x, x, x))[1]]

    assert listing(main) == (
        "function main(%0: int32[]):\n"
        "  %1: int32[], %2: int32[] = call(both, %0, %0, %0)\n"
        "  %3: int32[], %4: int32[] = call(both, %0, %1, %2)\n"
        "  return %4\n"
        "\n"
        "function both(%0: int32[], %1: int32[], %2: int32[]):\n"
        "  %3: int32[] = add(%0, %1)\n"
        "  %4: int32[] = mul(%1, %2)\n"
        "  return %3, %4\n"
    )


def test_producers_and_users():
    (a, b, _), (first, second) = both.params, both.steps
    assert both.producers == {first.outputs[0]: first, second.outputs[0]: second}
    assert [both.users[temp] for temp in (a, b, *first.outputs)] == [
        [first],
        [first, second],
        [None],
    ]


X, Y, Z = (Temp((), int32) for _ in range(3))


@pytest.mark.parametrize(
    ("steps", "results", "message"),
    [
        ([Step(negate, (Z,), (Y,), {})], [Y], "not defined before it"),
        ([Step(negate, (X,), (Y,), {})] * 2, [Y], "a second time"),
        ([], [Y], "a result is not defined"),
        ([Step(negate, (X,), (Temp((), int32, True),), {})], [X], "do not vary"),
        ([Step(CALL, (X,), (Y, Z), {}, None, (both,))], [Y], "passes 'both'"),
        ([Step(CALL, (X,) * 3, (Y, Temp((), float32)), {}, None, (both,))], [Y], "takes from"),
        ([Step(CALL, (X,), (Y,), {})], [Y], "has 0 functions"),
    ],
)
def test_the_verifier_names_the_pass_and_the_fault(steps, results, message):
    with pytest.raises(PopartInternalError, match=f"pass `mine`.*{message}"):
        verify(Function("broken", [X], steps, results), "mine")


@pattern(negate)
def cancel_negations(rewriter, step):
    inner = rewriter.producer(step.inputs[0])
    return inner.inputs if inner and inner.op is negate else None


def test_a_pattern_sees_what_earlier_matches_made_in_every_function():
    @function
    def inner(w, x):
        for _ in range(5):
            x = w.op(negate, x)
        return [x]

    @function
    def main(w, x):
        return w.loop(inner, 3, w.op(negate, w.op(negate, x)))

    assert names(after(lambda f: rewrite(f, cancel_negations), main)) == ["negate", "loop"]
    assert rewrite(both, cancel_negations) is both


def test_a_near_miss_is_logged(capfd, monkeypatch):
    @pattern(add)
    def picky(rewriter, step):
        rewriter.copy(step)
        raise NoMatch("the sum is too plain")

    monkeypatch.setenv("POPART_LOG_LEVEL", "DEBUG")
    assert names(rewrite(both, picky)) == ["add", "mul"]
    assert "`picky` does not apply" in (log := capfd.readouterr().err) and "too plain" in log


def test_a_failing_pattern_is_an_error_unless_it_is_only_for_speed(capfd, skipped_rewrites):
    @pattern(add, mul)
    def clumsy(rewriter, step):
        raise KeyError("gone")

    with pytest.raises(KeyError):
        rewrite(both, clumsy)
    optional = dataclasses.replace(clumsy, is_for_speed=True)
    with fallback.recording() as skipped:
        assert rewrite(both, optional) is both
    assert capfd.readouterr().err.count("`clumsy` failed and is skipped") == 1
    assert skipped == {"clumsy"} and skipped_rewrites == ["clumsy"] * 2
    skipped_rewrites.clear()


def test_inlining():
    @function
    def once(w, x, y):
        return w.call(both, x, y, y)

    @function
    def main(w, x, y):
        return w.call(both, x, *w.loop(once, 1, x, y))

    assert names(after(inline_single_calls, main)) == ["add", "mul", "call", "call"]
    assert names(after(lambda f: inline(f, lambda site: True), main)) == ["add", "mul"] * 2


def test_each_caller_gets_only_the_results_that_it_uses():
    @function
    def middle(w, x, y):
        return w.call(both, x, y, w.op(negate, y))

    @function
    def main(w, x, y):
        return w.call(middle, x, y)[0], w.call(both, w.op(negate, x), x, y)[1]

    pruned = after(prune, main)
    assert names(pruned) == ["add", "call", "mul", "call", "call"]
    assert [len(step.inputs) for step in pruned.steps] == [2, 2]


def test_a_loop_carries_what_later_iterations_need_and_no_more():
    @function
    def body(w, a, b, c, dead, step, unused):
        return w.op(add, a, b), w.op(add, b, c), w.op(add, c, step), w.op(mul, dead, unused)

    @function
    def main(w, x, y):
        return w.loop(body, 4, x, y, x, y, y, x)[:1]

    (loop,) = after(prune, main).steps
    assert (len(loop.inputs), len(loop.outputs), names(loop.functions[0])) == (4, 3, ["add"] * 3)


def test_a_branch_keeps_its_mask_and_reads_state_that_it_no_longer_returns():
    @function
    def then(w, active, dropped, kept, unused):
        return w.op(negate, dropped), w.op(add, kept, dropped), w.op(mul, unused, unused)

    @function
    def otherwise(w, active, dropped, kept, unused):
        return dropped, kept, unused

    @function
    def main(w, c, x, y):
        return [w.branch((then, otherwise), 2, c, c, x, y, x)[1]]

    c, x, y = main.params
    (branch,) = after(prune, main).steps
    assert (branch.inputs, branch.attrs) == ((c, c, y, x), {"threaded": 1})
    assert [names(side) for side in branch.functions] == [["add"], []]
