"""The public handles of tensors, and the functions that add constants, inputs and outputs."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

import popxl
from popxl import dtypes
from popxl._base.host_data import is_torch_tensor
from popxl._base.refusals import Refused
from popxl._build import surprises
from popxl._build.conversion import to_numpy_exactly
from popxl._build.operators import binary, identity, ordering, rebinding, updating
from popxl._build.tensor_spec import TensorSpec, as_spec
from popxl.context import get_current_context
from popxl.core.ipu_tags import ipu_tag_of
from popxl.core.ir import Body, Kind, Node, Value, Weight
from popxl.core.op import Shape
from popxl.errors import UndefinedValue
from popxl.replica_grouping import ReplicaGrouping
from popxl.tensor_location import ReplicatedTensorSharding, TensorLocation, TensorStorage
from popxl.utils import to_numpy

if TYPE_CHECKING:
    from popxl.ir import Ir
    from popxl.ops._shared.reduced_axes import Axes

__all__ = [
    "Constant",
    "HostTensor",
    "Tensor",
    "TensorByRef",
    "TensorSpec",
    "Variable",
    "constant",
    "graph_input",
    "graph_output",
    "host_tensor_types",
]


class _IsTorchTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return is_torch_tensor(instance)


class _TorchTensor(metaclass=_IsTorchTensor):
    """Stands for `torch.Tensor` in `isinstance`, so that torch need not be imported."""


HostTensor = np.ndarray | Iterable[Any] | _TorchTensor
host_tensor_types = (np.ndarray, Iterable, _TorchTensor)


class _ByRefMarker:
    """Annotates a parameter of a graph function as an input that is passed by reference."""

    def __call__(self) -> NoReturn:
        raise TypeError("`TensorByRef` is only for annotations and cannot be instantiated.")

    def __or__(self, other: object) -> _ByRefMarker:
        return self

    __ror__ = __or__

    def __repr__(self) -> str:
        return "popxl.TensorByRef"


class Tensor:
    """A piece of storage in a graph. It shows every in-place write that ran before it is read.

    The operators `+ - * / // % ** @ & | ~ < <= > >=` and `abs` build ops. An operand that is not a
    Tensor becomes a constant of this tensor's dtype. `+=` works in place, and so do `-=`, `*=` and
    `/=` on a variable or an input by reference. `==` and `!=` compare identity.

    `t[key]` is a copy, and takes NumPy's keys: ints, slices, integer lists, arrays and Tensors, and
    tuples of those with None and `...`. A run raises for an index out of range, which in a Tensor
    includes a negative one. A boolean key gives `where(key, t, 0)`.
    """

    _value: Value
    _pb_tensor = Refused("Use `shape`, `dtype` and `id`, or `Session.get_tensor_data` for data.")
    __array_ufunc__ = None

    def __init__(self) -> None:
        raise RuntimeError(
            "A Tensor cannot be constructed directly. Use `popxl.variable`, `popxl.constant`, "
            "`popxl.graph_input` or an op."
        )

    @staticmethod
    def _of(value: Value) -> Any:
        if value.handle is None:
            value.handle = object.__new__(_HANDLE_TYPES.get(value.kind, Tensor))
            value.handle._value = value
        return value.handle

    @staticmethod
    def _from_pb_tensor(result: Value | Tensor) -> Tensor:
        """Return the Tensor for `op.outTensor(i)`. An op that a user has ported may give one."""
        return result if isinstance(result, Tensor) else Tensor._of(result)

    @property
    def _producer(self) -> Node | None:
        """The op that made this tensor, as op-created hooks see it."""
        return self._value.producer

    @property
    def id(self) -> str:
        """The graph's name and this tensor's, joined by `/`. It is unique in the Ir."""
        return self._value.id

    @property
    def name(self) -> str:
        """The name within the graph, name scopes included."""
        return self._value.name

    @property
    def scope(self) -> str:
        """The name of the graph."""
        return self._value.body.name

    @property
    def dtype(self) -> dtypes.dtype:
        """The element type."""
        return self._value.dtype

    @property
    def shape(self) -> Shape:
        """The shape on one replica."""
        return self._value.shape

    @property
    def meta_shape(self) -> Shape:
        """The shape of the whole, if this is a shard of it; otherwise `()`."""
        return self._value.meta_shape

    @property
    def spec(self) -> TensorSpec:
        """The shape, dtype and meta shape."""
        return TensorSpec(*self._value.spec)

    @property
    def rank(self) -> int:
        """The number of axes."""
        return self._value.rank

    ndim = rank

    @property
    def nelms(self) -> int:
        """The number of elements."""
        return self._value.nelms

    @property
    def ir(self) -> Ir:
        """The Ir that holds this tensor."""
        return self._value.body.program.handle

    @property
    def location_info(self) -> TensorLocation:
        """Whether this is a remote variable, and whether it is sharded."""
        weight = self._value.body.program.weights.get(self._value)
        remote = weight is not None and weight.location is not self._value
        sharded = bool(self.meta_shape) or (weight is not None and weight.pieces is not None)
        return TensorLocation(
            TensorStorage.OffChip if remote else TensorStorage.OnChip,
            ReplicatedTensorSharding.On if sharded else ReplicatedTensorSharding.Off,
        )

    @property
    def ipu(self) -> int:
        """The IPU index of the op that makes or uses this tensor."""
        return self._placed("ipu")

    @property
    def tile_set(self) -> str:
        """`"compute"` or `"io"`, from the op that makes or uses this tensor."""
        return self._placed("tile_set")

    def _placed(self, part: str) -> Any:
        found = getattr(ipu_tag_of(self._value), part, None)
        if found is None:
            raise UndefinedValue(f"No op that makes or uses '{self.name}' gives it a `{part}`.")
        return found

    @property
    def in_sync_with_ipu(self) -> bool:
        """Whether the host copy is current. A run makes that of a variable stale."""
        return True

    def strides(self, shape: Iterable[int] | None = None) -> tuple[int, ...]:
        """Return the C-order strides in bytes, of `shape` if given and else of this tensor."""
        sizes = self.shape if shape is None else tuple(shape)
        itemsize = self.dtype.as_numpy().itemsize
        return tuple(itemsize * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))

    @property
    def T(self) -> Tensor:
        """A copy with the axes reversed."""
        return self.transpose()

    @property
    def T_(self) -> Tensor:
        """A view with the axes reversed."""
        return self.transpose_()

    @property
    def mT(self) -> Tensor:
        """A copy with the last two axes swapped."""
        if self.rank < 2:
            raise ValueError(f"`mT` needs at least two axes, but got {self._value}.")
        return self.transpose((*range(self.rank - 2), -1, -2))

    def transpose(self, permutation: Iterable[int] | None = None) -> Tensor:
        """See `ops.transpose`."""
        return popxl.ops.transpose(self, permutation)

    def transpose_(self, permutation: Iterable[int] | None = None) -> Tensor:
        """See `ops.transpose_`."""
        return popxl.ops.transpose_(self, permutation)

    def reshape(self, shape: Any, *sizes: int) -> Tensor:
        """See `ops.reshape`. `reshape(2, 3)` is `reshape((2, 3))`."""
        return popxl.ops.reshape(self, (shape, *sizes) if sizes else shape)

    def reshape_(self, shape: Any, *sizes: int) -> Tensor:
        """See `ops.reshape_`. `reshape_(2, 3)` is `reshape_((2, 3))`."""
        return popxl.ops.reshape_(self, (shape, *sizes) if sizes else shape)

    def flatten(self) -> Tensor:
        """See `ops.flatten`."""
        return popxl.ops.flatten(self)

    def flatten_(self) -> Tensor:
        """See `ops.flatten_`."""
        return popxl.ops.flatten_(self)

    def detach(self) -> Tensor:
        """See `ops.detach`."""
        return popxl.ops.detach(self)

    def detach_(self) -> Tensor:
        """See `ops.detach_`."""
        return popxl.ops.detach_(self)

    def astype(self, dtype: dtypes.dtype) -> Tensor:
        """See `ops.cast`."""
        return popxl.ops.cast(self, dtype)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """See `ops.sum`."""
        return popxl.ops.sum(self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """See `ops.mean`."""
        return popxl.ops.mean(self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """See `ops.max`."""
        return popxl.ops.max(self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """See `ops.min`."""
        return popxl.ops.min(self, axis, keepdims)

    def diag(self) -> Tensor:
        """Return the diagonal of a matrix."""
        if self.rank != 2:
            raise ValueError(f"`diag` needs a matrix, but got {self._value}.")
        step = self.shape[1] + 1
        return self.flatten()[: min(self.shape) * step : step]

    def copy_to_ipu(self, destination: int, source: int | None = None) -> Tensor:
        """See `ops.ipu_copy`."""
        return popxl.ops.ipu_copy(self, destination, source)

    def _ensure_tensor(self, value: Any, dtype: dtypes.dtype | None = None) -> Tensor:
        """Return a Tensor as it is, and other data as a constant of `dtype` or of this tensor's."""
        if isinstance(value, Tensor):
            return value
        return Tensor._of(add_operand_constant(value, dtype or self.dtype))

    __add__, __radd__ = binary("add"), binary("add", reflected=True)
    __sub__, __rsub__ = binary("sub"), binary("sub", reflected=True)
    __mul__, __rmul__ = binary("mul"), binary("mul", reflected=True)
    __truediv__, __rtruediv__ = binary("div"), binary("div", reflected=True)
    __floordiv__, __rfloordiv__ = binary("floor_divide"), binary("floor_divide", reflected=True)
    __mod__, __rmod__ = binary("fmod"), binary("fmod", reflected=True)
    __pow__, __rpow__ = binary("pow"), binary("pow", reflected=True)
    __matmul__, __rmatmul__ = binary("matmul"), binary("matmul", reflected=True)
    __and__, __rand__ = binary("logical_and"), binary("logical_and", reflected=True)
    __or__, __ror__ = binary("logical_or"), binary("logical_or", reflected=True)
    __lt__, __le__ = ordering("less"), ordering("less_equal")
    __gt__, __ge__ = ordering("greater"), ordering("greater_equal")

    __isub__, __imul__, __itruediv__ = updating("sub"), updating("mul"), updating("div")
    __ifloordiv__, __imod__ = rebinding("floor_divide", "//"), rebinding("fmod", "%")
    __ipow__, __imatmul__ = rebinding("pow", "**"), rebinding("matmul", "@")
    __iand__, __ior__ = rebinding("logical_and", "&"), rebinding("logical_or", "|")

    def __iadd__(self, other: Any) -> Tensor:
        popxl.ops.add_(self, self._ensure_tensor(other))
        return self

    def __neg__(self) -> Tensor:
        return popxl.ops.negate(self)

    def __abs__(self) -> Tensor:
        return popxl.ops.abs(self)

    def __invert__(self) -> Tensor:
        return popxl.ops.logical_not(self)

    def __getitem__(self, key: Any) -> Tensor:
        return popxl.ops._subscript.subscript(self, key)

    def __len__(self) -> int:
        if not self.shape:
            raise ValueError(f"'{self.name}' is a scalar, so it has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        """A Tensor is true, as against None. One that looks like a condition raises."""
        if not self.shape or self.dtype is dtypes.bool:
            raise ValueError(
                f"{self._value} is a scalar or a mask, whose truth is known only during a run. Use "
                "`ops.conditional` or `ops.where` to act on it, or `is None` to test for a Tensor."
            )
        return True

    # Without these two methods, Python would iterate over a Tensor by calling `__getitem__`.
    __iter__ = __contains__ = None

    __eq__, __ne__ = identity(wants_same=True), identity(wants_same=False)

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.id} {self.dtype} {self.shape}]"


class _Source(Tensor):
    """A tensor that no op produces, so that its IPU cannot be inferred."""

    def copy_to_ipu(self, dst: int, src: int) -> Tensor:  # type: ignore[override]
        """See `ops.ipu_copy`."""
        return popxl.ops.ipu_copy(self, dst, src)


class Variable(_Source):
    """A tensor of the main graph that keeps its content from run to run."""

    @property
    def _weight(self) -> Weight:
        return self._value.body.program.weights[self._value]

    @property
    def _memmap_arr(self) -> np.memmap | None:
        """The host copy, if it is a file."""
        host = self._weight.host
        return host if isinstance(host, np.memmap) else None

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        """Which replicas are given the same value, and are read back as one."""
        assignment = self._weight.assignment or (0,) * self.ir.replication_factor
        return ReplicaGrouping._of(self.ir, assignment)

    @property
    def retrieval_mode(self) -> str:
        """`"one_per_group"` or `"all_replicas"`: whose values are read back."""
        return "all_replicas" if self._weight.all_replicas else "one_per_group"

    @property
    def shape_on_replica(self) -> Shape:
        """The same as `shape`."""
        return self.shape

    @property
    def shape_on_host(self) -> Shape:
        """`shape`, after an axis for the groups if there are several."""
        return self._weight.host.shape

    @property
    def in_sync_with_ipu(self) -> bool:
        """Whether the host copy is current. A run makes it stale."""
        return all(each.is_in_sync for each in self._weight.host_copy.device_copies)


class Constant(_Source):
    """A tensor whose content is part of the program."""


_HANDLE_TYPES: dict[Kind, type[Tensor]] = {Kind.VARIABLE: Variable, Kind.CONSTANT: Constant}

if TYPE_CHECKING:
    TensorByRef = Tensor
else:
    TensorByRef = _ByRefMarker()


def value_in(body: Body, name: str, t: object) -> Value:
    """Return the IR value of the argument `name`, which must be a Tensor of `body`."""
    if not isinstance(t, Tensor):
        raise TypeError(
            f"`{name}` must be a Tensor, but is of type {type(t).__name__}. "
            "Wrap host data in `popxl.constant`."
        )
    value = t._value
    if not body.can_use(value):
        if body.closes_over(value):
            return body.capture(value)
        other_ir = "" if value.body.program is body.program else " of another Ir"
        way_out = "Pass it in as an input."
        if body.is_root and value.body.is_root and not other_ir:
            way_out = "They share only variables and remote buffers, so make it again in this one."
        raise ValueError(
            f"`{name}` ('{value.name}') is not in the current graph ({body}): it belongs to "
            f"{value.body}{other_ir}. {way_out}"
        )
    return value


def add_operand_constant(data: Any, dtype: dtypes.dtype) -> Value:
    """Add the constant for host data that was given where a Tensor of `dtype` was expected."""
    with np.errstate(over="ignore", invalid="ignore"):  # The warning below says it better.
        array = to_numpy(data, dtype)
    if array.size == 0:
        raise ValueError(f"{data!r} has no elements, so it cannot be an operand.")
    surprises.warn_unless_held(data, dtype)
    surprises.warn_if_comparison(data)
    context = get_current_context()
    return context.graph._body.add_constant(context._scoped(None), array)


def constant(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    """Add a copy of `data` to the current graph as a constant.

    The arguments besides `name` are those of `popxl.utils.to_numpy`, but an integer that does not
    fit, or a fraction for an integer `dtype`, is a ValueError.
    """
    context = get_current_context()
    body = context.graph._body
    array = to_numpy_exactly(data, dtype, downcast, True, log2_scale, nan_on_overflow)
    if dtype is None and dtypes.dtype.as_dtype(array.dtype)._is_float8:
        raise TypeError("A float8 constant needs `dtype=popxl.float8_143` or `popxl.float8_152`.")
    surprises.warn_if_comparison(data)
    return Tensor._of(body.add_constant(context._scoped(name), array))


def graph_input(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Append an input to the current graph. With `by_ref`, writes to it reach the caller."""
    context = get_current_context()
    spec = as_spec(shape, dtype, meta_shape)
    return Tensor._of(context.graph._body.add_input(context._scoped(name), spec, by_ref))


def graph_output(t: Tensor) -> None:
    """Append `t` to the outputs of the current graph."""
    body = get_current_context().graph._body
    body.outputs.append(value_in(body, "t", t))
