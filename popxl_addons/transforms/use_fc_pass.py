"""Switches for how an IPU lays out the weights of matmuls. They have no effect here."""

from popxl import Ir


def disable_fc_pass(ir: Ir) -> None:
    """Do nothing: XLA chooses layouts."""


def enable_fc_pass(ir: Ir) -> None:
    """Do nothing: XLA chooses layouts."""
