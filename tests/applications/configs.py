"""Settings in the manner of Graphcore's applications."""

# ruff: noqa: RUF009, UP006, UP035, UP045
from dataclasses import dataclass
from typing import Optional, Tuple

from examples_utils.parsing.simple_parsing_tools import Choice, Config, flag


class Precision(Choice):
    float32 = "single"
    float16 = "half"


@dataclass
class Model(Config):
    @dataclass
    class Attention(Config):
        heads: int = 16
        rotary_dim: Optional[int] = None
        name: str = "causal"

    layers: int = 1
    eval: bool = flag(False)
    cache: bool = flag(True)
    precision: Precision = Precision.float16
    attention: Attention = Attention(heads=8)


@dataclass
class Training(Config):
    @dataclass
    class Optimizer(Config):
        @dataclass
        class LearningRate(Config):
            maximum: float = 1e-4

        name: str = "adam"
        learning_rate: LearningRate = LearningRate()

    steps: int = 1
    optimizer: Optimizer = Optimizer()


@dataclass
class Execution(Config):
    available_memory_proportion: Tuple[float, ...] = (0.6,)
    name: str = "phased"
    stages: int = None

    def __post_init__(self):
        self.stages = self.stages or len(self.available_memory_proportion)


@dataclass
class Checkpoint(Config):
    save: str | None = None
    load: "str | None" = "latest"
    steps: int = 0


@dataclass
class Settings(Config):
    model: Model = Model()
    training: Training = Training()
    execution: Execution = Execution()
    checkpoint: Checkpoint = Checkpoint()
