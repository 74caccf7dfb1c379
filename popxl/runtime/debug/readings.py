"""Choosing the tensors to watch, and collecting their values."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from popxl.core.ir import Body, Kind, Slot, Value
from popxl.tensor import Tensor

Wanted = Iterable[Tensor | str] | Tensor | str

_NAMES_LISTED = 8


class Readings:
    """The values that one tensor has had on each replica. It is a `Watcher`."""

    def __init__(self, value: Value) -> None:
        self._value = value
        self._arrays: dict[int, list[np.ndarray]] = defaultdict(list)

    def __call__(self, replica: int, array: np.ndarray) -> None:
        """Note a value."""
        self._arrays[replica].append(array)

    def of(self, replica: int) -> np.ndarray:
        """Return a replica's values, stacked in the order in which they were computed."""
        arrays, value = self._arrays[replica], self._value
        return np.stack(arrays) if arrays else np.empty((0, *value.shape), value.dtype.as_numpy())

    def clear(self) -> None:
        """Forget the values."""
        self._arrays.clear()


def find_values(wanted: Wanted, bodies: Sequence[Body]) -> dict[Tensor | str, Value]:
    """Return the value for each tensor or name. `bodies` ends with the root that runs the rest."""
    if isinstance(wanted, str | Tensor):
        wanted = [wanted]
    found = {}
    for key in wanted:
        if not isinstance(key, str | Tensor):
            raise TypeError(
                f"`watch` takes tensors or their names, and then the inputs, but was given {key!r} "
                "as a tensor."
            )
        found[key] = _named(key, bodies) if isinstance(key, str) else key._value
        _require_computed(found[key], bodies)
    return found


def _named(name: str, bodies: Sequence[Body]) -> Value:
    root = bodies[-1]
    values = [v for body in bodies for v in body.values.values() if v.kind is not Kind.STREAM]
    if root is not root.program.main:
        values += filter(root.can_use, root.program.main.values.values())
    matches = [v for v in values if v.id == name] or [v for v in values if v.name == name]
    if len(matches) == 1:
        return matches[0]
    if matches:
        ids = ", ".join(repr(value.id) for value in matches[:_NAMES_LISTED])
        more = ", ..." * (len(matches) > _NAMES_LISTED)
        raise ValueError(f"Several graphs have a tensor {name!r}. Pass one of {ids}{more}.")
    names = list(dict.fromkeys(value.name for value in values))
    similar = [each for each in names if name in each] or difflib.get_close_matches(name, names)
    hint = f" Did you mean one of {similar[:_NAMES_LISTED]}?" if similar else ""
    raise ValueError(
        f"No tensor of {root}, or of a graph that it runs, is called {name!r}.{hint} "
        "`ir.listing()` shows all names."
    )


def _require_computed(value: Value, bodies: Sequence[Body]) -> None:
    root = bodies[-1]
    if value.body.program is not root.program:
        raise ValueError(f"The tensor '{value.id}' belongs to another Ir.")
    if value.body not in bodies and not root.can_use(value):
        raise ValueError(
            f"The tensor '{value.id}' is in {value.body}, which {root} never runs. Pass the "
            "`entry_point` that does."
        )
    weight = root.program.weights.get(value)
    if weight is not None and weight.location is not value:
        part = "the result of `remote_load`" if isinstance(weight.location, Slot) else "its shard"
        raise ValueError(
            f"No replica holds the variable '{value.id}' as a tensor. Watch {part}, or use "
            "`get_tensor_data`."
        )
