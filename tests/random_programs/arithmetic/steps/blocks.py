"""Steps that have a body, which is a chain of its own."""

from tests.random_programs.arithmetic.bounds import FLOATS
from tests.random_programs.arithmetic.program import Statement
from tests.random_programs.arithmetic.steps.collectives import perhaps_all_reduced


def block(draft, op, x, **attrs):
    statement = Statement(next(draft.names), x.shape, x.dtype, op, (x.name,), attrs)
    parameter = x._replace(name=statement.parameter)
    draft.scopes.append([parameter])
    y = draft.chain(parameter, draft.rng.randint(1, 3))
    if y is parameter:
        y = draft.emit("negate", y)
    if op == "repeat":
        y = y if y.dtype == x.dtype else draft.converted(y, x.dtype)
        if y.shape != x.shape:
            total = draft.emit("sum", draft.with_rank(y, 1), shape=(1,), axes=(0,))
            y = draft.emit("add", parameter, draft.reshaped(total, ()))
    statement = statement._replace(body=tuple(draft.scopes.pop()[1:]))
    if op != "gradient":
        statement = statement._replace(shape=y.shape, dtype=y.dtype)
    elif draft.chance(0.7):
        if draft.chance(0.3):
            passed_back = draft.emit("constant", shape=y.shape, dtype=y.dtype, value=1)
        else:
            passed_back = draft.like(y.shape, y.dtype)
        statement = statement._replace(operands=(x.name, passed_back.name))
    draft.scopes[-1].append(statement)
    return statement


def call(draft, x):
    if draft.may_nest:
        return block(draft, "call", x)


def repeat(draft, x):
    if draft.may_nest:
        return block(draft, "repeat", x, count=draft.rng.randint(1, 3))


def gradient(draft, x):
    if x.dtype in FLOATS and draft.may_nest and not draft.needs_gradient:
        draft.needs_gradient = True
        grad = block(draft, "gradient", x)
        draft.needs_gradient = False
        return perhaps_all_reduced(draft, grad)
