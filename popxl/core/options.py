"""The object behind `ir._pb_ir.getSessionOptions()`. Its field names are PopART's."""

import os
from dataclasses import dataclass, field

from popxl._log import Logger

_log = Logger("ir")


@dataclass
class SessionOptions:
    """Settings of one Ir, read when a Session is made."""

    enableEngineCaching: bool = False
    cachePath: str = "session_cache"
    engineOptions: dict[str, str] = field(default_factory=dict)
    dotChecks: set[str] = field(default_factory=set)
    logDir: str = ""
    enableInplaceAmbiguityChecking: bool = True
    throwIfLog2ScaleTensorNotInRange: bool = True
    groupNormStridedChannelGrouping: bool = False
    partialsTypeMatMuls: str = ""
    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    enableDistributedReplicatedGraphs: bool = False
    globalReplicationFactor: int = 1
    globalReplicaOffset: int = 0

    def __post_init__(self) -> None:
        ours, theirs = os.environ.get("POPXL_CACHE_DIR"), os.environ.get("POPART_CACHE_DIR")
        if ours and theirs and ours != theirs:
            _log.warn(f"POPXL_CACHE_DIR ({ours}) overrides POPART_CACHE_DIR ({theirs}).")
        if folder := ours or theirs:
            self.enableEngineCaching, self.cachePath = True, folder
