"""Where an IPU keeps tensors and runs ops. Programs name these types; nothing reads them."""

import enum
from dataclasses import dataclass


class TensorStorage(enum.Enum):
    """Whether a tensor is in the device's own memory."""

    OnChip = "OnChip"
    OffChip = "OffChip"


class ReplicatedTensorSharding(enum.Enum):
    """Whether a tensor is split over replicas."""

    On = "On"
    Off = "Off"


@dataclass(unsafe_hash=True)
class TensorLocation:
    """A storage and a sharding."""

    storage: TensorStorage = TensorStorage.OnChip
    replicated_tensor_sharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off


class TileSet(enum.Enum):
    """The tiles of an IPU that an op runs on."""

    Compute = 0
    IO = 1
    Undefined = 2
    N = 3


class ExecutionContext(enum.Enum):
    """The part of an IPU program that an op belongs to."""

    Normal = 0
    AccumulateOuterFragment = 1
    WeightsFromHostFragment = 2
    WeightsToHostFragment = 3
    OptimizerFromHostFragment = 4
    Subgraph = 5
