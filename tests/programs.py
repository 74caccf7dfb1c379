"""Helpers that build and run small programs."""

import numpy as np

import popxl
from popxl import ops

PLACEMENTS = ("spread", "folded", "mixed")


def load(array, name=None):
    """Return a new input stream that fits one transfer like `array`, and the loaded tensor."""
    stream = popxl.h2d_stream(array.shape, popxl.dtype.as_dtype(array.dtype), name)
    return stream, ops.host_load(stream)


def store(t):
    """Send `t` to a new output stream and return the stream."""
    stream = popxl.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream


def run(build, *arrays, replicas=1, placement=None, **settings):
    """Run `build` on tensors streamed from `arrays` and return its result(s) as array(s).

    With several replicas, the arrays and the results have a leading replica axis. `settings` go
    to the Session.
    """
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        arrays = [np.asarray(array) for array in arrays]
        loads = [load(array[0, ...] if replicas > 1 else array) for array in arrays]
        results = build(*(t for _, t in loads))
        single = isinstance(results, popxl.Tensor)
        streams = [store(t) for t in ([results] if single else results)]
    with popxl.Session(ir, "cpu", placement=placement, **settings) as session:
        outputs = session.run({s: array for (s, _), array in zip(loads, arrays, strict=True)})
    return outputs[streams[0]] if single else [outputs[stream] for stream in streams]
