import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl.context import debug_context_frame_offset, op_debug_context


def new_tensor(name="x"):
    return ops.init((2,), popxl.float32, name)


@pytest.mark.parametrize("get", [popxl.gcg, popxl.gmg, popxl.gir, new_tensor])
def test_a_graph_must_be_current(get):
    with pytest.raises(RuntimeError, match="with ir.main_graph"):
        get()


def test_the_innermost_graph_is_current():
    ir = popxl.Ir()
    with ir.create_empty_graph() as outer:
        with ir.create_empty_graph() as inner:
            assert (popxl.gcg(), popxl.gmg(), popxl.gir()) == (inner, ir.main_graph, ir)
        assert popxl.get_current_graph() is outer


def test_name_scopes_nest_and_reach_into_new_graphs_but_not_their_names():
    ir = popxl.Ir()
    with popxl.name_scope("a") as outer, ir.main_graph, popxl.name_scope("b") as inner:
        assert (outer, inner) == (["a"], ["a", "b"])
        assert popxl.variable(1, name="w").name == "a/b/w"
        assert popxl.h2d_stream((), popxl.int32).tensor_id == "a/b/h2d_stream"
        graph = ir.create_graph(new_tensor)
    assert graph.outputs[0].id == "new_tensor_subgraph(0)/a/b/x"


def test_the_innermost_place_wins_and_reaches_into_new_graphs():
    ir = popxl.Ir()
    with ir.main_graph:
        with popxl.ipu(1), popxl.ipu(2) as index, popxl.io_tiles() as nothing:
            (inside,) = ir.create_graph(new_tensor).outputs
        outside = new_tensor()
    assert (index, nothing) == (2, None)
    assert (inside.ipu, inside.tile_set) == (2, "io")
    assert (outside.ipu, outside.tile_set) == (0, "compute")


def test_contexts_decorate_and_are_restored_after_an_exception():
    made = []

    @popxl.name_scope("scope")
    @popxl.ipu(3)
    @popxl.io_tiles()
    @popxl.in_sequence("not a mode")
    @popxl.in_sequence()
    def fail():
        made.append(new_tensor())
        raise KeyError

    with popxl.Ir().main_graph:
        for _ in range(2):
            with pytest.raises(KeyError):
                fail()
        made.append(new_tensor())
    assert [(t.name, t.ipu, t.tile_set) for t in made] == [
        ("scope/x", 3, "io"),
        ("scope/x__t0", 3, "io"),
        ("x", 0, "compute"),
    ]


@pytest.mark.parametrize(("mode", "yielded"), [(True, True), (False, False), ("pass", None)])
def test_in_sequence_yields_its_mode(mode, yielded):
    with popxl.in_sequence(mode) as found:
        assert found is yielded


def test_in_sequence_refuses_none_at_once_and_other_modes_at_the_first_op():
    with pytest.raises(TypeError, match="`None` cannot be passed to"), popxl.in_sequence(None):
        pass
    with popxl.Ir().main_graph as main, popxl.in_sequence("always"):
        with pytest.raises(ValueError, match="'always'"):
            new_tensor()
        assert main.tensors == ()


def write_then_read(outer, writer, between, reader):
    """Build `x += 1`, an unrelated op and a read of `x`, each in a block of its own."""
    ir = popxl.Ir()
    with ir.main_graph, outer:
        x = popxl.variable(np.ones(2, "float32"))
        with popxl.in_sequence(writer):
            x += 1
        with popxl.in_sequence(between):
            new_tensor()
        with popxl.in_sequence(reader):
            ops.host_store(popxl.d2h_stream(x.shape, x.dtype), x)
    return ir


@pytest.mark.parametrize(
    "modes",
    [(True, "pass", True), (False, True, False), (True, False, False), (False, False, True)],
)
def test_blocks_are_ordered_by_an_enclosing_sequence(modes):
    with popxl.Session(write_then_read(popxl.in_sequence(), *modes)) as session:
        (result,) = session.run().values()
    np.testing.assert_array_equal(result, [2, 2])


@pytest.mark.parametrize(
    ("outer", "modes"),
    [
        (popxl.name_scope("no sequence"), (True, True, True)),
        (popxl.in_sequence(), (False, False, False)),
        (popxl.in_sequence(), (True, True, "pass")),
    ],
)
def test_blocks_that_are_not_ordered(outer, modes):
    with pytest.raises(popart.popart_exception, match="^Inplacing ambiguity detected."):
        popxl.Session(write_then_read(outer, *modes))


@pytest.mark.parametrize(
    "decorate", [op_debug_context, op_debug_context("name"), debug_context_frame_offset(1)]
)
def test_debug_decorators_pass_arguments_and_results_through(decorate):
    assert decorate(lambda a, *, b: (a, b))(1, b=2) == (1, 2)
