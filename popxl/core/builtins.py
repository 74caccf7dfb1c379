"""The ops that are not functions of their operands. Each has its own rule in `lowering/`.

| Op | Operands | Attributes |
|---|---|---|
| `CALL` | the callee's inputs | `recomputes`, if it repeats a call for a gradient |
| `REPEAT` | the callee's inputs; the first `len(outputs)` are carried | `count` |
| `REPEAT_WHILE` | the same; the first is the condition | |
| `SCAN` | carries, stacks to read rows of, the rest | `count`, `carried`, `stacks`, `reverse` |
| `CONDITIONAL` | the condition, the then inputs, the else inputs | `then_inputs`, a count |
| `HOST_LOAD` | the tensor to fill | `stream` |
| `HOST_STORE` | the tensor | `stream` |
| `REMOTE_LOAD` | the tensor to fill, the offset | `buffer` |
| `REMOTE_STORE` | the tensor, the offset | `buffer` |
| `CODE_LOAD` | | `graph`, a name |
"""

from typing import Any, NoReturn

from popxl.core.ipu_tags import on_any_ipu
from popxl.core.ir import Value
from popxl.core.op import Op


def _has_its_own_rule(*operands: Any, **attrs: Any) -> NoReturn:
    raise AssertionError("A built-in op was treated as a function of its operands.")


def _first_operand(t: Value, *others: Value, **attrs: Any) -> Value:
    return t


def _nothing(*operands: Value, **attrs: Any) -> list[Value]:
    return []


CALL = Op("call", _has_its_own_rule, _has_its_own_rule)
REPEAT = Op("repeat", _has_its_own_rule, _has_its_own_rule)
REPEAT_WHILE = Op("repeat_while", _has_its_own_rule, _has_its_own_rule)
SCAN = Op("scan", _has_its_own_rule, _has_its_own_rule)  # It stacks each output that is no carry.
CONDITIONAL = Op("conditional", _has_its_own_rule, _has_its_own_rule)
HOST_LOAD = Op("host_load", _has_its_own_rule, _first_operand)
HOST_STORE = Op("host_store", _has_its_own_rule, _nothing)
# An offset is usually computed on the compute tiles, for a transfer on the IO tiles.
REMOTE_LOAD = on_any_ipu()(Op("remote_load", _has_its_own_rule, _first_operand))
REMOTE_STORE = on_any_ipu()(Op("remote_store", _has_its_own_rule, _nothing))
CODE_LOAD = Op("remote_code_load", _has_its_own_rule, _nothing)

LOOPS = frozenset({REPEAT, REPEAT_WHILE, SCAN})
# The sites at which the data decides whether a callee runs, so that replicas may disagree.
MAY_BE_SKIPPED = frozenset({CONDITIONAL, REPEAT_WHILE})
TRANSFERS = frozenset({HOST_LOAD, HOST_STORE, REMOTE_LOAD, REMOTE_STORE, CODE_LOAD})
