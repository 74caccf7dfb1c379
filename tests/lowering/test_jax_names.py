"""What popxl knows by name still exists in the installed JAX, which would not say otherwise."""

import gc
import sys

import jax
import numpy as np
import pytest
from jax import lax
from jax.extend import core

import popxl
from popxl.targets import CPU, GPU
from popxl.targets.cpu import options as cpu_options
from popxl.targets.gpu import options as gpu_options
from popxl.xla.primitives import NAMES
from tests.programs import run


def test_every_primitive_that_a_pass_looks_for_exists():
    existing = {each.name for each in gc.get_objects() if issubclass(type(each), core.Primitive)}
    assert len(NAMES) > 80 and NAMES - existing == set()


def in_a_loop(x):
    return lax.fori_loop(0, 9, lambda i, x: lax.optimization_barrier(x * 2), x)


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
def test_xla_takes_every_option(target):
    traced = jax.jit(in_a_loop).trace(np.float32(1))
    options = target.xla_options(traced.jaxpr)
    if target is GPU:
        options |= gpu_options._FOR_LARGE_LOADS | gpu_options._FOR_COLLECTIVES
        options |= gpu_options._RECORDED_LOOPS
    assert traced.lower().compile(options)(np.float32(1)) == 512
    with pytest.raises(Exception, match="xla_no_such_option"):
        traced.lower().compile(options | {"xla_no_such_option": True})


@pytest.mark.parametrize(
    ("name", "function", "mark", "is_made_by_it"),
    [
        (cpu_options._BARRIER_REMOVAL, in_a_loop, "opt-barrier", False),
        (
            cpu_options._SMALL_LOOPS,
            lambda x: lax.fori_loop(0, 9, jax.numpy.add, x),
            "small_call",
            True,
        ),
    ],
)
def test_disabling_a_pass_of_the_cpu_has_its_effect(name, function, mark, is_made_by_it):
    lowered = jax.jit(function).lower(np.float32(1))
    others = {cpu_options._SMALL_LOOPS} - {name}
    texts = [
        lowered.compile({"xla_disable_hlo_passes": ",".join(names)}).as_text()
        for names in (others, {name, *others})
    ]
    assert [mark in text for text in texts] == [is_made_by_it, not is_made_by_it]


def test_programs_compile_without_the_accessors_that_jax_has_marked_for_deletion(monkeypatch):
    if hasattr(core.Jaxpr, "with_consts"):
        # JAX itself may still use it.
        monkeypatch.setattr(core.Jaxpr, "jaxpr", property(only_for_jax), raising=False)
    doubled = popxl.custom_op(lambda x: lax.scan(lambda total, row: (total + row, row), x[0], x)[0])
    assert run(lambda x: doubled(x) / 2, np.float32([1, 2, 3])) == 3.5


def only_for_jax(jaxpr):
    assert not sys._getframe(1).f_globals["__name__"].startswith("popxl")
    return jaxpr
