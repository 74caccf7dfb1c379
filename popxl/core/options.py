"""The object behind `ir.options`. Its field names are PopART's."""

import copy
import difflib
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from types import SimpleNamespace
from typing import Any, NamedTuple

from popxl._base.log import Logger
from popxl._base.refusals import unsupported

MAX_REPLICAS = 1024

_log = Logger("ir")

# What tunes an IPU's speed, memory or reports, with its default. It is stored and has no effect.
_TUNING: dict[str, Any] = {
    "accumulateOuterFragmentSettings": SimpleNamespace(),
    "aliasZeroCopy": False,
    "autodiffSettings": SimpleNamespace(),
    "bufferingDepthMap": {},
    "compilationProgressLogger": None,
    "compilationProgressTotal": 100,
    "compileEngine": True,
    "constantWeights": True,
    "convolutionOptions": {},
    "decomposeGradSum": False,
    "defaultBufferingDepth": 1,
    "defaultPrefetchBufferingDepth": 1,
    "delayVarUpdates": True,
    "disableGradAccumulationTensorStreams": False,
    "enableExplicitMainLoops": True,
    "enableFullyConnectedPass": True,
    "enableLoadAndOffloadRNGState": False,
    "enableMergeExchange": False,
    "enableNonStableSoftmax": False,
    "enableOutlining": False,
    "enableOutliningCopyCostPruning": True,
    "enablePrefetchDatastreams": True,
    "enableStableNorm": False,
    "enableVariablesCaching": True,
    "experimentalSettings": SimpleNamespace(),
    "explicitRecomputation": True,
    "exportPoplarComputationGraph": False,
    "exportPoplarVertexGraph": False,
    "gclOptions": {},
    "groupHostSync": False,
    "instrumentWithHardwareCycleCounter": False,
    "looseThresholdAtPeak": 1_000_000,
    "lstmOptions": {},
    "matmulOptions": {},
    "numIOTiles": 0,
    "opxAliasChecking": False,
    "opxModifyChecking": False,
    "outlineSequenceBreakCost": 10_000.0,
    "outlineThreshold": 1.0,
    "rearrangeAnchorsOnHost": True,
    "rearrangeStreamsOnHost": False,
    "replicatedCollectivesSettings": SimpleNamespace(),
    "reportOptions": {},
    "scheduleNonWeightUpdateGradientConsumersEarly": False,
    "swapLimitScheduler": 1_000_000_000,
    "timeLimitScheduler": 1e9,
    "useHostCopyOps": True,
    "virtualGraphMode": None,
}

# What would change results on an IPU, with its default and what happens here instead.
_NOT_HONOURED: dict[str, tuple[Any, str]] = {
    "enableGradientAccumulation": (False, "a run executes the main graph once. Use `ops.repeat`"),
    "accumulationFactor": (1, "a run executes the main graph once. Use `ops.repeat`"),
    "syntheticDataMode": (None, "streams always carry the data that `run` is given"),
}

_DEFAULTS = _TUNING | {name: default for name, (default, _) in _NOT_HONOURED.items()}


@dataclass
class SessionOptions:
    """Settings of one Ir, read when a Session is made.

    The fields below are honoured. Any other can be set and read back, and has no effect; the log
    warns, once, if it is unknown or would change results on an IPU.
    """

    enableEngineCaching: bool = False
    cachePath: str = "session_cache"
    engineOptions: dict[str, str] = field(default_factory=dict)
    dotChecks: set[str] = field(default_factory=set)
    logDir: str = ""
    enableInplaceAmbiguityChecking: bool = True
    throwIfLog2ScaleTensorNotInRange: bool = True
    groupNormStridedChannelGrouping: bool = False
    enableStochasticRounding: bool = False
    enableFloatingPointChecks: bool = False
    partialsTypeMatMuls: str = ""
    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    enableDistributedReplicatedGraphs: bool = False
    globalReplicationFactor: int = 1
    globalReplicaOffset: int = 0

    def __post_init__(self) -> None:
        self._warned: set[str] = set()
        ours, theirs = os.environ.get("POPXL_CACHE_DIR"), os.environ.get("POPART_CACHE_DIR")
        if ours and theirs and ours != theirs:
            _log.warn(f"POPXL_CACHE_DIR ({ours}) overrides POPART_CACHE_DIR ({theirs}).")
        if folder := ours or theirs:
            self.enableEngineCaching, self.cachePath = True, folder

    def _fix_replicas_when(self, has_session: Callable[[], bool]) -> None:
        self._has_session = has_session

    def __getattr__(self, name: str) -> Any:
        if name not in _DEFAULTS:
            raise unsupported(f"The session option `{name}`", _suggestion(name))
        return vars(self).setdefault(name, copy.copy(_DEFAULTS[name]))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("replicatedGraphCount", "globalReplicationFactor"):
            value = self._as_replica_count(value)
        elif name in _NOT_HONOURED:
            default, effect = _NOT_HONOURED[name]
            if value != default:
                self._warn_once(name, f"{effect}.")
        elif name not in _HONOURED and name not in _TUNING and not name.startswith("_"):
            self._warn_once(name, f"it is unknown. {_suggestion(name)}")
        super().__setattr__(name, value)

    def _as_replica_count(self, value: Any) -> int:
        if "_has_session" in vars(self) and self._has_session():
            raise RuntimeError(
                "The replication factor cannot change once the Ir has a Session. Build a new Ir."
            )
        if isinstance(value, str) or not 1 <= operator.index(value) <= MAX_REPLICAS:
            raise ValueError(
                f"The replication factor must be between 1 and {MAX_REPLICAS}, but got {value!r}."
            )
        return int(value)

    def _warn_once(self, name: str, reason: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            _log.warn(f"The session option `{name}` is ignored: {reason}")


_HONOURED = [option.name for option in fields(SessionOptions)]


def _suggestion(name: str) -> str:
    if similar := difflib.get_close_matches(name, [*_HONOURED, *_DEFAULTS], n=1, cutoff=0.8):
        return f"Did you mean `{similar[0]}`?"
    return f"The options with an effect are {', '.join(_HONOURED)}."


@dataclass(frozen=True)
class Option:
    """An attribute that stands for a session option, which may be set after the op is added."""

    name: str

    def __repr__(self) -> str:
        return self.name


class FloatMode(NamedTuple):
    """What a Session does about floats that leave their range.

    Attributes:
        is_checked: A run raises for the first NaN or infinity.
        saturates: A float16 result that is too large becomes the largest number.
    """

    is_checked: bool = False
    saturates: bool = False

    @classmethod
    def of(
        cls, options: SessionOptions, is_an_ipu: bool, overflow: str | None, check_nans: bool
    ) -> "FloatMode":
        """Return the mode that the options, the device and a Session's arguments ask for."""
        if overflow not in (None, "saturate", "inf"):
            raise ValueError(f'`float16_overflow` is "saturate" or "inf", not {overflow!r}.')
        if overflow is None:
            wants_inf = str(options.engineOptions.get("debug.nanOverflowMode")).lower() == "true"
            overflow = "saturate" if is_an_ipu and not wants_inf else "inf"
        is_checked = bool(check_nans or options.enableFloatingPointChecks)
        # A checked run is undone at its first overflow, so it has none to saturate.
        return cls(is_checked, overflow == "saturate" and not is_checked)
