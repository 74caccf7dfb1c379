"""The methods behind a Tensor's operators."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import popxl
from popxl._build import surprises

if TYPE_CHECKING:
    from popxl.tensor import Tensor


def binary(op: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    """Return the method that applies `ops.<op>`, with host data as a constant."""

    def method(self: Tensor, other: Any) -> Tensor:
        other = self._ensure_tensor(other)
        function = getattr(popxl.ops, op)
        return function(other, self) if reflected else function(self, other)

    return method


def rebinding(op: str, symbol: str) -> Callable[[Tensor, Any], Tensor]:
    """Return an augmented assignment that makes a new tensor, and warns if it looks in place."""

    def method(self: Tensor, other: Any) -> Tensor:
        result = binary(op)(self, other)
        surprises.warn_if_not_updated(self._value, symbol)
        return result

    return method


def updating(op: str) -> Callable[[Tensor, Any], Tensor]:
    """Return an augmented assignment that is in place on state and on inputs by reference."""

    def method(self: Tensor, other: Any) -> Tensor:
        if not self._value.is_updatable:
            return binary(op)(self, other)
        popxl.ops.arithmetic._assign(op, self, self._ensure_tensor(other))
        return self

    return method


def ordering(op: str) -> Callable[[Tensor, Any], Tensor]:
    """Return an elementwise comparison."""

    def method(self: Tensor, other: Any) -> Tensor:
        # The op compares a number exactly, even one that the tensor's dtype cannot hold.
        is_number = isinstance(other, numbers.Number)
        return getattr(popxl.ops, op)(self, other if is_number else self._ensure_tensor(other))

    return method


def identity(wants_same: bool) -> Callable[[Tensor, object], bool]:
    """Return `==` or `!=`, which ask whether two handles are one tensor."""

    def method(self: Tensor, other: object) -> bool:
        result = (isinstance(other, popxl.Tensor) and self._value is other._value) == wants_same
        surprises.note_comparison(self._value, other, result, sys._getframe().f_back)
        return result

    return method
