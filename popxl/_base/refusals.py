"""Refusing, with a way out, the parts of Graphcore's C++ core that programs reach for."""

import sys
from collections.abc import Callable
from typing import NoReturn

from popxl.errors import UnsupportedError

USE_PUBLIC_API = "Use the public API of `popxl`."
USE_CUSTOM_OP = "To add an op, write it as a JAX function and wrap it in `popxl.custom_op`."


def unsupported(what: str, instead: str = USE_PUBLIC_API) -> UnsupportedError:
    """Return the error for `what`. `instead` is a sentence that says what to use."""
    return UnsupportedError(
        f"{what} is not supported here: it needs Graphcore's C++ core, which this implementation "
        f"of PopXL does not have. {instead}"
    )


class StandIn:
    """Takes the place of a `_pb_*` object. It refuses each member that its subclass lacks."""

    _stands_for = ""  # How programs spell the object, such as "ir._pb_ir".
    _instead = USE_PUBLIC_API

    def __getattr__(self, name: str) -> NoReturn:
        raise unsupported(f"`{self._stands_for}.{name}`", self._instead)


class Refused:
    """A class attribute that cannot be read."""

    def __init__(self, instead: str) -> None:
        self._instead = instead

    def __set_name__(self, owner: type, name: str) -> None:
        self._what = f"`{owner.__name__}.{name}`"

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise unsupported(self._what, self._instead)


class _RefusedSubmodules:
    """An import finder. It comes last, so it sees only the modules that do not exist."""

    def __init__(self, package: str, instead: str) -> None:
        self._package, self._instead = package, instead

    def find_spec(self, fullname: str, path: object, target: object = None) -> None:
        if fullname.startswith(f"{self._package}."):
            # `from package import name` would replace a ModuleNotFoundError with its own message.
            raise ImportError(str(unsupported(f"`{fullname}`", self._instead)), name=fullname)


def refuse_the_rest(package: str, instead: str) -> Callable[[str], NoReturn]:
    """Refuse imports of what `package` lacks. Returns the `__getattr__` that refuses its names."""
    sys.meta_path.append(_RefusedSubmodules(package, instead))

    def refuse(name: str) -> NoReturn:
        raise unsupported(f"`{package}.{name}`", instead)

    return refuse
