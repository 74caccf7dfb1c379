"""Optimizers over nests of variables, with PyTorch's arguments and defaults."""

from popxl.optim._adamw import AdamW
from popxl.optim._sgd import SGD

__all__ = ["AdamW", "SGD"]
