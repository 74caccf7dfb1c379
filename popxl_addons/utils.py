"""Small helpers: a timer, and two kinds of dict."""

import collections
import contextlib
import logging
import re
import sys
import time
from collections.abc import Hashable, Iterable, Iterator, MutableMapping
from typing import Any, TypeVar

import numpy as np

from popxl.tensor import Tensor, Variable

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def timer(title: str | None = None, log_to_wandb: bool = True) -> Iterator[None]:
    """Log, at level INFO, how many minutes a block or a decorated function takes.

    With a title and `log_to_wandb`, the minutes also go into the summary of an active `wandb` run.
    """
    _log.info(f"Starting {title}" if title else "Starting")
    start = time.monotonic()
    yield
    minutes = (time.monotonic() - start) / 60
    _log.info(f"{f'{title} duration' if title else 'Duration'}: {minutes:.2f} mins")
    run = getattr(sys.modules.get("wandb"), "run", None)
    if title and log_to_wandb and run is not None:
        run.summary[f"{title.lower().replace(' ', '_')}_mins"] = minutes


class OrderedDict(collections.OrderedDict[K, V]):
    """An ordered dict whose values can also be read by position."""

    def idx(self, idx: int) -> V:
        """Return the value at a position. A negative one counts from the end."""
        if not -len(self) <= idx < len(self):
            raise IndexError(f"There is no item at position {idx}: there are {len(self)}.")
        return list(self.values())[idx]

    def __repr__(self) -> str:
        lines = "".join(f"\n{key}: {value}," for key, value in self.items())
        return f"{{{lines}\n}}" if self else "{}"


class WeightsDict(MutableMapping[Tensor, np.ndarray]):
    """A mapping from variables to arrays that checks each array's dtype and shape on insertion.

    It is built like a dict. Arrays are not copied. `dict` is the plain dict behind it.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.dict: dict[Tensor, np.ndarray] = {}
        self.update(*args, **kwargs)

    def __setitem__(self, key: Tensor, value: np.ndarray) -> None:
        if not isinstance(key, Tensor):
            raise TypeError(f"The keys of a WeightsDict are variables, not {key!r}.")
        if not isinstance(value, np.ndarray | np.generic) or value.dtype != key.dtype.as_numpy():
            found = f"{type(value).__name__} of dtype {getattr(value, 'dtype', None)}"
            raise ValueError(
                f"'{key.name}' has dtype {key.dtype.name}, but the data is a {found}. Convert it "
                "with `popxl.utils.to_numpy(data, variable.dtype)`."
            )
        if isinstance(key, Variable) and value.shape != key.shape_on_host:
            raise ValueError(
                f"'{key.name}' has shape {key.shape_on_host} on the host, but the data has shape "
                f"{value.shape}."
            )
        self.dict[key] = value

    def __getitem__(self, key: Tensor) -> np.ndarray:
        return self.dict[key]

    def __delitem__(self, key: Tensor) -> None:
        del self.dict[key]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.dict)

    def __len__(self) -> int:
        return len(self.dict)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dict})"


@contextlib.contextmanager
def null_context() -> Iterator[None]:
    """Do nothing."""
    yield


def suffix_graph_name(name: str, suffix: str) -> str:
    """Return a graph's name without the numbers that the Ir gave it, and with `_<suffix>`."""
    return f"{_unnumbered(name)}_{suffix}"


def _unnumbered(graph_name: str) -> str:
    return re.sub(r"_subgraph\(\d+\)", "", graph_name)


def overrides(cls: type, base_cls: type, method: str) -> bool:
    """Return whether `cls` has another `method` than `base_cls`."""
    return getattr(cls, method) != getattr(base_cls, method)


def duplicate_items(iterable: Iterable[K]) -> list[K]:
    """Return the items that occur more than once, in order of first appearance."""
    return [item for item, count in collections.Counter(iterable).items() if count > 1]
