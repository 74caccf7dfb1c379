import inspect
import re

import numpy as np

import popxl
from popxl import ops


def squeezed(listing):
    """The lines, without their alignment and line numbers."""
    return [re.sub(r"\.py:\d+", ".py", " ".join(line.split())) for line in listing.splitlines()]


def test_an_ir_lists_its_buffers_and_every_graph():
    ir = popxl.Ir(2)
    with ir.create_empty_graph("bump") as bump:
        total = popxl.graph_input((3,), popxl.int32, "total", by_ref=True)
        popxl.graph_output(ops.add_(total, popxl.constant(1, name="one")))
    with ir.main_graph:
        counts = popxl.variable([1, 2, 3], name="counts")
        buffer = popxl.replica_sharded_buffer((2, 3), popxl.half, entries=4)
        popxl.remote_replica_sharded_variable(np.ones((2, 3), "half"), buffer, 1, name="w")
        ops.call(bump, counts)
        with popxl.ipu(1):
            ops.host_store(popxl.d2h_stream((3,), popxl.int32, "out"), counts)

    lines = squeezed(ir.listing())
    call = lines.pop(7)
    assert call.endswith(
        "int32[3] = call(bump_subgraph(0), counts) # test_listing.py, writes counts"
    )
    assert lines == [
        "ir: replicas=2, host_transfers=1",
        "remote_buffer_1: 4 x float16[3] of [2, 3]",
        "",
        "graph main:",
        "variable counts: int32[3]",
        "variable w: float16[2, 3] in remote_buffer_1[1]",
        "stream out: int32[3]",
        "host_store(counts, stream=out) # test_listing.py, ipu 1",
        "",
        "graph bump_subgraph(0):",
        "input by ref total: int32[3]",
        "constant one: int32[] = 1",
        "add_out: int32[3] = add_(total, one) # test_listing.py, writes total",
        "return add_out",
    ]
    assert ir.listing().endswith(bump.listing())


def test_an_op_is_listed_with_the_users_line_even_through_an_operator():
    with popxl.Ir().main_graph as main:
        _, line = popxl.variable([[1.0]]).T_, inspect.currentframe().f_lineno
    assert main.listing().endswith(f"# test_listing.py:{line}, view\n")


def test_a_gradient_graph_lists_the_forward_ops_attributes():
    spec = popxl.TensorSpec((2, 3), popxl.float32)
    graph = popxl.Ir().create_graph(lambda x: ops.softmax(x, axis=1), spec)
    listing = popxl.transforms.autodiff(graph).graph.listing()
    assert re.search(r"softmax_grad\([^=]*, axis=1, flatten=True\)", listing)


def test_attributes_that_repeat_a_type_are_left_out():
    with popxl.Ir().main_graph as main:
        ops.init((2,), popxl.half, "x")
    assert squeezed(main.listing())[1] == "x: float16[2] = init() # test_listing.py"


def test_a_name_cannot_break_a_line():
    with popxl.Ir().main_graph as main:
        popxl.constant([1.5, 2], popxl.float8_143, "a\nb\x1b")
    assert main.listing() == "graph main:\n  constant a\\nb\\x1b: float8_143[2] = [1.5, 2]\n"
