"""Keeping the host copies and the device copies of a program's variables in step."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from popxl._log import Logger
from popxl.core.ir import Program, Weight
from popxl.runtime.device_state import DeviceState
from popxl.runtime.weight_layout import absorb, for_all_replicas
from popxl.tensor import Constant, Tensor, Variable

_log = Logger("devicex")


class Weights:
    """The variables of one Session. The caller knows whether it is attached."""

    def __init__(self, program: Program, state: DeviceState) -> None:
        self._program, self._state = program, state
        self.all = list(program.weights.values())
        self.read_only = [w.value.name for w in self.all if not w.host.flags.writeable]
        # What each replica held at the last download, for the variables that ask for it.
        self._by_replica: dict[Weight, np.ndarray] = {}

    def upload(self, weights: Iterable[Weight]) -> None:
        """Overwrite the device copies of `weights`."""
        _log.debug("Writing weights from host, and waiting for the devices.")
        self._state.upload(weights)

    def download(self) -> None:
        """Overwrite every host copy, and flush those that are files."""
        self.require_writable()
        replicas = self._program.replicas
        for weight in self.all:
            if content_of := self._state.contents(weight):
                absorb(weight, replicas, content_of)
                if weight.all_replicas:
                    self._by_replica[weight] = for_all_replicas(weight, replicas, content_of)
        for weight in self.all:
            if isinstance(weight.host, np.memmap):
                weight.host.flush()
        self._program.host_is_current = True
        _log.debug("Writing weights to host complete.")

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
        if weight.all_replicas and not (
            isinstance(weight.host, np.memmap) and self._program.replicas == 1
        ):
            if weight in self._by_replica:
                return self._by_replica[weight].copy()
            return for_all_replicas(weight, self._program.replicas)
        if isinstance(weight.host, np.memmap):
            return weight.host
        return weight.host.view() if t.replica_grouping.is_const else weight.host.copy()

    def write(self, tensors: Mapping[Variable, Any]) -> list[Weight]:
        """Overwrite the host copies of `tensors`, all or none, and return their weights."""
        checked = {t: self._checked(t, data) for t, data in tensors.items()}
        hosts = {id(t._weight.host) for t in checked}
        # Data from `get_tensor_data` may be a view of a host copy that is overwritten before it.
        staged = {
            t._weight: data.copy() if hosts & {id(data), id(data.base)} else data
            for t, data in checked.items()
        }
        for weight, data in staged.items():
            self.overwrite(weight, data)
        return list(staged)

    def overwrite(self, weight: Weight, data: np.ndarray) -> None:
        """Overwrite one host copy with data that fits."""
        weight.host[...] = data
        self._by_replica.pop(weight, None)

    def _checked(self, t: Variable, data: Any) -> np.ndarray:
        if not isinstance(t, Variable):
            raise TypeError(
                f"Tensor {getattr(t, 'id', t)} is not of type Variable, so it cannot be written."
            )
        self._require_own(t)
        wanted = t.dtype.as_numpy()
        if isinstance(data, numbers.Number | np.bool_) and not t.dtype._is_float8:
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
