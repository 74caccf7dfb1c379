"""Steps that have a body. By default that is a chain of its own."""

from tests.random_programs.arithmetic.bounds import FLOATS
from tests.random_programs.arithmetic.program import Statement
from tests.random_programs.arithmetic.steps.collectives import perhaps_all_reduced


def call(draft, x):
    if draft.may_nest:
        site, parameter = _site(draft, "call", x)
        body = _body(draft, parameter)
        return _added(draft, site._replace(shape=body[-1].shape, dtype=body[-1].dtype, body=body))


def repeat(draft, x, step=None, **attrs):
    if draft.may_nest:
        site, parameter = _site(draft, "repeat", x, count=draft.rng.randint(1, 3), **attrs)
        return _added(draft, site._replace(body=_body(draft, parameter, step, keeps_type=True)))


def conditional(draft, x, step=None, **attrs):
    if not draft.may_nest:
        return None
    if draft.chance(0.2) and not draft.needs_gradient:
        attrs["by_ref"] = True
    condition, labels = _condition(draft, x)
    site, parameter = _site(draft, "conditional", x, condition, **attrs)
    paths, draft.paths = draft.paths, list(zip(draft.paths, labels, strict=True))
    body = _body(draft, parameter, step, keeps_type=True)
    otherwise = _body(draft, parameter, step, keeps_type=True) if draft.chance(0.7) else ()
    draft.paths = paths
    return _added(draft, site._replace(body=body, otherwise=otherwise))


def gradient(draft, x, step=None):
    if x.dtype not in FLOATS or not draft.may_nest or draft.needs_gradient:
        return None
    site, parameter = _site(draft, "gradient", x)
    draft.needs_gradient = True
    body = _body(draft, parameter, step)
    y = body[-1]
    if draft.chance(0.7):
        if draft.chance(0.3):
            passed_back = draft.emit("constant", shape=y.shape, dtype=y.dtype, value=1)
        else:
            passed_back = draft.like(y.shape, y.dtype)
        site = site._replace(operands=(x.name, passed_back.name))
    draft.needs_gradient = False
    return perhaps_all_reduced(draft, _added(draft, site._replace(body=body)))


def by_reference(draft, x, step):
    """Let `step` overwrite `x` from inside a loop or a branch."""
    return draft.rng.choice([repeat, conditional])(draft, x, step, by_ref=True)


def _site(draft, op, x, *others, **attrs):
    names = tuple(t.name for t in (x, *others))
    site = Statement(next(draft.names), x.shape, x.dtype, op, names, attrs)
    return site, x._replace(name=site.parameter, op="parameter")


def _added(draft, site):
    draft.scopes[-1].append(site)
    return site


def _body(draft, parameter, step=None, keeps_type=False):
    draft.scopes.append([parameter])
    y = step(parameter) if step else draft.chain(parameter, draft.rng.randint(1, 3))
    if y is not draft.scopes[-1][-1] or y is parameter:
        y = draft.emit("negate", y)
    if keeps_type:
        y = y if y.dtype == parameter.dtype else draft.converted(y, parameter.dtype)
        if y.shape != parameter.shape:
            total = draft.emit("sum", draft.with_rank(y, 1), shape=(1,), axes=(0,))
            draft.emit("add", parameter, draft.reshaped(total, ()))
    return tuple(draft.scopes.pop()[1:])


def _condition(draft, x):
    """Return one bool, and a label for each replica. Those with equal labels get the same bool."""
    replicas = range(draft.replicas)
    if draft.chance(0.3):
        flat = draft.with_rank(x, 1)
        first = draft.emit("gather", flat, shape=(1,), axis=0, count=1)
        return draft.emit("greater", first, draft.number(first), dtype="bool"), replicas
    source = draft.source((), "bool")
    shared = source.attrs.get("group", [0] * draft.replicas)
    return source, replicas if source.op == "input" else shared
