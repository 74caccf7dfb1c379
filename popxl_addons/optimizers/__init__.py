"""Optimizers: modules whose graph updates one variable, and whose own variables are its state."""

from popxl_addons.optimizers.adam import AdamOptimizerStep

__all__ = ["AdamOptimizerStep"]
