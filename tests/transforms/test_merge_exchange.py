import contextlib

import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl.transforms import io_tile_exchange, merge_exchange
from tests.programs import run, store


def load():
    return ops.host_load(popxl.h2d_stream((), popxl.float32))


def nested(x):
    with merge_exchange():
        load(), load()


# What a block does, how many combined ops it has, and whether it is one op in all.
BLOCKS = {
    "nothing": (lambda x: None, 0, True),
    "one op": (lambda x: x + 1, 0, True),
    "one transfer": (lambda x: load(), 0, True),
    "independent": (lambda x: (load(), store(x), load()), 1, True),
    "already merged": (nested, 1, True),
    "in another graph": (lambda x: popxl.gir().create_graph(lambda: load() + load()), 0, True),
    "dependent": (lambda x: store(load()), 0, False),
    "two groups": (lambda x: [store(t) for t in (load(), load())], 2, False),
    "arithmetic between": (lambda x: (load(), load(), -x, load()), 1, False),
    "two ops": (lambda x: x * x + x, 0, False),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_hooks_fire_once_more_for_each_combined_op(name):
    block, combined, _ = BLOCKS[name]
    seen = []
    with popxl.Ir().main_graph as graph:
        graph.register_op_created_hook(seen.append)
        merge_exchange()(block)(popxl.variable(1.0))

    assert len(seen) - len(set(seen)) == combined


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("name", BLOCKS)
def test_overlap_is_verified(name, verify):
    block, _, overlaps = BLOCKS[name]
    refused = pytest.raises(RuntimeError, match="More than one op")
    with popxl.Ir().main_graph:
        x = popxl.variable(1.0)
        with refused if verify and not overlaps else contextlib.nullcontext():
            io_tile_exchange(verify)(block)(x)


@pytest.mark.parametrize("context", [merge_exchange, io_tile_exchange])
def test_a_graph_must_be_current(context):
    with pytest.raises(RuntimeError, match="No graph is current"), context():
        pass


def test_a_group_runs_in_creation_order_on_io_tiles():
    def build(x):
        buffer = popxl.remote_buffer((), x.dtype)
        x = ops.io_tile_copy(x)
        with io_tile_exchange():
            ops.remote_store(buffer, 0, x)
            loaded = ops.remote_load(buffer, 0)
        assert loaded.tile_set == "io"
        return loaded

    assert run(build, np.float32(3)) == 3


@pytest.mark.parametrize("merged", [True, False])
def test_members_of_a_group_are_not_ambiguous_with_each_other(merged):
    ir = popxl.Ir()
    with ir.main_graph:
        x, buffer = popxl.variable(1.0), popxl.remote_buffer((), popxl.float32, 2)
        with merge_exchange() if merged else contextlib.nullcontext():
            ops.remote_store(buffer, 0, x)
            ops.remote_load_(buffer, 1, x)

    refused = pytest.raises(popart.popart_exception, match="^Inplacing ambiguity detected")
    with contextlib.nullcontext() if merged else refused:
        popxl.Session(ir, "cpu")
