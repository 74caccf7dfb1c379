import pytest

import popxl
from popxl import ops


@pytest.mark.parametrize(
    ("make", "kind"),
    [(popxl.h2d_stream, popxl.HostToDeviceStream), (popxl.d2h_stream, popxl.DeviceToHostStream)],
)
def test_a_stream_belongs_to_the_main_graph(make, kind):
    ir, name = popxl.Ir(), make.__name__
    with ir.create_empty_graph():
        stream, second = make([2, 3], popxl.half), make([2, 3], popxl.half)
    assert type(stream) is kind
    assert (stream.shape, stream.dtype) == ((2, 3), popxl.half)
    assert stream.spec == popxl.TensorSpec((2, 3), popxl.half)
    assert [t.id for t in ir.main_graph.tensors] == [stream.tensor_id, second.tensor_id]
    assert str(stream) == f"{kind.__name__} Tensor[{name} popxl.dtypes.float16 (2, 3)]"
    assert len({stream, second, stream}) == 2
    with pytest.raises(NotImplementedError):
        kind()
    with pytest.raises(RuntimeError):
        make((), popxl.half)


def test_a_load_is_named_after_its_stream():
    with popxl.Ir().main_graph as main:
        ops.host_load(popxl.h2d_stream((), popxl.int32, "x"))
    assert [t.id for t in main.tensors] == ["x", "x_hostload", "x_init"]
