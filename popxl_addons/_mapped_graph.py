"""The graphs that do one thing to each leaf of a tree, such as storing or gathering it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import popxl
from popxl import Tensor
from popxl_addons import _core
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_tensors import NamedTensors


def tile_set(use_io_tiles: bool) -> AbstractContextManager[None]:
    """Tag new ops with the IO tiles, if asked to."""
    return popxl.io_tiles() if use_io_tiles else nullcontext()


def mapped_graph(
    name: str, tensors: NamedTensors, fn: Callable[[str, Tensor], Tensor]
) -> tuple[GraphWithNamedArgs, list[str]]:
    """Return a graph that applies `fn(key, input)` to an input like each leaf, and the keys.

    Inputs, outputs and keys are in sorted key order. The leaves may be variable factories too.
    """
    keys, models = tensors.unpack()
    with _core.editing(popxl.gir().create_empty_graph(name)) as graph:
        inputs = [_core.input_like(t, name=key) for key, t in zip(keys, models, strict=True)]
        for key, t in zip(keys, inputs, strict=True):
            popxl.graph_output(fn(key, t))
    return GraphWithNamedArgs(graph, NamedTensors.pack(keys, inputs)), list(keys)
