"""A digest of what an op does, for ops that are defined outside this package.

The package's own ops are covered by a hash of its files. That would not do for others: they may
come from a notebook, call helpers in other modules, or close over numbers. So their functions are
described by their bytecode and, in turn, by all that they refer to. What cannot be described is
represented by its address, which gives a cache miss and never a wrong hit.
"""

import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from popxl._base.version import PACKAGE_FOLDER
from popxl.core.op import Op, OpTable

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, np.dtype)
_NUMERIC_LIBRARIES = frozenset({"jax", "jaxlib", "ml_dtypes", "numpy", "scipy", "torch"})


def op_digest(op: Op) -> bytes:
    """Return bytes that change whenever `op` could compute something else."""
    if _is_ours(getattr(op.compute, "func", op.compute)):
        return b""
    digest = hashlib.sha256()
    for fact in _Describer().facts(op, frozenset()):
        digest.update(fact if isinstance(fact, bytes) else fact.encode(errors="backslashreplace"))
        digest.update(b"\0")
    return digest.digest()


def _is_ours(item: object) -> bool:
    return _file_of(item).startswith(PACKAGE_FOLDER)


def _module_of(item: Any) -> str:
    return item.__name__ if isinstance(item, types.ModuleType) else str(item.__module__)


def _file_of(item: Any) -> str:
    if isinstance(item, types.FunctionType):
        return item.__code__.co_filename
    name = _module_of(item if isinstance(item, type | types.ModuleType) else type(item))
    return getattr(sys.modules.get(name), "__file__", None) or ""


def _is_library(item: Any) -> bool:
    """Whether a function, class or module changes only with the version of its package."""
    file, package = _file_of(item), _module_of(item).partition(".")[0]
    if file.startswith(PACKAGE_FOLDER) or package in sys.builtin_module_names:
        return True
    if isinstance(item, types.FunctionType):
        package = str(item.__globals__.get("__name__")).partition(".")[0]
    is_installed = file.startswith(tuple(site.getsitepackages()))
    is_standard = file.startswith(sysconfig.get_path("stdlib") + os.sep) and not is_installed
    return is_standard or package in _NUMERIC_LIBRARIES


class _Describer:
    """Walks from an op to everything that its functions can reach."""

    def __init__(self) -> None:
        # The objects are kept so that their addresses are not used again.
        self._seen: dict[tuple[int, frozenset[str]], tuple[int, object]] = {}

    def facts(self, item: Any, names: frozenset[str]) -> Iterator[str | bytes]:
        """Describe `item`. Of a module, only the attributes in `names` count."""
        yield type(item).__qualname__
        if isinstance(item, _PLAIN):
            yield repr(item)
            return
        key = id(item), names if isinstance(item, types.ModuleType) else frozenset[str]()
        if key in self._seen:
            yield f"seen {self._seen[key][0]}"
            return
        self._seen[key] = len(self._seen), item
        if isinstance(item, types.FunctionType):
            names = frozenset(_names_in(item.__code__))
        parts = _parts(item, names)
        yield str(len(parts))
        for part in parts:
            yield from [part] if isinstance(part, bytes) else self.facts(part, names)


def _parts(item: Any, names: frozenset[str]) -> list[Any]:
    """Return the objects that determine how `item` behaves."""
    if type(item) is object:  # A sentinel, which has nothing but its identity.
        return []
    if isinstance(item, Op):
        fields = [getattr(item, field.name) for field in dataclasses.fields(item)]
        return [*fields, OpTable.entries_of(item)]
    if isinstance(item, types.FunctionType):
        return _function_parts(item, names)
    if isinstance(item, types.CodeType):
        return [item.co_code, item.co_consts, item.co_names, item.co_varnames, item.co_argcount]
    if isinstance(item, types.MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, types.ModuleType | type):
        return _namespace_parts(item, names)
    if isinstance(item, Mapping):
        return [part for pair in item.items() for part in pair]
    if isinstance(item, set | frozenset):
        return sorted(item, key=repr)
    if isinstance(item, tuple | list):
        return list(item)
    if hasattr(item, "__array__") and (array := _numbers_in(item)) is not None:
        return [array.dtype, array.shape, array.tobytes()]
    if hasattr(item, "__wrapped__"):  # Such as a jitted function, or a static method.
        rules = [getattr(item, name, None) for name in ("jvp", "fwd", "bwd")]
        return [item.__wrapped__, *rules]
    is_record = dataclasses.is_dataclass(item) or isinstance(item, types.SimpleNamespace)
    if _is_library(type(item)) and not is_record:
        return [repr(item)]
    return [type(item), vars(item) if hasattr(item, "__dict__") else object.__repr__(item)]


def _function_parts(function: types.FunctionType, names: frozenset[str]) -> list[Any]:
    closure = []
    for cell in function.__closure__ or ():
        try:
            closure.append(cell.cell_contents)
        except ValueError:  # The variable is not assigned yet.
            closure.append(None)
    if _is_library(function):
        # A library's wrapper closes over the user's function and its settings.
        return [function.__module__, function.__qualname__, _version_of(function), closure]
    used = {
        name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())
    }
    imported = list(_imported_by(function.__code__, function.__globals__))
    defaults = function.__defaults__, function.__kwdefaults__
    return [function.__code__, *defaults, closure, used, imported]


def _namespace_parts(item: types.ModuleType | type, names: frozenset[str]) -> list[Any]:
    if _is_library(item):
        return [item.__name__, _version_of(item)]
    if isinstance(item, type):
        members = {
            name: member
            for name, member in vars(item).items()
            if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_"))
        }
        return [item.__qualname__, item.__bases__, members]
    return [{name: vars(item)[name] for name in sorted(names & vars(item).keys())}]


def _version_of(item: Any) -> str:
    return str(getattr(sys.modules.get(_module_of(item).partition(".")[0]), "__version__", ""))


def _numbers_in(item: Any) -> np.ndarray | None:
    try:
        array = np.asarray(item)
    except (TypeError, ValueError, RuntimeError):
        return None
    return None if array.dtype.hasobject else array


def _imported_by(code: types.CodeType, scope: dict[str, Any]) -> Iterator[object]:
    """Yield the modules that `code` imports when it runs, which it may not have done yet."""
    operands: list[Any] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            level, names = operands[-2:]
            with contextlib.suppress(ImportError):
                yield __import__(instruction.argval, scope, {}, names, level)
        elif instruction.opname != "EXTENDED_ARG":
            operands.append(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _imported_by(constant, scope)


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yield the globals and attributes that `code` and the functions inside it mention."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
