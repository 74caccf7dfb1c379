import numpy as np
import pytest

import popxl
from popxl import ops
from popxl_addons.performance_utils import (
    evaluate_FLOPs,
    evaluate_ir_FLOPs,
    format_flops_scientific,
    print_FLOPs,
    total_FLOPs,
)


def ones(*shape):
    return popxl.variable(np.ones(shape, np.float32))


def test_each_op_counts_under_its_type_and_its_id():
    with popxl.Ir().main_graph as main:
        x = ones(5, 2, 3) @ ones(3, 4).transpose((0, 1))
        ops.add_(ops.relu(x), x)
        (x + 1 - ones(7, 1, 1, 1)) * 2 / 3
        ones(3) @ ones(3)
        ops.group_norm(ones(2, 4, 3, 5), ones(4), ones(4), 2)
        ops.layer_norm(ones(2, 4), ones(4), ones(4))
    assert evaluate_FLOPs(main) == {
        "TOT": 246 + 40 + 3 * 280 + 509 + 60,
        "MatMul": {101: 2 * 3 * 40, 108: 6},
        "Add": {104: 40},
        "Sub": {105: 280},
        "Mul": {106: 280},
        "Div": {107: 280},
        "GroupNormalization": {109: 3 * 7 + 2 * 2 * 2 + 4 * 120, 110: 3 * 8 + 2 * 2 + 4 * 8},
    }


def square(x):
    return x @ x


def test_sites_count_their_callees_and_an_ir_counts_its_replicas():
    ir = popxl.Ir(2)
    with ir.main_graph:
        x = ones(2, 2)
        dear, cheap = ir.create_graph(square, x), ir.create_graph(lambda x: x + x, x)
        ops.call(dear, x)
        ops.repeat(dear, 5, x)
        ops.conditional(popxl.constant(True), cheap, dear, [x], [x])
    sites = {"Call_102(square)": 32, "Loop_103(square)": 160, "If_104(square)": 32}
    matmuls = {site: {100: flops} for site, flops in sites.items()}
    assert evaluate_ir_FLOPs(ir) == {"TOT": 224, "MatMul": matmuls}
    assert total_FLOPs(ir) == 2 * evaluate_FLOPs(ir.main_graph)["TOT"] == 224


def test_a_loop_of_unknown_length_counts_once(ir):
    going, x = popxl.constant(True), ones(2, 2)
    ops.repeat_while(ir.create_graph(lambda going, x: (going, x @ x), going, x), going, x)
    assert total_FLOPs(ir) == 16


def test_each_gradient_of_a_matmul_counts_as_much_as_the_matmul():
    ir = popxl.Ir()
    with ir.main_graph:
        info = popxl.transforms.autodiff(
            ir.create_graph(lambda x, w: x @ w, ones(5, 2, 3), ones(3, 4))
        )
    assert list(evaluate_FLOPs(info.graph)["MatMul"].values()) == [240, 240]


def test_numbers_are_formatted():
    cases = {0: "0.000E+00", 99: "99.000E+00", 100: "0.100E+03", 250000: "0.250E+06"}
    assert {value: format_flops_scientific(value) for value in cases} == cases
    assert format_flops_scientific(0.002) == "2.000E-03"
    assert format_flops_scientific(2.5e9, "M") == "2500.000E+06"
    with pytest.raises(ValueError, match="'P'"):
        format_flops_scientific(1, "P")


def test_tables_are_printed_dearest_first(capsys):
    def table(*args):
        print_FLOPs(*args)
        lines = capsys.readouterr().out.splitlines()
        return [[cell.strip() for cell in line.split("|")] for line in lines if "|" in line]

    breakdown = {"TOT": 4000, "Add": {100: 1000}, "Mul": {101: 500, "Call_103(f)": {102: 2500}}}
    assert table(breakdown) == [
        ["Op Type", "FLOPs", "%"],
        ["TOT", "4.000E+03", "100.0"],
        ["Mul", "3.000E+03", "75.0"],
        ["Add", "1.000E+03", "25.0"],
    ]
    assert table(breakdown, "flat", "K") == [
        ["Op Type", "FLOPs", "Op Name"],
        ["TOT", "4.000E+03", "TOT"],
        ["Mul", "2.500E+03", "Mul.Call_103(f).102"],
        ["Add", "1.000E+03", "Add.100"],
        ["Mul", "0.500E+03", "Mul.101"],
        ["TOT", "4.000E+03", ""],
    ]
    assert table({"TOT": 0})[1] == ["TOT", "0.000E+00", "0.0"]
    with pytest.raises(ValueError, match="'tree'"):
        print_FLOPs(breakdown, "tree")
