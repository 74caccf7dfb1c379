"""The passes together: what is pruned, what is dumped, and what happens when JAX changes."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.lowering.pipeline import optimise
from popxl.ssa.ir import CALL, all_steps
from popxl.targets import CPU
from popxl.targets.cpu import convolutions
from popxl.xla import fences
from tests.lowering.helpers import lowered
from tests.ops.rows.windows import conv
from tests.programs import load, run, store


def test_a_graph_whose_gradient_is_never_called_returns_nothing_for_it():
    def attention(q, k, v):
        return ops.softmax(q @ k.T * 0.5, -1) @ v

    ir = popxl.Ir()
    with ir.main_graph:
        _, x = load(np.ones((64, 8), np.float32))
        graph = ir.create_graph(attention, x, x, x)
        popxl.transforms.autodiff(graph)
        store(ops.call(graph, ops.call(graph, x, x, x)[0], x, x)[0])
    assert (64, 64) in [t.shape for t in graph.outputs]
    calls = [step for step in all_steps(optimise(lowered(ir), CPU)) if step.op is CALL]
    assert [[temp.shape for temp in call.functions[0].results] for call in calls] == [[(64, 8)]] * 2


def test_gradient_nodes_have_one_op_whose_attributes_name_the_forward_op():
    ir, spec = popxl.Ir(), popxl.TensorSpec((2, 2), popxl.float32)
    graphs = [ir.create_graph(function, spec, spec) for function in (ops.matmul, ops.mul)]
    bodies = [popxl.transforms.autodiff(graph).graph._body for graph in graphs]
    nodes = [node for body in bodies for node in body.nodes if "forward" in node.attrs]
    assert len({node.op for node in nodes}) == 1
    assert [(node.attrs["forward"].op, node.attrs["operand"]) for node in nodes] == [
        (graph._body.nodes[0].op, operand) for graph in graphs for operand in (0, 1)
    ]
    assert [node.name for node in nodes] == ["matmul_grad"] * 2 + ["mul_grad"] * 2


@pytest.mark.on_a_cpu
def test_the_program_is_dumped_after_each_pass_also_on_a_cache_hit(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_DUMP_DIR", str(tmp_path / "dumps"))
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path / "cache"))
    for _ in range(2):
        run(ops.tanh, np.ones((2, 3), np.float32), replicas=2, placement="folded")
    first, second = (sorted(folder.iterdir()) for folder in sorted((tmp_path / "dumps").iterdir()))
    assert [path.read_text() for path in first] == [path.read_text() for path in second]
    texts = {path.stem[3:]: path.read_text() for path in first}
    assert {"functionalise", "prune", "fold", "hoist_sums"} < texts.keys()
    assert ": float32[3] = tanh(%" in texts["prune"] and "programs.py:" in texts["prune"]
    assert "float32[3] x2 = tanh(%" in texts["fold"]


def test_a_dump_folder_that_cannot_be_made_only_warns(tmp_path, monkeypatch, capfd):
    (tmp_path / "file").touch()
    monkeypatch.setenv("POPXL_DUMP_DIR", str(tmp_path / "file"))
    assert run(ops.negate, np.float32(2)) == -2
    assert capfd.readouterr().err.count("POPXL_DUMP_DIR cannot be written") == 1


def fail(*arguments):
    raise TypeError("this is no longer how it is done")


@pytest.mark.on_a_cpu
def test_a_rewrite_that_fails_is_skipped_for_that_program_alone_which_is_not_cached(
    monkeypatch, capfd, tmp_path, skipped_rewrites
):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    x, w = (np.arange(np.prod(s), dtype=np.float32).reshape(s) % 5 for s in [(2, 4, 9), (3, 4, 2)])
    whole = np.arange(1, 5001, dtype=np.float32)

    def check():
        convolved, quotients = run(
            lambda x, w, n: (ops.conv(x, w, (1,), (0, 0)), ops.floor(n / 41.0)), x, w, whole * 41
        )
        np.testing.assert_array_equal(convolved, conv(x, w, (1,), (0, 0)))
        np.testing.assert_array_equal(quotients, whole)

    with monkeypatch.context() as broken:
        broken.setattr(convolutions, "_slide", fail)
        check()
    assert "`convolution` failed" in capfd.readouterr().err
    assert skipped_rewrites.pop() == "convolution" and not list(tmp_path.iterdir())
    check()
    assert len(list(tmp_path.glob("*.popef"))) == 1


def test_a_session_raises_if_the_fences_fail(monkeypatch):
    monkeypatch.setattr(fences, "_hidden", fail)
    with pytest.raises(TypeError, match="no longer how it is done"):
        run(lambda x: x / 41.0, np.ones(3, np.float32))


@pytest.mark.long
def test_an_option_that_is_set_after_the_session_is_made_has_no_effect():
    ir = popxl.Ir()
    with ir.main_graph:
        x, w = (load(np.ones(shape, np.float32))[1] for shape in [(2, 6, 5), (6,)])
        graph = ir.create_graph(lambda x, w: ops.group_norm(x, w, w, 2), x, w)
        gradient, site = popxl.transforms.autodiff(graph), ops.call_with_info(graph, x, w)
        for t in (
            site.outputs[0],
            *ops.call(gradient.graph, x, inputs_dict=gradient.inputs_dict(site)),
        ):
            store(t)
    session = popxl.Session(ir)
    before = session.stablehlo()
    ir.options.groupNormStridedChannelGrouping = True
    assert session.stablehlo() == before != popxl.Session(ir).stablehlo()
