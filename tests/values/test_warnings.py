"""Lines that are valid, but hardly compute what they seem to, warn once. Correct lines do not."""

import warnings

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import SurprisingValueWarning
from tests.programs import run

SURPRISES = {
    "ints * 0.5": "0.5 becomes 0, because it is converted to int32",
    "1.5 + ints": "1.5 becomes 1",
    "ints += 0.5": "0.5 becomes 0",
    "ints * [1, 2.5]": "2.5 becomes 2",
    "ints - 2**31": "2147483648 becomes -2147483648",
    "ints * np.inf": "inf becomes",
    "mask * -1e4": "becomes True",
    "half * -1e9": "becomes -inf, because it is converted to float16",
    "half / 100000": "100000 becomes inf",
    "half + 1e-8": "1e-08 becomes 0",
    "half + np.float32([0, -1e9])": "becomes -inf",
    "x * 1e39": "becomes inf",
    "ops.pow(half, 1e-9)": "becomes 0",
    "ops.clip(ints, 0.5)": "`min` = 0.5 becomes 0",
    "ops.clip(half, 1e-9, 1)": "`min` = 1e-09 becomes 0",
    "ops.pad(half, 1, value=-1e9)": "`value` = ",
    "ops.increment_mod_(ints, 0.5, 3)": "`increment` = 0.5",
    "ops.random_uniform(ints, (2,), 0, 1e6, popxl.float16)": "becomes inf",
    "ops.histogram(half, [1e-9, 1], True)": "level 1e-09",
    "ops.scaled_add(half, half, b=1e-50)": "`b` = 1e-50 becomes 0.0",
    "ops.var_updates.accumulate_(w, x, 1e39)": "`f` = ",
    "x * (ints != 0)": "Python bool True",
    "(0 == ints) * x": "Python bool False",
    "mask & (ints == np.arange(2))": "ops.equal",
    "same = x == w; y = x + 1; y * same": "Python bool False",
    "popxl.constant(ints != 0)": "Python bool True",
    "w **= 2": "`**=` does not update 'w'",
    "by_ref %= by_ref": "`%=` does not",
    "ops.softmax(cube, 1)": "axis 1 and all later ones together. Pass `flatten=False`",
    "ops.log_softmax(cube, -3)": "`log_softmax` of",
    "ops.layer_norm(cube, x, x)": "all axes but the first",
}

CORRECT = [
    "ints * 2.0; ints % 3; ints + np.arange(2); ints - (2**31 - 1); mask & True; mask * 1",
    "half * 0.1; half + 1e-7; half * 65519; half * 0; x * 16777217; x + 1e-30",
    "half + -np.inf; half * np.nan; half + np.float32([1e-12, 1])",
    "ops.clip(ints, 0); ops.clip(half, -1e9, 1e9); ops.clip(ints, -1e20, 5.0); ops.clip(x)",
    "ops.scaled_add(half, half, 1e6, 1e-9); ops.scaled_add(ints, ints, 0.5, 0.5)",
    "ops.var_updates.adam_updater(half, half, epsilon=1e-12)",
    "ops.pad(ints, 1, 'edge', 0.5); ops.pow(half, 0.1); popxl.constant(1e-50, popxl.float32)",
    "x -= 1; x *= 2; w += 1; w -= 1; w *= 2; w /= 2; w = w - 1",
    "ops.softmax(cube, 2); ops.softmax(cube[..., :1], 1); ops.layer_norm(cube[0], x, x)",
    "ops.softmax(cube, 1, flatten=True); ops.layer_norm(cube, x, x, flatten=False)",
    "x * True; x * False",
    "y = 1 if x == w else 2; found = x in [w, 0]; none = x != None; x * False; x * True",
]


def warnings_of(code):
    """Run `code` three times as line 7 of a user's file, in a fresh Ir."""
    compiled = compile("\n" * 6 + code, "model.py", "exec")
    ir = popxl.Ir()
    with ir.main_graph, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        types = {"x": popxl.float32, "half": popxl.float16, "ints": popxl.int32, "mask": popxl.bool}
        names = {name: ops.init((2,), dtype) for name, dtype in types.items()}
        names |= {"w": popxl.variable([1.0, 2.0], name="w"), "np": np, "ops": ops, "popxl": popxl}
        names["cube"] = ops.init((2, 2, 2), popxl.float32)
        graph = ir.create_empty_graph() if "by_ref" in code else ir.main_graph
        with graph:
            if graph is not ir.main_graph:
                names["by_ref"] = popxl.graph_input((2,), popxl.float32, by_ref=True)
            for _ in range(3):
                exec(compiled, dict(names))
    return caught


@pytest.mark.parametrize(("code", "message"), SURPRISES.items())
def test_a_surprise_warns_once_at_the_users_line(code, message):
    (warning,) = warnings_of(code)
    assert (warning.category, warning.filename, warning.lineno) == (
        SurprisingValueWarning,
        "model.py",
        7,
    )
    assert message in str(warning.message)


@pytest.mark.parametrize("code", CORRECT)
def test_a_correct_line_is_quiet(code):
    assert [str(warning.message) for warning in warnings_of(code)] == []


def test_the_values_stay_as_they_are():
    def build(ints, half):
        w = variable = popxl.variable([5, 5])
        w %= ints + 2
        return ints * 0.5, half * -1e9, ints * (ints != 0), w, variable

    with pytest.warns(SurprisingValueWarning):
        results = run(build, np.int32([0, 4]), np.float16([1, 2]))
    np.testing.assert_array_equal(results, [[0, 0], [-np.inf] * 2, [0, 4], [1, 5], [5, 5]])
