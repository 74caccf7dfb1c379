"""The cache key covers what an op from outside the package computes, however it is defined."""

import importlib
import subprocess
import sys

import numpy as np
import pytest

import popxl
from popxl._build.emit import emit
from popxl.core.fingerprint import fingerprint
from tests.programs import run

HEADER = """
import functools
import jax, jax.numpy as jnp, numpy as np
from popxl.core.gradient import by_hand, by_vjp
from popxl.core.op import define_op
from popxl.lowering.replicas.linearity import linear_in
define = define_op(infer=lambda t: t, grad=by_vjp(0))
"""
# Each makes `op`, and is edited by changing N.
SOURCES = {
    "body": "@define\ndef op(t): return t * N",
    "global": "SCALE = N\n@define\ndef op(t): return t * SCALE",
    "array": "TABLE = np.ones(5000); TABLE[250] = N\n@define\ndef op(t): return t * TABLE[250]",
    "jax array": "TABLE = jnp.array([N])\n@define\ndef op(t): return t * TABLE[0]",
    "helper": "def helper(t): return t * N\n@define\ndef op(t): return helper(t)",
    "jitted helper": "@jax.jit\ndef helper(t): return t * N\n@define\ndef op(t): return helper(t)",
    "mapped helper": "helper = jax.vmap(lambda t: t * N)\n@define\ndef op(t): return helper(t)",
    "partial": "helper = functools.partial(jnp.multiply, N)\n@define\ndef op(t): return helper(t)",
    "closure": "def make(k):\n  def op(t): return t * k\n  return op\nop = define(make(N))",
    "default": "@define\ndef op(t, *, k=N): return t * k",
    "object": "class C: pass\nc = C(); c.k = N\n@define\ndef op(t): return t * c.k",
    "method": "class C:\n  def f(self, t): return t * N\n@define\ndef op(t): return C().f(t)",
    "gradient": "op = define_op(infer=lambda t: t, grad=by_hand(lambda g, t: g * N))(lambda t: t)",
    "table": "op = linear_in(*[(0,)] * (N - 2))(define(lambda t: t))",
}


def op_from(source, number):
    namespace = {"__name__": "notebook"}
    exec(HEADER + source.replace("N", str(number)), namespace)
    return namespace["op"]


def key_of(op):
    ir = popxl.Ir()
    with ir.main_graph:
        emit(op, popxl.variable([1.0]))
    return fingerprint(ir._program)


@pytest.mark.parametrize("source", SOURCES)
def test_an_edit_changes_the_key_and_defining_the_op_again_does_not(source):
    first, again, edited = (key_of(op_from(SOURCES[source], number)) for number in (2, 2, 3))
    assert first == again != edited


@pytest.mark.parametrize("how", ["import scales", "def op(t):\n  import scales"])
def test_an_edit_of_another_module_changes_the_key(how, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    head = f"@define\n{how}" if how.startswith("def") else f"{how}\n@define\ndef op(t):"
    keys = []
    for factor in (2, 2, 30):
        (tmp_path / "scales.py").write_text(f"def scaled(t): return t * {factor}")
        monkeypatch.delitem(sys.modules, "scales", raising=False)
        importlib.invalidate_caches()
        keys.append(key_of(op_from(f"{head}\n  return scales.scaled(t)", 0)))
    assert keys[0] == keys[1] != keys[2]


def test_an_edited_op_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    for factor, files in ((2, 1), (3, 2), (2, 2)):
        op = op_from(SOURCES["body"], factor)
        assert run(lambda t, op=op: emit(op, t), np.float32(5)) == 5 * factor
        assert len(list(tmp_path.iterdir())) == files


@pytest.mark.long
def test_the_keys_are_equal_in_another_process():
    keys = "[key_of(op_from(source, 2)) for source in SOURCES.values()]"
    script = f"from tests.core.test_op_digest import *; print({keys})"
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert found.stdout.strip() == str(eval(keys)), found.stderr
