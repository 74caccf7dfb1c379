"""Counting the arithmetic that a graph asks for, without compiling it.

Only matmuls, `add`, `sub`, `mul`, `div` and group and layer norms count, whether or not anything
uses their results. `Session.report` counts what is really computed.

A breakdown has the total under `"TOT"` and, for each type of op, the count of each op under its id:

    {"TOT": 72, "Add": {100: 4, "Loop_103(step)": {102: 20}}, "MatMul": {101: 48}}
"""

import math
from collections.abc import Iterator
from typing import Any, Literal

import popxl
from popxl.core.call_graph import callees_first
from popxl.core.ir import Body, Node
from popxl.utils import table_to_string
from popxl_addons.utils import _unnumbered

__all__ = [
    "evaluate_FLOPs",
    "evaluate_ir_FLOPs",
    "format_flops_scientific",
    "print_FLOPs",
    "total_FLOPs",
]

Breakdown = dict[Any, Any]

_TOTAL = "TOT"
_ELEMENTWISE = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div"}
_SITES = {"call": "Call", "repeat": "Loop", "repeat_while": "Loop", "conditional": "If"}
_EXPONENTS = {"K": 3, "M": 6, "G": 9, "T": 12}


def total_FLOPs(ir: popxl.Ir) -> int:
    """Return the total for one run, over all replicas."""
    return evaluate_ir_FLOPs(ir)[_TOTAL]


def evaluate_ir_FLOPs(ir: popxl.Ir) -> Breakdown:
    """Return the breakdown for one run, over all replicas."""
    return _scaled(evaluate_FLOPs(ir.main_graph), ir.replication_factor)


def evaluate_FLOPs(graph: popxl.Graph) -> Breakdown:
    """Return the breakdown for one execution on one replica.

    A conditional counts as its dearer branch, and a `repeat_while` as one iteration.
    """
    breakdowns: dict[Body, Breakdown] = {}
    for body in callees_first(graph._body):
        breakdown = breakdowns[body] = {_TOTAL: 0}
        for node in body.nodes:
            key: int | str = graph.ir._pb_ir.op_id(node)
            if node.callees:
                callee = max(node.callees, key=lambda callee: breakdowns[callee][_TOTAL])
                key = f"{_SITES[node.name]}_{key}({_unnumbered(callee.name)})"
                parts = _scaled(breakdowns[callee], node.attrs.get("count", 1))
                breakdown[_TOTAL] += parts.pop(_TOTAL)
            else:
                parts = _of_op(node)
                breakdown[_TOTAL] += sum(parts.values())
            for kind, part in parts.items():
                breakdown.setdefault(kind, {})[key] = part
    return breakdown


def _of_op(node: Node) -> dict[str, int]:
    """Return the op's count under its type, or nothing if it does not count."""
    match node.name:
        case name if name in _ELEMENTWISE:
            return {_ELEMENTWISE[name]: node.outputs[0].nelms}
        case "matmul" | "matmul_pow2scaled":
            return {"MatMul": 2 * node.inputs[0].shape[-1] * node.outputs[0].nelms}
        case "matmul_grad":
            # Its first operand is the gradient of the product.
            return {"MatMul": 2 * node.attrs["forward"].types[0].shape[-1] * node.inputs[0].nelms}
        case "group_norm" | "layer_norm":
            x, groups = node.inputs[0], node.attrs["groups"]
            per_group = math.prod(x.shape[-2:]) // groups
            return {"GroupNormalization": 3 * per_group + 2 * x.shape[0] * groups + 4 * x.nelms}
    return {}


def _scaled(part: Any, factor: int) -> Any:
    if isinstance(part, dict):
        return {key: _scaled(inner, factor) for key, inner in part.items()}
    return part * factor


def _counts(part: Any, *keys: str) -> Iterator[tuple[str, int]]:
    """Yield each number in part of a breakdown, with the keys that lead to it joined by dots."""
    if isinstance(part, dict):
        for key, inner in part.items():
            yield from _counts(inner, *keys, str(key))
    else:
        yield ".".join(keys), part


def format_flops_scientific(val: float, format: str = "nearest3") -> str:
    """Return a number like `0.250E+06`.

    `"K"`, `"M"`, `"G"` and `"T"` fix the exponent. `"nearest3"` takes the nearest multiple of 3.
    """
    if format == "nearest3":
        exponent = 3 * round(math.floor(math.log10(val)) / 3) if val > 0 else 0
    elif format in _EXPONENTS:
        exponent = _EXPONENTS[format]
    else:
        raise ValueError(f"`format` is {format!r}, but must be one of {['nearest3', *_EXPONENTS]}.")
    return f"{val / 10**exponent:.3f}E{exponent:+03d}"


def print_FLOPs(
    flops_breakdown: Breakdown,
    mode: Literal["type", "flat"] = "type",
    numerical_format: str = "nearest3",
) -> None:
    """Print a table, dearest first, with a row for each `"type"` of op or, if `"flat"`, each op."""
    total = flops_breakdown[_TOTAL]
    counts = {kind: dict(_counts(part, kind)) for kind, part in flops_breakdown.items()}
    if mode == "type":
        last_column = "%"
        sums = {kind: sum(ops.values()) for kind, ops in counts.items()}
        rows = [(kind, n, f"{100 * n / (total or 1):.1f}") for kind, n in sums.items()]
    elif mode == "flat":
        last_column = "Op Name"
        rows = [(kind, n, name) for kind, ops in counts.items() for name, n in ops.items()]
    else:
        raise ValueError(f'`mode` is {mode!r}, but must be "type" or "flat".')
    rows.sort(key=lambda row: row[1], reverse=True)
    if mode == "flat":
        rows.append((_TOTAL, total, ""))
    cells = [(kind, format_flops_scientific(n, numerical_format), last) for kind, n, last in rows]
    print(table_to_string([("Op Type", "FLOPs", last_column), *cells]))
