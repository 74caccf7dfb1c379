"""What takes the place of XLA's slow code gives NumPy's values, on every version of JAX."""

import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.runtime.compile.compiler import obtain_executable
from popxl.targets.cpu.tuning import TUNING
from tests.lowering.helpers import computation
from tests.programs import run
from tests.values.helpers import long

pytestmark = pytest.mark.on_a_cpu

BFLOAT16 = ml_dtypes.bfloat16
EVERY_HALF = np.arange(2**16, dtype=np.uint16)


@pytest.fixture(autouse=True)
def with_every_fault(monkeypatch):
    for name in "xla_emulates_bfloat16", "xla_tiles_badly", "xla_has_scalar_log1p":
        monkeypatch.setattr(TUNING, name, True)


def assert_same_numbers(found, expected):
    """That includes the sign of a zero, but not the bits of a NaN."""
    assert found.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        found, expected = np.float64(found), np.float64(expected)
    assert_array_equal(found, expected)
    assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


def test_rounding_to_bfloat16_at_and_beside_every_tie():
    low = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (EVERY_HALF.astype(np.uint32)[:, None] << 16 | low).view(np.float32)
    with np.errstate(invalid="ignore"):
        assert_same_numbers(run(lambda x: ops.cast(x, popxl.bfloat16), x), x.astype(BFLOAT16))


def test_bfloat16_to_integers_is_cut_towards_zero():
    x = np.random.default_rng(0).uniform(-1e3, 1e3, 10_000).astype(BFLOAT16)
    assert_array_equal(run(lambda x: ops.cast(x, popxl.int32), x), np.int32(np.float32(x)))


@pytest.mark.parametrize("dtype", [np.float32, long(np.float16), long(BFLOAT16)])
def test_log1p_is_accurate_near_0_and_right_at_its_edges(dtype):
    sizes = 2.0 ** np.random.default_rng(0).uniform(-40, 15, 50_000)
    edges = [0.0, -0.0, -1, -2, np.inf, -np.inf, np.nan, ml_dtypes.finfo(dtype).max]
    x = np.concatenate([sizes, -sizes[sizes < 1], sizes[sizes < 1] - 1, edges]).astype(dtype)
    found = run(ops.log1p, x, float16_overflow="inf")
    with np.errstate(all="ignore"):
        expected = np.log1p(np.float64(x))
    info = ml_dtypes.finfo(dtype)
    tolerance = float(info.eps) * (2 if dtype is np.float32 else 0.51)
    np.testing.assert_allclose(
        np.float64(found), expected, tolerance, float(info.smallest_subnormal)
    )
    assert_same_numbers(found[-8:-1], expected[-8:-1].astype(dtype))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
@pytest.mark.parametrize("exponent", [2, long(3), long(-1), long(0.5), long(1.75)])
def test_a_power_of_halves_is_rounded_once(dtype, exponent):
    x = np.random.default_rng(0).uniform(0.1, 30, 10_000).astype(dtype)
    found = np.float64(run(lambda x: ops.pow(x, exponent), x))
    np.testing.assert_allclose(
        found, np.float64(x) ** exponent, 0.501 * float(ml_dtypes.finfo(dtype).eps)
    )


@pytest.mark.parametrize("dtype", [np.float16, long(np.float32), long(np.int16), long(bool)])
def test_a_lone_step_keeps_every_number(dtype):
    with np.errstate(invalid="ignore"):
        x = EVERY_HALF.view(np.float16 if np.dtype(dtype).kind == "f" else np.int16).astype(dtype)
    x, widths = x.reshape(256, 256), ((1, 0), (3, 2))
    op, expected = (ops.logical_not, ~x) if dtype is bool else (ops.negate, -x)
    padded, changed = run(lambda x, y: (ops.pad(x, widths), op(y)), x, x, float16_overflow="inf")
    assert_same_numbers(padded, np.pad(x, widths))
    assert_same_numbers(changed, expected)


@pytest.mark.parametrize("dtype", [np.float16, long(BFLOAT16), long(np.int32)])
def test_a_concatenation_with_a_repeated_number(dtype):
    def build(x, number):
        filler = ops.broadcast_to(number, (256, 256))
        return ops.concat([x, filler], 1), ops.concat([filler, x], 0)

    x, filler = (EVERY_HALF.reshape(256, 256) % 251).astype(dtype), np.full((256, 256), -7, dtype)
    after, before = run(build, x, np.array(-7, dtype))
    assert_same_numbers(after, np.hstack([x, filler]))
    assert_same_numbers(before, np.vstack([filler, x]))


def test_a_reciprocal_root_with_two_readers():
    x = np.float32([0, np.inf, np.nan, *np.random.default_rng(0).uniform(0.1, 9, 40_000)])
    root, twice = run(lambda x: (y := ops.rsqrt(x), y + y), x)
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(root, 1 / np.sqrt(np.float64(x)), 3e-7)
    assert_array_equal(twice, 2 * root)


@pytest.mark.parametrize("dtype", [np.float32, long(np.float16), long(BFLOAT16)])
@pytest.mark.parametrize("count", [1, long(3)])
def test_a_convolutions_kernel_is_updated_as_a_flat_array_and_in_place(dtype, count):
    rng, ir = np.random.default_rng(0), popxl.Ir()
    w, velocity, grad = rng.integers(-4, 5, (3, 96, 64, 3, 3)).astype(dtype)
    decay = rng.integers(0, 2, (96, 1, 1, 1)).astype(dtype)

    def update(w: popxl.TensorByRef, velocity: popxl.TensorByRef, grad, decay):
        with popxl.in_sequence():
            ops.scaled_add_(velocity, grad * decay, a=0.5)
            ops.scaled_add_(w, velocity, b=-2)

    with ir.main_graph:
        state = [popxl.variable(x.copy()) for x in (w, velocity, grad, decay)]
        ops.repeat(ir.create_graph(update, *state), count, *state)
    with popxl.Session(ir, "cpu") as session:
        session.run()
    for _ in range(count):
        velocity = (velocity / 2 + grad * decay).astype(dtype)
        w = (w - 2 * velocity).astype(dtype)
    for variable, expected in zip(state, (w, velocity), strict=False):
        assert_array_equal(session.get_tensor_data(variable), expected, strict=True)
    hlo = obtain_executable(ir._program, computation(ir)).compiled.as_text()
    assert len(re.findall(r"\[55296\]\S* fusion\(", hlo)) >= 2
    assert not re.search(r"\[(96,64,3,3|55296)\]\S* copy\(", hlo)
