"""Matching the tensors of a checkpoint with variables, and checking all before any is written."""

import contextlib
import os
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from popxl import dtypes
from popxl._base import pages
from popxl.core.host_copy import HostCopy
from popxl.core.ir import Weight
from popxl.core.op import Shape
from popxl.runtime.state.checkpoint.files import Stored, bytes_of, tensors_at
from popxl.runtime.state.writes import Fill

Rename = Mapping[str, str | None] | Callable[[str], str | None]
SplitAxes = Mapping[str, int | None] | Callable[[str], int | None]

# A longer list of problems is summarised, by a few of each kind.
_LONGEST_LIST, _EXAMPLES = 12, 3


class Loaded(NamedTuple):
    """What `Session.load_variables` left out.

    Attributes:
        missing: The variables that the checkpoint lacks, which keep their values.
        unused: The tensors that went to no variable, under their names in the checkpoint.
    """

    missing: list[str]
    unused: list[str]


class _Kind(NamedTuple):
    """A kind of problem: how several are counted, and the way out."""

    plural: str
    advice: str = ""


_PARTIAL = "Pass `rename` to match other names, or `strict=False` to load a part."
_MISSING = _Kind("variables are not in the file", _PARTIAL)
_UNUSED = _Kind("tensors are only in the file", _PARTIAL)
_CLASH = _Kind("tensors are renamed to a name that is taken")
_OTHER_TYPE = _Kind("variables differ in shape or dtype")
_OTHER_FLOAT = _Kind("variables have another float type", "Pass `convert=True` to convert floats.")
_OTHER_SPLIT = _Kind("variables are split otherwise", "Pass `split_axes` to load another split.")
_DAMAGED = _Kind("tensors do not match their checksums")
_OVERFLOW = _Kind("tensors overflow", "Give those variables a wider type.")
_FROZEN = _Kind("variables are read-only")

_Problems = list[tuple[_Kind, str]]


@dataclass(frozen=True)
class _Match:
    """A stored tensor, its variable, and the axis of `weight.value.shape` that is split, if any."""

    stored: Stored
    weight: Weight
    axis: int | None
    may_map: bool

    @property
    def name(self) -> str:
        return self.weight.value.name

    @property
    def is_mapped(self) -> bool:
        """Whether the file's bytes can serve as they are. A `np.memmap` stays the host copy."""
        host = self.weight.host_copy
        is_alike = self._is_in_order and self.stored.native == self.weight.value.dtype._native
        return (
            self.may_map
            and is_alike
            and not host.is_file
            and host.array.nbytes >= pages.LARGE_BYTES
        )

    @property
    def _is_in_order(self) -> bool:
        """Parts of the first axis lie in memory just as their whole does."""
        return self.stored.shape == self.weight.host.shape or self.axis == 0

    def load(self, host: HostCopy) -> None:
        """Overwrite the host copy."""
        if self.is_mapped:
            mapping, like = self.stored.mapping(), host.array
            host.map(
                np.ndarray(like.shape, like.dtype, mapping.pages, self.stored.span.start), mapping
            )
        else:
            self.fill(host.for_writing())

    def mismatch(self, convert: bool) -> _Kind | None:
        """Return what keeps the tensor from fitting, judged by its type alone."""
        ours, theirs = self.weight.value.dtype, dtypes._BY_NAME.get(self.stored.dtype)
        if self.stored.shape != self.weight.host.shape:
            if self.axis is None:
                rank = self.weight.value.rank
                may_fit = any(self._joins_alike(axis) for axis in range(rank))
                return _OTHER_SPLIT if may_fit else _OTHER_TYPE
            if not self._joins_alike(self.axis):
                return _OTHER_TYPE
        if theirs is ours or (theirs and theirs is self.weight.widens):
            return None
        if not (self.stored.is_floating_point and ours.is_floating_point):
            return _OTHER_TYPE
        return None if convert else _OTHER_FLOAT

    def _joins_alike(self, axis: int) -> bool:
        rank = self.weight.value.rank
        return _joined(self.stored.shape, rank, axis) == _joined(self.weight.host.shape, rank, axis)

    def problems_in_data(self) -> Iterator[tuple[_Kind, str]]:
        """Read the data, where there is something to check, and yield what is wrong with it."""
        stored, host, dtype = self.stored, self.weight.host, self.weight.value.dtype
        if stored.crc32 is not None and not self.is_mapped:
            crc32 = 0
            for chunk in stored.chunks():
                crc32 = zlib.crc32(chunk, crc32)
            if crc32 != stored.crc32:
                yield _DAMAGED, f"'{self.name}' does not match its checksum."
                return
        if (value := self._first_overflow()) is not None:
            yield _OVERFLOW, f"'{self.name}' is {dtype.name}, which cannot hold the file's {value}."
        elif self.weight.host_copy.is_read_only:
            wanted = np.empty(host.shape, host.dtype)
            self.fill(wanted)
            if not np.array_equal(bytes_of(wanted), bytes_of(host)):
                remedy = "Open it with 'r+'."
                yield _FROZEN, f"'{self.name}' has other values in a read-only np.memmap. {remedy}"

    def _first_overflow(self) -> float | None:
        """Return a value that the conversion would turn into an infinity or a NaN."""
        source, target = self.stored.native, self.weight.value.dtype
        if source == target._native:
            return None
        # Our float8 types have no infinity, so they lose those whatever their range.
        if _largest(source) <= _largest(target._native) and not target._is_float8:
            return None
        for given, converted in self._pieces():
            with np.errstate(invalid="ignore"):
                is_new_nan = np.isnan(converted) & ~np.isnan(given)
                lost = is_new_nan | (np.isinf(converted) & np.isfinite(given))
            if lost.any():
                return float(given[lost][0])
        return None

    def _pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each flat piece of the data as it is stored, and in the variable's dtype."""
        source, target = self.stored.native, self.weight.value.dtype._native
        for chunk in self.stored.chunks():
            given = converted = np.frombuffer(chunk, source)
            if source != target:
                # NumPy has no direct cast between some of the narrow types.
                exact = given.astype(np.float32) if given.itemsize < 4 else given
                with np.errstate(over="ignore", invalid="ignore"):
                    converted = exact.astype(target, copy=False)
            yield given, converted

    def fill(self, host: np.ndarray) -> None:
        """Write the tensor into an array like the host copy."""
        host = np.asarray(host).view(self.weight.value.dtype._native)
        shape, rank = self.stored.shape, self.weight.value.rank
        is_in_order = self._is_in_order
        data = host if is_in_order else np.empty(shape, host.dtype)
        flat, start = data.reshape(-1), 0
        for _, piece in self._pieces():
            flat[start : start + len(piece)] = piece
            start += len(piece)
        if not is_in_order:
            assert self.axis is not None
            whole = np.concatenate(list(data), self.axis) if data.ndim > rank else data
            parts = host if host.ndim > rank else host[None]
            np.stack(np.split(whole, len(parts), self.axis), out=parts)


def _largest(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def _joined(shape: Shape, rank: int, axis: int) -> Shape | None:
    """Return the shape of the whole that has `rank` axes, given its own or that of its parts."""
    if len(shape) != rank + 1:
        return shape if len(shape) == rank else None
    parts, *sizes = shape
    sizes[axis] *= parts
    return tuple(sizes)


@contextlib.contextmanager
def opened(
    path: Path,
    weights: Collection[Weight],
    strict: bool,
    rename: Rename | None,
    convert: bool,
    split_axes: SplitAxes | None,
    may_map: bool,
) -> Iterator[tuple[dict[Weight, Fill | None], Loaded]]:
    """Check that `path` is whole and fits `weights`. Yield what fills each, and what is left out.

    A read-only host copy that already holds the right values has None for its fill.
    """
    path, by_name = Path(os.path.expanduser(path)), {w.value.name: w for w in weights}
    name_for, axes = _as_function("rename", rename, lambda key: key), _axes(split_axes, by_name)
    with contextlib.ExitStack() as files:
        stored = tensors_at(path, files)
        names = {key: _checked_name(key, name_for(key)) for key in stored}
        keys = {name: key for key, name in reversed(names.items()) if name in by_name}
        matches = {
            n: _Match(stored[keys[n]], w, axes[n], may_map) for n, w in by_name.items() if n in keys
        }

        problems: _Problems = []
        for name in by_name:
            if name in matches:
                problems += _type_problems(matches[name], convert)
            elif strict:
                problems.append((_MISSING, f"'{name}' is not in the file."))
        for key, new in names.items():
            if new in keys and keys[new] != key:
                problems.append((_CLASH, f"'{keys[new]}' and '{key}' both become '{new}'."))
            elif strict and new is not None and new not in keys:
                renamed = "" if new == key else f", renamed to '{new}',"
                problems.append((_UNUSED, f"'{key}'{renamed} is only in the file."))
        _refuse(path, "does not fit the Ir", problems)

        problems = [problem for match in matches.values() for problem in match.problems_in_data()]
        _refuse(path, "is damaged", [problem for problem in problems if problem[0] is _DAMAGED])
        _refuse(path, "cannot be loaded", problems)

        fills: dict[Weight, Fill | None] = {
            m.weight: None if m.weight.host_copy.is_read_only else m.load for m in matches.values()
        }
        missing = [name for name in by_name if name not in keys]
        yield fills, Loaded(missing, [key for key, name in names.items() if name not in keys])


def _as_function(argument: str, table: Any, default: Callable[[str], Any]) -> Callable[[str], Any]:
    if table is None:
        return default
    if isinstance(table, Mapping):
        if strays := [key for key in table if not isinstance(key, str)]:
            raise TypeError(f"The keys of `{argument}` must be names, but one is {strays[0]!r}.")
        return lambda name: table[name] if name in table else default(name)
    if not callable(table):
        raise TypeError(f"`{argument}` must be a dict or a function of a name, not {table!r}.")
    return table


def _checked_name(key: str, name: object) -> str | None:
    if not isinstance(name, str | None):
        raise TypeError(f"`rename` must give a name or None, but gives {name!r} for '{key}'.")
    return name


def _axes(split_axes: SplitAxes | None, weights: Mapping[str, Weight]) -> dict[str, int | None]:
    """Return the split axis of each variable, counted from the front."""
    axis_for, axes = _as_function("split_axes", split_axes, lambda name: None), {}
    for name in split_axes if isinstance(split_axes, Mapping) else ():
        if name not in weights:
            raise ValueError(f"`split_axes` names '{name}', but the Ir has no such variable.")
    for name, weight in weights.items():
        axis, rank = axis_for(name), weight.value.rank
        if not (axis is None or (isinstance(axis, int | np.integer) and -rank <= axis < rank)):
            raise ValueError(
                f"`split_axes` gives {axis!r} for '{name}', which is no axis of its shape on a "
                f"replica, {weight.value.shape}."
            )
        axes[name] = None if axis is None else int(axis) % rank
    return axes


def _type_problems(match: _Match, convert: bool) -> _Problems:
    if (kind := match.mismatch(convert)) is None:
        return []
    ours = f"{match.weight.value.dtype.name} of shape {match.weight.host.shape}"
    if match.axis is not None:
        whole = _joined(match.weight.host.shape, match.weight.value.rank, match.axis)
        ours += f", or {whole} when joined along axis {match.axis}"
    theirs = f"{match.stored.dtype} of shape {match.stored.shape}"
    return [(kind, f"'{match.name}' is {ours}, but the file has {theirs}.")]


def _refuse(path: Path, verdict: str, problems: _Problems) -> None:
    if not problems:
        return
    counts, lines = Counter(kind for kind, _ in problems), [line for _, line in problems]
    if len(lines) > _LONGEST_LIST:
        lines = []
        for kind, count in counts.items():
            lines += [line for other, line in problems if other is kind][:_EXAMPLES]
            if count > _EXAMPLES:
                lines.append(f"... and {count - _EXAMPLES} more: {count} {kind.plural}.")
    advice = dict.fromkeys(kind.advice for kind in counts if kind.advice)
    heading = " ".join([f"{path} {verdict}. No variable has changed.", *advice])
    raise ValueError("\n  ".join([heading, *lines]))
