"""What comes before the first run: building, lowering, compiling and loading."""

import functools
import os
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import popxl
from benchmarks import in_jax, in_popxl, workloads
from benchmarks.measure import in_fresh_process, memory_mb
from popxl import ops
from popxl.core.fingerprint import fingerprint
from popxl.lowering.pipeline import lower
from popxl.lowering.replicas.placement import Placement


def _timed(function):
    """Call `function` with the backend already started, which every contender needs alike."""
    jax.devices()
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def _with_cache(function, hit, **arguments):
    with tempfile.TemporaryDirectory() as folder:
        if hit:
            in_fresh_process(function, folder=folder, **arguments)
            files = sorted(Path(folder).iterdir())
        measured = in_fresh_process(function, folder=folder, **arguments)
        assert not hit or (files and files == sorted(Path(folder).iterdir())), "It was a miss."
        return measured


def start_popxl(folder, with_building):
    os.environ["POPXL_CACHE_DIR"] = folder
    workload = workloads.make("transformer")
    building, (ir, inputs, losses) = _timed(lambda: in_popxl.build("transformer", workload))
    seconds, session = _timed(lambda: popxl.Session(ir))
    with session:
        loss = float(session.run(inputs)[losses])
    return {"seconds": seconds + building * with_building, "results": [loss]}


def start_jax(folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jitted, *arguments = in_jax.build("transformer", workloads.make("transformer"))
    seconds, compiled = _timed(lambda: jitted.lower(*arguments).compile())
    return {"seconds": seconds, "results": np.asarray(compiled(*arguments)[1]).tolist()}


cached_popxl = functools.partial(_with_cache, "startup.start_popxl")
cached_jax = functools.partial(_with_cache, "startup.start_jax")


def differentiate_in_popxl(layers):
    weights, tokens, _ = workloads.make("transformer", layers)
    specs = {name: popxl.TensorSpec(w.shape, popxl.float32) for name, w in weights.items()}
    x = popxl.TensorSpec(tokens.shape, popxl.int32)
    return {
        "seconds": _timed(lambda: in_popxl.differentiate(popxl.Ir(), "transformer", x, specs))[0]
    }


def differentiate_in_jax(layers):
    arguments = workloads.make("transformer", layers)
    gradient = jax.grad(functools.partial(in_jax.loss, model="transformer"))
    return {"seconds": _timed(lambda: jax.make_jaxpr(gradient)(*arguments))[0]}


def front_end(count):
    """Build, check, hash and functionalise `count` ops, with views and unsequenced writes."""

    def compile_without_xla():
        ir = popxl.Ir()
        with ir.main_graph:
            x, weights = popxl.variable(np.ones((2, 2))), []
            for _ in range(count // 5):
                weights.append(popxl.variable(np.ones(4)))
                x = ops.relu_(x @ weights[-1].reshape_((2, 2)))
            x = x.flatten()
            for weight in reversed(weights):
                x = ops.add_(weight, ops.tanh(x))
        return fingerprint(ir._program), lower(ir._program.main, Placement(1, 1))

    jax.devices()
    before = memory_mb("VmRSS")
    return {"seconds": _timed(compile_without_xla)[0], "added_mb": memory_mb() - before}
