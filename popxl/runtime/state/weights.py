"""Keeping the host copies and the device copies of a program's variables in step."""

import contextlib
import dataclasses
import functools
import numbers
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from popxl._base import pages
from popxl._base.log import Logger
from popxl._build.conversion import require_held
from popxl.core.ir import Program, Slot, Weight
from popxl.lowering.pipeline import Home
from popxl.runtime.state.device_state import DeviceState
from popxl.runtime.state.weight_layout import absorb, for_all_replicas
from popxl.tensor import Constant, Tensor, Variable

Fill = Callable[[np.ndarray], object]

_log = Logger("devicex")

# Host copies belong to the Ir, so all its Sessions share them.
_sharers: weakref.WeakKeyDictionary[Program, list[weakref.ref["Weights"]]]
_sharers = weakref.WeakKeyDictionary()
# The user has been given a view of these host copies, and may write them at any time.
_exposed: weakref.WeakSet[Weight] = weakref.WeakSet()


class Weights:
    """The variables of one Session. The caller knows whether it is attached."""

    def __init__(self, program: Program, written: set[Home], state: DeviceState) -> None:
        self._program, self._state, self._replicas = program, state, program.replicas
        self.all = dict.fromkeys(program.weights.values())
        self.read_only = [w.value.name for w in self.all if not w.host.flags.writeable]
        self._written = written
        self._has_run = self._is_overtaken = False
        # What each replica held at the last download, for the variables that ask for it.
        self._by_replica: dict[Weight, np.ndarray] = {}
        alive = [sharer for sharer in _sharers.get(program, ()) if sharer()]
        _sharers[program] = [*alive, weakref.ref(self)]

    @property
    def host_is_stale(self) -> bool:
        """Whether this Session ran, or another changed the host copies, since they last agreed."""
        return self._has_run or self._is_overtaken

    def note_run(self) -> None:
        """Note that the device copies are about to change."""
        self._has_run, self._program.host_is_current = True, False

    def _note_host_change(self) -> None:
        """Tell the other Sessions of the Ir that host copies are about to change."""
        for sharer in _sharers[self._program]:
            if (other := sharer()) and other is not self:
                other._is_overtaken, other._by_replica = True, {}

    def _reclaim(self, weight: Weight) -> None:
        """Make a host copy safe to write. If any device has borrowed it, that keeps the old one."""
        sharers = [sharer() for sharer in _sharers[self._program]]
        if any(other and other._borrows(weight) for other in sharers):
            weight.value.data = pages.copy_of(weight.host)

    def _borrows(self, weight: Weight) -> bool:
        return self._state.borrowed.get(weight) is weight.host

    def upload(self, weights: Iterable[Weight] | None = None) -> None:
        """Overwrite the device copies of `weights`, or of all."""
        _log.debug("Writing weights from host, and waiting for the devices.")
        if weights is None:
            weights, self._is_overtaken, self._by_replica = self.all, False, {}
        # A variable that was made after the Session has no device copy.
        weights = [weight for weight in weights if weight in self.all]
        self._state.upload(weights, lent=set(filter(_can_be_lent, weights)))

    def download(self) -> None:
        """Overwrite every host copy, and flush those that are files."""
        self.require_writable()
        self._note_host_change()
        with _reporting_partial_writes(
            "While still attached, call `Session.weights_to_host`"
        ) as reached:
            for weight in self.all:
                if content_of := self._state.contents(weight):
                    if not self._borrows(weight):
                        reached.append(weight.value.name)
                        self._reclaim(weight)
                        absorb(weight, self._replicas, content_of)
                    if weight.all_replicas:
                        rows = for_all_replicas(weight, self._replicas, content_of)
                        self._by_replica[weight] = rows
            self.flush()
        self._has_run = self._is_overtaken = False
        self._program.host_is_current = True
        _log.debug("Writing weights to host complete.")

    def flush(self) -> None:
        """Write the host copies that are files through to the disk."""
        for weight in self.all:
            if isinstance(weight.host, np.memmap) and weight.host.flags.writeable:
                weight.host.flush()

    def peek(self, weight: Weight, by_replica: bool = False) -> np.ndarray:
        """Return what a download would give, but change nothing. It may be the host copy itself."""
        home = weight.home.buffer if isinstance(weight.home, Slot) else weight.home
        may_differ = weight in self.all and (self._is_overtaken or home in self._written)
        content_of = self._state.contents(weight) if may_differ else None
        if content_of:
            value = dataclasses.replace(weight.value, data=np.array(weight.host))
            weight = dataclasses.replace(weight, value=value)
            absorb(weight, self._replicas, content_of)
        return for_all_replicas(weight, self._replicas, content_of) if by_replica else weight.host

    def require_writable(self) -> None:
        """Raise unless a download could write every host copy."""
        if self.read_only:
            raise Exception(
                f"Weights cannot be copied to the host, because {self.read_only} are backed by a "
                'read-only np.memmap. Open the files with mode "r+".'
            )

    def readable(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Return `tensors`, having checked that each has a host copy."""
        tensors = list(tensors)
        for t in tensors:
            if not isinstance(t, Variable | Constant):
                raise TypeError(
                    f"{t!r} is not of type Constant or Variable. Send other tensors to the host "
                    "with `ops.host_store`."
                )
            self._require_own(t)
        return tensors

    def host_copy(self, t: Tensor) -> np.ndarray:
        """Return what the host has of a Variable or Constant."""
        if not isinstance(t, Variable):
            return np.array(t._value.data)
        weight = t._weight
        if weight.all_replicas and not (isinstance(weight.host, np.memmap) and self._replicas == 1):
            if weight in self._by_replica:
                return self._by_replica[weight].copy()
            return for_all_replicas(weight, self._replicas)
        if isinstance(weight.host, np.memmap):
            return weight.host
        if not t.replica_grouping.is_const:
            return weight.host.copy()
        self._reclaim(weight)
        _exposed.add(weight)
        return weight.host.view()

    def device_copy(self, t: Tensor) -> np.ndarray:
        """Return what the device has of a Variable or Constant, and leave the host copy alone."""
        if not isinstance(t, Variable):
            return self.host_copy(t)
        return np.array(self.peek(t._weight, t._weight.all_replicas))

    def fills(self, tensors: Mapping[Variable, Any]) -> dict[Weight, Fill]:
        """Return what writes its data into each of `tensors`, or raise if any does not fit."""
        arrays = {t: self._checked(t, data) for t, data in tensors.items()}
        # Data from `get_tensor_data` may be a view of a host copy that is overwritten before it.
        overwritten = {id(_owner(t._weight.host)) for t in arrays}
        return {
            t._weight: functools.partial(
                np.copyto, src=data.copy() if id(_owner(data)) in overwritten else data
            )
            for t, data in arrays.items()
        }

    def overwrite(self, fills: Mapping[Weight, Fill]) -> None:
        """Overwrite some host copies."""
        self._note_host_change()
        for weight in fills:
            pages.prepare_to_fill(weight.host)
        with _reporting_partial_writes("Repeat the call") as reached:
            for weight, fill in fills.items():
                reached.append(weight.value.name)
                self._reclaim(weight)
                fill(weight.host)
                self._by_replica.pop(weight, None)

    def _checked(self, t: Variable, data: Any) -> np.ndarray:
        if not isinstance(t, Variable):
            raise TypeError(
                f"Tensor {getattr(t, 'id', t)} is not of type Variable, so it cannot be written."
            )
        self._require_own(t)
        wanted = t.dtype.as_numpy()
        if isinstance(data, numbers.Number | np.bool_) and not t.dtype._is_float8:
            require_held(np.array(data), wanted, f"The data for variable '{t.name}'")
            data = np.array(data).astype(wanted)
        if not isinstance(data, np.ndarray | np.generic) or data.dtype.newbyteorder("=") != wanted:
            found = f"{type(data).__name__} of {getattr(data, 'dtype', 'no dtype')}"
            raise TypeError(
                f"Variable '{t.name}' takes a NumPy array of dtype {t.dtype.name}, not a {found}. "
                "Convert it with `popxl.utils.to_numpy(data, variable.dtype)`."
            )
        if data.shape != t.shape_on_host:
            raise ValueError(
                f"Variable '{t.name}' has shape {t.shape_on_host} on the host, but the data has "
                f"shape {data.shape}."
            )
        if t._weight.all_replicas and t.replica_grouping.group_size > 1:
            raise NotImplementedError(
                f"Variable '{t.name}' cannot be written, as its retrieval mode is 'all_replicas' "
                "and its groups have several members. Use 'one_per_group'."
            )
        if not t._weight.host.flags.writeable:
            raise ValueError(
                f"Variable '{t.name}' is backed by a read-only np.memmap. Open it with mode 'r+'."
            )
        return np.asarray(data)

    def _require_own(self, t: Tensor) -> None:
        if t._value.body.program is not self._program:
            raise ValueError(
                f"'{t.name}' belongs to {t.ir}, but this Session runs {self._program.handle}."
            )


def _can_be_lent(weight: Weight) -> bool:
    """Whether a host copy is worth lending to a device, and cannot change behind our back."""
    is_private = weight not in _exposed and not isinstance(weight.host, np.memmap)
    return is_private and weight.host.nbytes >= pages.LARGE_BYTES


@contextlib.contextmanager
def _reporting_partial_writes(remedy: str) -> Iterator[list[str]]:
    """Yield a list for the names of the host copies that are written. A failure shows them."""
    names: list[str] = []
    try:
        yield names
    except BaseException as error:
        error.add_note(
            f"The host copies of {names} are overwritten, perhaps in part, and the others are "
            f"not. {remedy} to complete them."
        )
        raise


def _owner(array: Any) -> Any:
    """Return the object whose memory `array` is a view of."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return array
