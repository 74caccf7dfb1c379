"""Steps of elementwise ops: formulas, casts and masks."""

import ast

from tests.random_programs.arithmetic.bounds import FLOATS

# What a simplifier likes to rewrite. `x` is the chain, `y` and `z` are any other operands, `s` and
# `t` have one element, and `c` and `d` are constants.
_FOR_NUMBERS = """
    x + y; y + x; x - y; y - x; x * y; y * x; x / y; y / x; x + c; c - x; x * c; x / c; c / x
    x * 0; 0 * x; x + 0; 0 - x; x - 0; x * 1; x / 1; x * -1; 0 / x; x - x; x / x; x * x; x + x
    (x + y) - x; (x - y) + y; (x + c) - c; (c - x) + d; (x + c) + (y + d); (x + s) + t; x + -y
    x * c * d; x * s * t; x * s * y; (x * c) * (y * d); x * y / y; x / y * y; x / c / d; x / s
    x / y / z; x / (y / z); (x / y) / (z / x); x * c + y * c; x * y + x * z; x / c + y / c
    x * y + z; z - x * y; x * y - y * x; x + s * c; -x * -y; -(-x); -(x - y); abs(x * x); abs(-x)
    maximum(x, y); minimum(y, x); maximum(x, c); minimum(maximum(x, c), d); maximum(x, x)
    maximum(maximum(x, c), d); maximum(minimum(x, s), t); relu(x); relu(-x); clip(x); abs(x)
    where(x > y, x, y); where(x > y, y, x); where(c > x, c, x); where(x == x, x, c); sign(x) * x
    where(x == y, y, x); where(x + c > d, x, y); where(x * c > 0, x, -x); where(x - y == 0, z, x)
    where(0 > abs(x), y, x); where(0 > x * x, y, x); where(y > z, x, 0) + where(y > z, 0, x)
    where(y > z, x * c, x); x * where(y > z, 1, 0); x + where(y > z, c, 0); x / where(y > z, c, d)
"""
_FOR_FLOATS = """
    exp(x); log(x); sqrt(x); rsqrt(x); tanh(x); sigmoid(x); gelu(x); swish(x); floor(x / c)
    exp(x) * exp(y); exp(x) / exp(y); y / exp(x); log(exp(x)); exp(log(x)); log(1 + x); exp(x) - 1
    1 / sqrt(x); y / sqrt(x); y / rsqrt(x); sqrt(x * x); sqrt(x) * sqrt(x); rsqrt(x) * rsqrt(x)
    log(sqrt(x)); log(rsqrt(x)); rsqrt(1 / x); 1 / (1 / x); abs(sqrt(x)); abs(exp(x))
    log(1 - x + c); x * sigmoid(x); tanh(x / c) * c; exp(x - maximum(x, y)); exp(-abs(x))
    1 / (1 + exp(-x)); where(isnan(x), c, x); sqrt(abs(x)); log(abs(x) + c); x * rsqrt(y * y + c)
"""
_OPERATORS = {
    "Add": "add",
    "Sub": "sub",
    "Mult": "mul",
    "Div": "div",
    "Gt": "greater",
    "Eq": "equal",
}


def _formulas(text):
    return [formula.strip() for line in text.strip().splitlines() for formula in line.split(";")]


def formula(draft, x):
    text = _FOR_FLOATS if x.dtype in FLOATS and draft.chance(0.3) else _FOR_NUMBERS
    formula = draft.rng.choice(_formulas(text))
    if draft.needs_gradient and ("sign" in formula or "floor" in formula):
        return None
    return applied(draft, formula, x=x)


def applied(draft, text, **known):
    """Apply the formula `text` to the tensors `known`, and make those that it needs besides."""
    return expression(draft, ast.parse(text, mode="eval").body, known)


def expression(draft, node, known):
    x = known["x"]
    match node:
        case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
            return draft.number(x, ast.literal_eval(node))
        case ast.Name(id=name):
            if name not in known:
                makers = {
                    "c": draft.number,
                    "d": draft.number,
                    "y": draft.partner,
                    "z": draft.partner,
                }
                known[name] = makers.get(name, lambda x: draft.source((), x.dtype))(x)
            return known[name]
        case ast.UnaryOp():
            op, operands = "negate", [node.operand]
        case ast.BinOp():
            op, operands = _OPERATORS[type(node.op).__name__], [node.left, node.right]
        case ast.Compare():
            op, operands = (
                _OPERATORS[type(node.ops[0]).__name__],
                [node.left, *node.comparators],
            )
        case ast.Call():
            op, operands = node.func.id, node.args
    dtype = "bool" if op in ("greater", "equal", "isnan") else None
    return draft.emit(op, *(expression(draft, each, known) for each in operands), dtype=dtype)


def cast(draft, x):
    y = x
    for _ in range(draft.rng.choice([1, 1, 2])):
        y = draft.converted(y, draft.dtype())
    if draft.chance(0.6):
        y = draft.converted(y, x.dtype)
        return draft.emit("sub", x, y) if draft.chance(0.4) else y
    return y


def mask(draft, x):
    y = draft.partner(x)
    mask = (
        draft.converted(y, "bool")
        if draft.chance(0.3)
        else draft.emit("greater", x, y, dtype="bool")
    )
    if draft.chance(0.3):
        mask = draft.converted(mask, draft.dtype())
    return draft.emit("mul", *draft.rng.sample([x, draft.converted(mask, x.dtype)], 2))


def scaled_add(draft, x):
    if x.dtype in FLOATS:
        factors = tuple(draft.rng.choices([1.0, 0.9, -1e-3, 3.0], k=2))
        return draft.emit("scaled_add", x, draft.like(x.shape, x.dtype), factors=factors)


def each_formula(draft, x, y, z):
    """Apply every formula that suits the dtype, and return the results."""
    texts = _formulas(_FOR_NUMBERS) + _formulas(_FOR_FLOATS) * (x.dtype in FLOATS)
    return [applied(draft, text, x=x, y=y, z=z) for text in texts]
