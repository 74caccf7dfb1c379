"""What a Session tells about its program."""

import contextlib
import dataclasses
import os
import re
import select
import threading

import jax
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.runtime import stopwatch
from tests.programs import PLACEMENTS, load, store
from tests.runtime.models import summer

PRODUCT = 2 * 4 * 8 * 8


def product_ir(use, replicas=1):
    """Return an Ir that stores `use(graph, x, w)`, where the graph multiplies 4x8 by 8x8."""
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        x, w = load(np.zeros((4, 8), "f"))[1], popxl.variable(np.ones((8, 8), "f"))
        with popxl.name_scope("encoder"):
            graph = ir.create_graph(lambda x, w: x @ w, x, w)
            store(use(graph, x, w)[-1])
    return ir


def nested(graph, x, w):
    inner = graph.ir.create_graph(lambda x, w: ops.repeat(graph, 3, x, w), x, w)
    return ops.repeat(inner, 5, x, w)


def either(graph, x, w):
    cheap = graph.ir.create_graph(lambda x: x + 1, x)
    return ops.conditional(load(np.bool_(True))[1], graph, cheap, [x, w], [x])


def weight_gradient(graph, x, w):
    grad = popxl.transforms.autodiff(graph, grads_required=[graph.inputs[1]])
    site = ops.call_with_info(graph, x, w)
    return ops.call(grad.graph, site.outputs[0], inputs_dict=grad.inputs_dict(site))


def convolved(graph, x, w):
    return [ops.conv(x.reshape((1, 4, 2, 4)), w.reshape((4, 4, 2, 2)))]


@pytest.mark.parametrize(
    ("use", "flops"),
    [
        (ops.call, PRODUCT),
        (nested, 15 * PRODUCT),
        (either, PRODUCT),
        (weight_gradient, 2 * PRODUCT),
        (convolved, 2 * (4 * 3) * (4 * 2 * 2)),
        (lambda graph, x, w: [ops.sum(ops.exp(x))], 32 + 32),
    ],
)
def test_flops_count_what_one_run_does(use, flops):
    assert popxl.Session(product_ir(use)).report().flops == flops


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_amounts_cover_all_replicas(placement):
    def use(graph, x, w):
        ops.remote_store(popxl.remote_buffer(x.shape, x.dtype, entries=10), 0, x)
        return nested(graph, x, w)

    report = popxl.Session(product_ir(use, replicas=4), placement=placement).report()
    devices = {"spread": 4, "folded": 1, "mixed": 2}[placement]
    assert report.placement.startswith(placement) and report.flops == 4 * 15 * PRODUCT
    assert (report.variable_bytes, report.remote_buffer_bytes) == (devices * 256, 4 * 10 * 128)
    assert report.temporary_bytes >= 4 * 128
    assert "One run         30.7 kFLOP\n" in str(report)


def test_a_cache_hit_tells_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    compiled, loaded = (popxl.Session(product_ir(nested)) for _ in range(2))
    assert "stablehlo.dot_general" in loaded.stablehlo() == compiled.stablehlo()
    first, second = compiled.report(), loaded.report()
    assert not first.cache_hit and first.compile_seconds > 0
    assert second == dataclasses.replace(
        first, cache_hit=True, compile_seconds=second.compile_seconds
    )
    assert "loaded from the cache" in str(second)


def test_op_and_scope_names_reach_the_profiler():
    def use(graph, x, w):
        with popxl.name_scope("head"):
            return [ops.exp(ops.repeat(graph, 2, x, w)[0])]

    session = popxl.Session(product_ir(use))
    compiled = session._Session__entry_points[None].executable.compiled
    names = " ".join(re.findall(r'op_name="(.*?)"', compiled.as_text()))
    assert re.search(r"encoder/head/repeat/\S*matmul", names) and "encoder/head/exp" in names
    assert "encoder/head/exp" in session.stablehlo(debug_info=True)


def test_a_long_compilation_shows_on_a_terminal_only(monkeypatch, capfd):
    reader, writer = os.openpty()
    real_compile, patience = jax.stages.Lowered.compile, [0.05, 60]

    def slow_compile(*arguments):
        select.select([reader], [], [], patience.pop(0))
        return real_compile(*arguments)

    monkeypatch.setattr(stopwatch, "_FIRST_SHOWN_AFTER_SECONDS", 0)
    monkeypatch.setattr(jax.stages.Lowered, "compile", slow_compile)
    popxl.Session(summer().ir)
    assert capfd.readouterr().err == ""

    threads = threading.active_count()
    with open(reader, "rb", 0) as screen, open(writer, "w") as terminal:
        with contextlib.redirect_stderr(terminal):
            popxl.Session(summer().ir)
        print(file=terminal, flush=True)
        shown = screen.readline().decode()
    assert re.fullmatch(r"(\rpopxl: Compiling\.\.\. \d+ s)+\r {23,}\r\r\n", shown)
    assert threading.active_count() == threads
