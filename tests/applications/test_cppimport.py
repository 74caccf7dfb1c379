import hashlib
import importlib
import sys

import numpy as np
import pytest

import popxl
from cppimport import import_hook
from cppimport._rotary_pos_embed import RotaryPosEmbedOp
from popxl import ops
from popxl.context import get_current_context
from popxl.errors import PopartError
from tests.programs import run

BINDING = "rotary_pos_embed_binding"


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A package like an application's, whose C++ counts as the one that the stand-in is for."""
    folder = tmp_path / "carried_op"
    folder.mkdir()
    (folder / "__init__.py").write_text(f"from . import {BINDING}")
    (folder / f"{BINDING}.cpp").write_bytes(b"// second\r\n")
    (folder / "common.hpp").write_bytes(b"// first\n")
    (folder / f".rendered.{BINDING}.cpp").write_bytes(b"// left by a build")
    digest = hashlib.sha256(b"// first\n// second\n").hexdigest()
    monkeypatch.setitem(import_hook._STAND_INS, (BINDING, digest), "cppimport._rotary_pos_embed")
    monkeypatch.syspath_prepend(tmp_path)
    yield folder
    for name in ("carried_op", f"carried_op.{BINDING}"):
        sys.modules.pop(name, None)


def binding():
    return getattr(importlib.import_module("carried_op"), BINDING)


def test_known_cpp_gets_its_stand_in(package):
    assert binding().RotaryPosEmbedOp is RotaryPosEmbedOp
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("carried_op.common")


def test_edited_or_unknown_cpp_is_refused_with_a_way_out(package):
    (package / "common.hpp").write_text("// edited")
    with pytest.raises(ImportError, match=f"{BINDING}.cpp.*other C\\+\\+. Write {BINDING}.py"):
        binding()
    (package.parent / "own_op.cpp").touch()
    with pytest.raises(ImportError, match="own_op.cpp.*compile. Write own_op.py.*custom_op"):
        importlib.import_module("own_op")


def test_a_python_module_beside_the_cpp_wins(package):
    (package / f"{BINDING}.py").write_text("ported = True")
    assert binding().ported


def rotary(t, sin, cos, rotary_dim=16):
    """Take the steps of the applications' wrapper."""
    context = get_current_context()
    graph, settings = context.graph, context._get_op_settings("rotary_pos_embed")
    inputs, outputs = {0: t.id, 1: sin.id, 2: cos.id}, {0: graph._create_tensor_id("rotary_out")}
    op = RotaryPosEmbedOp.createOpInGraph(graph._pb_graph, inputs, outputs, rotary_dim, settings)
    context._op_created(op)
    return popxl.Tensor._from_pb_tensor(op.outTensor(0))


@pytest.mark.parametrize(
    ("dtype", "table_batch", "tolerance"),
    [(popxl.float32, 1, 1e-6), (popxl.float16, 3, 1e-3), (popxl.bfloat16, 3, 8e-3)],
)
def test_the_rotary_op_and_its_gradient_are_complex_products(dtype, table_batch, tolerance):
    rng = np.random.default_rng(0)
    t, grad = rng.normal(size=(2, 2, 3, 64, 4, 24)).astype(dtype.as_numpy())
    angles = rng.normal(size=(2, table_batch, 64, 8))
    sin, cos = np.sin(angles).astype(t.dtype), np.cos(angles).astype(t.dtype)

    def build(t, sin, cos, grad):
        graph = popxl.gir().create_graph(rotary, t, sin, cos)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])
        site = ops.call_with_info(graph, t, sin, cos)
        return *site.outputs, *ops.call(info.graph, grad, inputs_dict=info.inputs_dict(site))

    turn = (cos.astype(float) + 1j * sin.astype(float))[..., None, :]
    results = run(build, t, sin, cos, grad, replicas=2)
    for result, x, factor in zip(results, (t, grad), (turn, turn.conj()), strict=True):
        x = x.astype(float)
        z = (x[..., :8] + 1j * x[..., 8:16]) * factor
        expected = np.concatenate([z.real, z.imag, x[..., 16:]], -1)
        assert result.dtype == t.dtype
        np.testing.assert_allclose(result.astype(float), expected, tolerance, 1e-6)


def test_a_stand_in_is_traced_to_the_programs_line():
    with popxl.Ir().main_graph as main:
        t, table = popxl.variable(np.ones((1, 2, 1, 4))), popxl.constant(np.ones((1, 2, 2)))
        rotary(t, table, table, 4)
    assert "test_cppimport.py:" in main.listing()


@pytest.mark.parametrize(
    ("table", "rotary_dim", "message"),
    [
        ((1, 2, 1), 3, "even"),
        ((1, 2, 3), 6, "fit"),
        ((2, 2), 4, "axes"),
        ((1, 3, 2), 4, "broadcast"),
    ],
)
def test_the_rotary_op_checks_its_shapes(table, rotary_dim, message):
    with popxl.Ir().main_graph, pytest.raises(PopartError, match=message):
        t, table = popxl.variable(np.ones((1, 2, 1, 4))), popxl.constant(np.ones(table))
        rotary(t, table, table, rotary_dim)
