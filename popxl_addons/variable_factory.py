"""Recipes for variables, and for the graph inputs that stand for them.

Variables can be made only in the main graph. So a graph that needs one takes an input, and hands
its caller a factory, from which any number of matching variables can be made.
"""

import functools
import math
import numbers
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

import popxl
from popxl import RemoteBuffer, ReplicaGrouping, Tensor, ops
from popxl._base.host_data import as_array
from popxl._build.conversion import require_held, to_numpy_exactly
from popxl.tensor import Variable
from popxl.utils import to_numpy
from popxl_addons import _core
from popxl_addons._instances import on_first_instance
from popxl_addons.dot_tree import DotTree
from popxl_addons.named_replica_grouping import NamedReplicaGrouping, _or_all_replicas
from popxl_addons.named_tensors import NamedTensors

DataSource = Callable[[], Any] | Iterable[Any]
Folder = str | os.PathLike[str]


class _Items(Iterator[Any]):
    """The items of a function or an iterable, to which one that was drawn can be put back."""

    def __init__(self, source: DataSource, owner: str) -> None:
        self._ahead: list[Any] = []
        if callable(source):
            # This result is dropped, as Graphcore's is: seeded programs get the same weights.
            try:
                source()
            except Exception as error:
                raise ValueError(
                    f"The function that initialises {owner} must work without arguments, but "
                    f"raised {error!r}."
                ) from error
            self._draw = source
        elif np.iterable(source):
            self._draw = iter(source).__next__
        else:
            raise ValueError(
                f"The data of {owner} must be a function or an iterable of arrays, not {source!r}."
            )

    def __next__(self) -> Any:
        return self._ahead.pop() if self._ahead else self._draw()

    def put_back(self, item: Any) -> None:
        self._ahead.append(item)


class VariableFactory:
    """Makes variables of one type, which draw their first values in turn from one source.

    Args:
        data_iter: A function without arguments, or an iterable, that gives arrays. The first item
            is drawn at once for its shape. A function is tried once before that.
        dtype: The element type. By default, that of the first item.
        name: The name of its inputs, and by default of its variables.
        by_ref: Whether its inputs are by reference.
        replica_grouping: The replicas that share a value. Each group draws an item.
        shard_over: If above 1, its inputs are one of that many flat shards.
    """

    def __init__(
        self,
        data_iter: DataSource,
        dtype: popxl.dtype | None = None,
        name: str | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        shard_over: int = 1,
    ) -> None:
        self.name, self.by_ref = name, by_ref
        self._widens: popxl.dtype | None = None  # A narrower type that files may hold it in.
        self.data_iter = _Items(data_iter, str(self))
        first = self._next_item(dtype)
        self.data_iter.put_back(first)
        self.dtype = popxl.dtype.as_dtype(first.dtype if dtype is None else dtype)
        self.replica_grouping = _or_all_replicas(replica_grouping)
        self.shape: tuple[int, ...] = tuple(first.shape)
        self.meta_shape: tuple[int, ...] | None = None
        shards, members = operator.index(shard_over), self.replica_grouping.group_size
        if shards > members:
            raise AssertionError(f"{self} cannot have {shards} shards in groups of {members}.")
        self.replica_sharded = shards > 1
        if self.replica_sharded:
            self.shape, self.meta_shape = _shard_shape(self.shape, shards), self.shape

    def __str__(self) -> str:
        return f"variable factory '{self.name}'" if self.name else "a variable factory"

    @property
    def _host_shape(self) -> tuple[int, ...]:
        groups, shape = self.replica_grouping.num_groups, self.meta_shape or self.shape
        return (groups, *shape) if groups > 1 else shape

    def _next_item(self, dtype: popxl.dtype | None) -> Any:
        try:
            item = next(self.data_iter)
        except StopIteration:
            raise ValueError(
                f"The data of {self} has run out. It needs an item for each group of each variable."
            ) from None
        if hasattr(item, "shape") and hasattr(item, "dtype") and not isinstance(item, Tensor):
            return item
        if not isinstance(item, numbers.Number | list | tuple | range):
            raise ValueError(f"The data of {self} must be arrays, but has the item {item!r}.")
        return to_numpy_exactly(item, dtype)

    def create_input(self, prefix: str | None = None) -> Tensor:
        """Add an input to the current graph that fits this factory's variables, or their shards."""
        name = _prefixed(prefix, self.name) if self.name else prefix
        return popxl.graph_input(self.shape, self.dtype, name, self.by_ref, self.meta_shape)

    def next_data(self, empty: bool = False) -> np.ndarray:
        """Draw the data of one variable: an item for each group. With `empty`, give zeros."""
        if empty:
            return np.zeros(self._host_shape, self.dtype.as_numpy())
        groups = self.replica_grouping.num_groups
        # With several groups each item is copied at once, since the source may fill it again.
        items = [
            self._converted(self._next_item(self.dtype), copy=groups > 1) for _ in range(groups)
        ]
        return np.stack(items) if groups > 1 else items[0]

    def _converted(self, item: Any, copy: bool) -> np.ndarray:
        # A random initialiser may stand in for integers, so its fractions are truncated.
        if (given := as_array(item)).dtype.kind in "iu":
            require_held(given, self.dtype.as_numpy(), f"The data of {self}")
        return to_numpy(item, self.dtype, copy=copy)

    def next_memmap(
        self, memmap_dir: Folder, name: str, empty: bool = False, read_only_if_exists: bool = False
    ) -> np.memmap:
        """Map the data of one variable from `<memmap_dir>/<name>.npy`, which has no header.

        A file that exists is used as it is. Otherwise it is filled from `next_data`, or with zeros
        if `empty`. All instances must make this call, and instance 0 writes.
        """
        path, dtype = Path(memmap_dir, f"{name}.npy"), self.dtype.as_numpy()
        size = math.prod(self._host_shape) * dtype.itemsize
        ir, existed = _core.ir_of(self.replica_grouping), path.exists()
        on_first_instance(ir, f"look for {path.name}", lambda: None)  # All look before one writes.
        # Every instance draws, so that their random generators stay in step.
        data = None if existed or empty else self.next_data()

        def create() -> None:
            if not existed:
                _write_raw(path, data, size)
            elif (widened := self._widened(path)) is not None:
                _write_raw(path, widened, size)

        on_first_instance(ir, f"write {path.name}", create)
        if (found := path.stat().st_size) != size:
            raise ValueError(
                f"{path} has {found} bytes, but {self.dtype.name} data of shape {self._host_shape} "
                f"takes {size}, with no header. Remove the file to have it made again."
            )
        mode: Literal["r", "r+"] = "r" if existed and read_only_if_exists else "r+"
        return np.memmap(path, dtype, mode, shape=self._host_shape)

    def _widened(self, path: Path) -> np.ndarray | None:
        """Return the data of a raw file, if that holds it in the narrower type."""
        if self._widens is None or not path.exists():
            return None
        narrow = self._widens.as_numpy()
        if path.stat().st_size != math.prod(self._host_shape) * narrow.itemsize:
            return None
        return np.fromfile(path, narrow).astype(self.dtype.as_numpy()).reshape(self._host_shape)

    def create_tensor(
        self,
        name: str | None = None,
        empty: bool = False,
        memmap_dir: Folder | None = None,
        read_only_if_exists: bool = False,
    ) -> Variable:
        """Add a whole variable to the main graph. See `next_data` and `next_memmap`."""
        return self._create(popxl.variable, name, empty, memmap_dir, read_only_if_exists)

    def create_remote_tensor(
        self,
        buffer: RemoteBuffer,
        entry: int,
        name: str | None = None,
        empty: bool = False,
        memmap_dir: Folder | None = None,
        read_only_if_exists: bool = False,
    ) -> Variable:
        """Like `create_tensor`, in an entry of `buffer`. It is sharded if the buffer is."""
        make = popxl.remote_replica_sharded_variable if buffer.meta_shape else popxl.remote_variable
        in_buffer = functools.partial(make, remote_buffer=buffer, offset=entry)
        return self._create(in_buffer, name, empty, memmap_dir, read_only_if_exists)

    def _create(
        self,
        make: Callable[..., Variable],
        name: str | None,
        empty: bool,
        memmap_dir: Folder | None,
        read_only: bool,
    ) -> Variable:
        name = name or self.name
        if popxl.gcg() != popxl.gmg():
            raise ValueError(
                f"Variable '{name}' can be made only in the main graph. In a module's `build`, use "
                "`add_variable_inputs`."
            )
        if not memmap_dir:
            data = self.next_data(empty)
        elif name is None:
            raise ValueError("A variable in `memmap_dir` needs a `name`, to call its file by.")
        elif read_only and (widened := self._widened(Path(memmap_dir, f"{name}.npy"))) is not None:
            data = widened  # The file must stay as it is.
        else:
            data = self.next_memmap(memmap_dir, name, empty, read_only)
        variable = make(data, dtype=self.dtype, name=name, replica_grouping=self.replica_grouping)
        variable._weight.widens = self._widens
        return variable


def _shard_shape(shape: tuple[int, ...], shards: int) -> tuple[int]:
    """Return the shape of each of `shards` flat and equal pieces of a tensor."""
    size, rest = divmod(math.prod(shape), shards)
    if rest:
        raise ValueError(
            f"A tensor of shape {shape} cannot be split into {shards} equal shards. Shard it over "
            "a number of replicas that divides its elements."
        )
    return (size,)


def _write_raw(path: Path, data: np.ndarray | None, size: int) -> None:
    with _core.replacing(path) as draft, draft.open("wb") as file:
        if data is None:
            file.truncate(size)
        else:
            data.tofile(file)


def _prefixed(prefix: str | None, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class NamedVariableFactories(DotTree[VariableFactory]):
    """A tree of factories. What it makes is a tree with the same keys."""

    def init(
        self,
        prefix: str | None = None,
        empty: bool = False,
        memmap_dir: Folder | None = None,
        read_only_if_exists: bool = False,
    ) -> NamedTensors:
        """Make a variable from each factory, in sorted key order, and name it `prefix.key`."""
        keys, factories = self.unpack()
        variables = (
            factory.create_tensor(_prefixed(prefix, key), empty, memmap_dir, read_only_if_exists)
            for key, factory in zip(keys, factories, strict=True)
        )
        return NamedTensors.pack(keys, variables)

    def init_remote(
        self,
        buffers: DotTree[RemoteBuffer],
        entry: int = 0,
        prefix: str | None = None,
        empty: bool = False,
        memmap_dir: Folder | None = None,
        read_only_if_exists: bool = False,
    ) -> NamedTensors:
        """Like `init`, with each variable in `entry` of the buffer that has its key."""
        keys, factories = self.unpack()
        homes = [buffers[key] for key in keys]
        variables = (
            factory.create_remote_tensor(
                buffer, entry, _prefixed(prefix, key), empty, memmap_dir, read_only_if_exists
            )
            for key, factory, buffer in zip(keys, factories, homes, strict=True)
        )
        return NamedTensors.pack(keys, variables)

    def init_zero(self) -> NamedTensors:
        """Make a tensor for each factory, in any graph, that is zeroed each time its op runs."""
        leaves = self.to_dict().items()
        return NamedTensors.from_dict(
            {key: ops.init(name=key, **_core.spec_of(f)) for key, f in leaves}
        )

    def init_undef(self) -> NamedTensors:
        """Like `init_zero`, for tensors that will be overwritten."""
        return self.init_zero()

    @property
    def replica_groupings(self) -> NamedReplicaGrouping:
        """A new tree with the grouping of each factory."""
        leaves = self.to_dict().items()
        return NamedReplicaGrouping.from_dict({key: f.replica_grouping for key, f in leaves})


def add_variable_input(
    name: str,
    data_iter: DataSource,
    dtype: popxl.dtype | None = None,
    by_ref: bool = False,
    replica_grouping: ReplicaGrouping | None = None,
) -> tuple[Tensor, VariableFactory]:
    """Make a factory, and return an input of the current graph from it, and the factory."""
    return add_replica_sharded_variable_input(name, data_iter, dtype, by_ref, replica_grouping, 1)


def add_replica_sharded_variable_input(
    name: str,
    data_iter: DataSource,
    dtype: popxl.dtype | None = None,
    by_ref: bool = False,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
) -> tuple[Tensor, VariableFactory]:
    """Like `add_variable_input`, for one of `shard_over` shards: by default, the group size."""
    shards = _shard_count(replica_grouping, shard_over)
    factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping, shards)
    return factory.create_input(), factory


def _shard_count(grouping: ReplicaGrouping | None, shard_over: int | None) -> int:
    return _or_all_replicas(grouping).group_size if shard_over is None else shard_over
