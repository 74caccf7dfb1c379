import pytest

import popxl
from popxl import ops
from popxl.remote_buffer import RemoteBuffer


def test_a_buffer_needs_a_graph_only_to_be_made():
    with pytest.raises(RuntimeError):
        popxl.remote_buffer((), popxl.int32)
    with popxl.Ir().create_empty_graph():
        first, buffer = popxl.remote_buffer([0], popxl.int8), RemoteBuffer([0], popxl.int8, 1)
    assert (first.remote_buffer_id, buffer.remote_buffer_id) == (1, 2)
    assert len({first, buffer}) == 2
    assert (buffer.tensor_shape, buffer.entries, buffer.meta_shape) == ((0,), 1, ())
    buffer.set_remote_buffer_info(tensor_shape=[2], tensor_dtype=popxl.half, entries=3)
    buffer.entries += 1
    buffer.meta_shape = [4]
    assert (buffer.tensor_shape, buffer.tensor_dtype) == ((2,), popxl.half)
    assert (buffer.entries, buffer.meta_shape) == (4, (4,))
    for name in ("tensor_shape", "tensor_dtype", "remote_buffer_id"):
        with pytest.raises(AttributeError):
            setattr(buffer, name, None)


@pytest.mark.parametrize("entries", [0, -1])
def test_entries_must_be_positive(entries):
    message = "^Entries must be a non-zero, positive integer"
    with popxl.Ir().main_graph:
        with pytest.raises(ValueError, match=message):
            popxl.remote_buffer((), popxl.int32, entries)
        buffer = popxl.remote_buffer((), popxl.int32)
    with pytest.raises(ValueError, match=message):
        buffer.entries = entries
    assert (buffer.remote_buffer_id, buffer.entries) == (1, 1)


def test_a_tensor_must_match_an_entry_or_the_sharded_whole():
    with popxl.Ir(2).main_graph:
        buffer = popxl.replica_sharded_buffer((2, 2), popxl.int32)
        shard, whole = ops.init((2,), popxl.int32, "a"), ops.init((2, 2), popxl.int32, "b")
        other_type = ops.init((2,), popxl.uint32, "c")
    buffer.validate_tensor_matches_buffer(shard)
    buffer.validate_tensor_matches_buffer(whole, num_shards=2)
    for t, shards in [(shard, 2), (whole, 1), (other_type, 1)]:
        with pytest.raises(ValueError, match=f"^Tensor {t.id} does not match buffer."):
            buffer.validate_tensor_matches_buffer(t, shards)


@pytest.mark.parametrize(
    ("host_shape", "assignment", "shard_over", "length"),
    [
        ([3, 3], [0] * 8, None, 2),
        ([2, 3, 3], [0, 1] * 4, None, 3),
        ([2, 3, 3], [0, 1] * 4, 2, 5),
        ([2, 3, 3], [0, 0, 1, 1] * 2, None, 5),
    ],
)
def test_a_sharded_buffer_holds_padded_flat_pieces(host_shape, assignment, shard_over, length):
    with popxl.Ir(8).main_graph:
        grouping = popxl.gir().replica_grouping_from_assignments(assignment)
        buffer = popxl.replica_sharded_buffer(host_shape, popxl.half, grouping, shard_over, 7)
    assert (buffer.tensor_shape, buffer.meta_shape, buffer.entries) == ((length,), (3, 3), 7)


@pytest.mark.parametrize("shard_over", [0, 3, 8])
def test_shards_must_divide_the_group(shard_over):
    with popxl.Ir(4).main_graph, pytest.raises(ValueError, match="shard_over"):
        popxl.replica_sharded_buffer((24,), popxl.half, shard_over=shard_over)
