import numpy as np
import pytest

import popxl
from popxl import ops
from tests.programs import run

MATRIX = np.int32([[1, -20], [3, 4]])
MIXED = np.float32([2.5, -1250])

LAYOUTS = [
    (np.int32([4, 30, 8]), {}, "[ 4 30  8]"),
    (np.float32(2.5), {}, "2.5000000"),
    (np.array([True, False]), {}, "[ True False]"),
    (np.zeros((0,), np.float32), {}, "[]"),
    (MATRIX, {}, "[[  1 -20]\n    [  3   4]]"),
    (MATRIX, {"digits": 0}, "[[1 -20]\n    [3 4]]"),
    (
        MATRIX,
        {"separator": ",", "open_bracket": "{", "close_bracket": "}"},
        "{{  1,-20},\n    {  3,  4}}",
    ),
    (np.int64([123456789012]), {"digits": 2}, "[123456789012]"),
    (MIXED, {"digits": 5}, "[ 2.5000 -1250.0]"),
    (MIXED, {"digits": 3}, "[ 2.50e+00 -1.25e+03]"),
    (MIXED, {"digits": 3, "float_format": "fixed"}, "[ 2.50 -1250]"),
    (MIXED, {"digits": 5, "float_format": "scientific"}, "[ 2.5000e+00 -1.2500e+03]"),
    (MIXED, {"float_format": "none"}, "[  2.5 -1250]"),
    (MIXED, {"digits": 0, "float_format": "fixed"}, "[2.5 -1250.0]"),
    (np.float32([1e-6]), {"digits": 2}, "[1.0e-06]"),
    (np.float16([np.nan, -np.inf, 9.999]), {"digits": 3}, "[ nan -inf 10.0]"),
    (np.array([0.5], popxl.bfloat16.as_numpy()), {"digits": 2}, "[0.5]"),
    (np.uint8([0x44]).view(popxl.float8_143.as_numpy()), {"digits": 2}, "[1.5]"),
    (np.complex64([1 - 2j]), {"digits": 2}, "[1.0-2.0j]"),
    (np.int32([1, 2, 1000, 3, 4]), {"summarise_threshold": 4, "edge_items": 2}, "[1 2 ... 3 4]"),
    (
        np.arange(12).reshape(3, 4),
        {"summarise_threshold": 1, "edge_items": 1},
        "[[ 0 ...  3]\n    ...\n    [ 8 ... 11]]",
    ),
    (np.arange(3), {"summarise_threshold": 1, "edge_items": 0}, "[...]"),
    (np.arange(2).reshape(2, 1, 1), {}, "[[[0]]\n\n    [[1]]]"),
    (np.arange(6), {"max_line_width": 12}, "[0 1 2 3\n    4 5]"),
    (np.zeros(1001, "i4"), {}, "[0 0 0 ... 0 0 0]"),
    (np.zeros(1001, "i4"), {"summarise_threshold": 0, "max_line_width": 0}, f"[0{' 0' * 1000}]"),
]


@pytest.mark.long
def test_layouts(capfd):
    def build(*tensors):
        for t, (_, options, _) in zip(tensors, LAYOUTS, strict=True):
            ops.print_tensor(t, "t", **options)
        return []

    run(build, *(array for array, _, _ in LAYOUTS))
    assert capfd.readouterr().err == "".join(f"t: {text}\n" for _, _, text in LAYOUTS)


def test_titles_and_result(capfd):
    def build(x):
        x = ops.identity(x, "x")
        return ops.print_tensor(x), ops.print_tensor(x, ""), ops.print_tensor(x, print_self=False)

    assert run(build, np.int32(3)) == [3, 3, 3]
    assert capfd.readouterr().err == "print_x: 3\nx: 3\n"


def test_gradient_is_printed_by_the_backward_graph(capfd):
    def build(x):
        graph = popxl.gir().create_graph(lambda x: -ops.print_tensor(x, "x", False, True), x)
        return ops.call(popxl.transforms.autodiff(graph).graph, x)

    assert run(build, np.int32([1, 2]))[0].tolist() == [-1, -2]
    assert capfd.readouterr().err == "x_gradient: [-1 -2]\n"
