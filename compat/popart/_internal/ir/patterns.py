"""What programs pass to `ir._pb_ir.setPatterns`. It has no effect."""

import enum
from dataclasses import dataclass


class PatternsLevel(enum.Enum):
    """How much PopART would simplify a graph."""

    NoPatterns = 0
    Minimal = 1
    Default = 2
    All = 3


@dataclass
class Patterns:
    """The simplifications of one level."""

    level: PatternsLevel = PatternsLevel.Default
