"""Each mistake raises its exception at its moment: when the op is added, or by the Session."""

import re

import pytest

import popxl
from popxl import float8_143, float16, float32, int32, ops, uint32
from popxl.errors import PopartError, UnsupportedError
from popxl.ops import var_updates as updates
from popxl.ops.code_copy import code_copy
from popxl.ops.random_seed import create_random_seed
from popxl.ops.var_updates.utils import handle_optimizer_value


def t(*shape, dtype=float32):
    return ops.init(shape, dtype, "x")


def ints(*shape):
    return t(*shape, dtype=int32)


def halves(*shape):
    return t(*shape, dtype=float16)


def bools(*shape):
    return t(*shape, dtype=popxl.bool)


def complexes(*shape):
    return t(*shape, dtype=popxl.complex64)


def fp8(*shape):
    return t(*shape, dtype=float8_143)


def seed():
    return t(2, dtype=uint32)


def matmul_with_option(partials):
    popxl.gir().options.partialsTypeMatMuls = partials
    return t(2) @ t(2)


BUILD_ERRORS = {
    PopartError: [
        (lambda: ops.sub(t(2), t(3)), "do not broadcast"),
        (lambda: ops.div(t(2), ints(2)), "different dtypes"),
        (lambda: ops.pow(ints(2), 0.5), "different dtypes"),
        (lambda: ops.pow(t(2, dtype=uint32), -1), "different dtypes"),
        (lambda: ops.pow(halves(2), 1e10), "different dtypes"),
        (lambda: ops.maximum(t(2), t(2), halves(2)), "different dtypes"),
        (lambda: ops.greater(t(2), t(3)), "do not broadcast"),
        (lambda: ops.where(bools(2), t(2), ints(2)), "different dtypes"),
        (lambda: ops.where(bools(3), t(2), t(2)), "do not broadcast"),
        (lambda: ops.sum(t(2, 3), 2), "`sum`: axis 2 is out of range for 'x'"),
        (lambda: ops.median(t(2, 3), [0, -3]), "axis -3"),
        (lambda: ops.mean(t(), 0), "axis 0"),
        (lambda: ops.argmax(t()), "axis 0"),
        (lambda: ops.argmin(t(2), -2), "axis -2"),
        (lambda: ops.topk(t(), 1, 0, True, True), "axis 0"),
        (lambda: ops.topk(t(2), 3, 0, True, True), "`k` is 3"),
        (lambda: ops.histogram(ints(2), [0], False), "not float16"),
        (lambda: ops.reshape(t(2, 3), (4,)), "6 elements"),
        (lambda: ops.reshape_(t(2, 3), (4, -1)), "`reshape_`"),
        (lambda: ops.transpose(t(2, 3), (0,)), "an entry for each axis"),
        (lambda: ops.concat([t(2, 3), t(2, 4)]), "only in the size of axis 0"),
        (lambda: ops.concat([t(2, 3), t(2)], 1), "only in the size of axis 1"),
        (lambda: ops.concat([t(2)], 1), "axis 1"),
        (lambda: ops.split(t(5), [2, 2]), "do not add up"),
        (lambda: ops.split(t(5), [6, -1]), "do not add up"),
        (lambda: ops.subsample(t(5), 0), "include 0"),
        (lambda: ops.slice(t(5), 0, axis=1), "axis 1"),
        (lambda: ops.slice(t(5, 5), [0, 1], axis=[1, -1]), "repeated"),
        (lambda: ops.pad(t(0), 1, "edge"), "empty axis"),
        (lambda: ops.pad(ints(1), 1, value=float("inf")), "cannot hold"),
        (lambda: t() @ t(2), "scalar"),
        (lambda: t(2, 3) @ t(2, 3), "contracted size: 3 and 2"),
        (lambda: t(2, 1, 3) @ t(3, 3, 1), "batch axes"),
        (lambda: t(2) @ fp8(2), "float8"),
        (lambda: ops.einsum("ij,j", t(2, 3), t(2)), "size of 'j'"),
        (lambda: ops.einsum("ij", t(2)), "does not label"),
        (lambda: ops.einsum("ii", t(2, 3)), "differ in size"),
        (lambda: ops.einsum("...i->i", t(2, 3)), "needs `...`"),
        (lambda: ops.pow2scale_cast_from_fp8(t(2), ints(), float16), "not float8"),
        (lambda: ops.shaped_dropout(t(2, 3), seed(), (2,), 0.5), "cannot be broadcast"),
    ],
    ValueError: [
        (lambda: ops.maximum(), "at least one"),
        (lambda: ops.concat([]), "at least one"),
        (lambda: ops.histogram(t(2), [1, 1], False), "strictly increasing"),
        (lambda: ops.reshape(t(2), [2, 0]), "Invalid shape value in reshape: [2, 0]"),
        (lambda: ops.reshape_(t(2), (-2,)), "Invalid shape value in reshape: (-2,)"),
        (lambda: ops.reshape(t(2), (-1, -1)), "at most one '-1' value, but is (-1, -1)"),
        (lambda: ops.squeeze(t(1, 2), [0, -2]), "duplicates"),
        (lambda: ops.squeeze(t(1, 2), [2]), "no axis 2"),
        (lambda: ops.squeeze(t(1, 2), [1]), "no axis 1 of size 1"),
        (lambda: ops.transpose(t(2, 3), (0, 2)), "must be less than the tensor's rank 2"),
        (lambda: ops.transpose(t(2, 3), (1, -1)), "repeats"),
        (lambda: ops.split(t(5), 2), "2 equal pieces"),
        (lambda: ops.split(t(5), 0), "0 equal pieces"),
        (lambda: ops.subsample(t(5), [1, 1]), "2 strides"),
        (lambda: ops.slice(t(5, 5), [0, 1], 3), "same length"),
        (lambda: ops.slice_(t(5), step=0), "step of 0"),
        (lambda: ops.pad(t(2), (1, -1)), "neither negative"),
        (lambda: ops.pad(t(2, 2), [(1, 1)]), "for each axis"),
        (lambda: ops.pad(t(2), 1, "mirror"), "'mirror'"),
        (lambda: ops.einsum("i-j", t(2)), "not an einsum equation"),
        (lambda: ops.einsum("i->j", t(2)), "repeated or unknown"),
        (lambda: ops.einsum("i,i", t(2)), "takes 2 tensors"),
        (lambda: ops.matmul(t(2), t(2), partials_type=int32), "partials_type"),
        (lambda: matmul_with_option("double"), "partialsTypeMatMuls"),
        (lambda: ops.matmul_pow2scaled(fp8(2), fp8(2), t(1)), "must be a scalar tensor"),
        (lambda: ops.pow2scale_cast_to_fp8(t(2), ints(1), float8_143), "must be a scalar tensor"),
        (lambda: ops.split_random_seed(ints(2)), "uint32 of shape (2,)"),
        (lambda: create_random_seed(t(3, dtype=uint32), ints()), "uint32 of shape (2,)"),
        (lambda: ops.print_tensor(t(), separator=", "), "single character"),
        (lambda: ops.print_tensor(t(), open_bracket=""), "single character"),
        (lambda: ops.print_tensor(t(), digits=-1), "negative"),
        (
            lambda: ops.remote_code_load(popxl.gcg(), "io_buffer"),
            "The remote_code_load op cannot load the code",
        ),
        (
            lambda: updates.adam_updater(t(), t(), time_step=t(), weight_decay=0.1),
            "Weight decay requires weight to not be None.",
        ),
        (
            lambda: updates.adamax_updater(t(), t(), weight_decay=t()),
            "Weight decay requires weight to not be None.",
        ),
        (
            lambda: updates.lamb_updater(t(), t(), time_step=t(), beta1=0.9),
            "Bias correction requires both beta1 and beta2 to not be None.",
        ),
        (lambda: updates.adamax_updater(t(), t()), "AdaMax requires time_step to not be None."),
    ],
    TypeError: [
        (lambda: ops.add(t(), 1), "`rhs` must be a Tensor"),
        (lambda: ops.clip(t(), t()), "`min` must be a real number"),
        (lambda: ops.sum(t(2), 0.5), "`axis` takes only integers"),
        (lambda: ops.slice(t(2), 0.5), "`start` takes only integers"),
        (lambda: ops.cast(t(), float8_143), "pow2scale_cast_to_fp8"),
        (
            lambda: ops.concat([t(1), ints(1)]),
            "All inputs to a concat operation must have the same type:",
        ),
        (lambda: ops.pow2scale_cast_to_fp8(t(), t(1), float16), "`data_type`"),
        (lambda: ops.pow2scale_cast_from_fp8(fp8(), t(1), int32), "`data_type`"),
        (lambda: ops.pow2scale_cast_from_fp8(fp8(), t(), float16), "must be of type popxl.int32"),
        (lambda: ops.matmul_pow2scaled(fp8(2), t(2), t(1)), "`rhs` must be of type popxl.float8"),
        (lambda: updates.accumulator_scale_(t(), None), "`f` must be a real number"),
    ],
    KeyError: [(lambda: ops.print_tensor(t(), float_format="hex"), "float_format")],
    NotImplementedError: [
        (lambda: ops.remote_code_load(popxl.gir().create_empty_graph(), "io_buffer"), "executable"),
        (lambda: code_copy(popxl.gcg(), "io_buffer", "executable"), "not implemented"),
    ],
    UnsupportedError: [(lambda: handle_optimizer_value(1.0, {}, 2), "not supported")],
}

SESSION_ERRORS = [
    (lambda: ops.add_(t(3), t(2, 3)), "cannot be written"),
    (lambda: ops.sub(bools(), bools()), "not numeric"),
    (lambda: ops.mul(fp8(), fp8()), "is float8"),
    (lambda: ops.fmod(complexes(), complexes()), "not of an integer or floating-point type"),
    (lambda: ops.maximum(complexes()), "has an order"),
    (lambda: ops.equal(t(), ints()), "different dtypes"),
    (lambda: ops.greater(t(), halves()), "different dtypes"),
    (lambda: ops.exp(ints()), "not of a floating-point type"),
    (lambda: ops.gelu_(ints()), "not of a floating-point type"),
    (lambda: ops.clip(ints(), float("nan")), "bounds"),
    (lambda: ops.increment_mod(ints(), 1, 0.5), "modulus"),
    (lambda: ops.scaled_add(t(2, 3), t(3)), "same shape"),
    (lambda: ops.scaled_add(t(2), t(2), b=t(2)), "exactly one element"),
    (lambda: ops.cast(fp8(), float32), "is float8"),
    (lambda: ops.pow2scale_cast_to_fp8(ints(), ints(), float8_143), "not float16"),
    (lambda: ops.softmax(t(2), 1), "axis 1"),
    (lambda: ops.cumsum(t(2), -2), "axis -2"),
    (lambda: ops.max(t(0, 2), 0), "is empty"),
    (lambda: ops.argmax(complexes(2)), "has an order"),
    (lambda: t(2) @ halves(2), "different dtypes"),
    (lambda: ops.matmul(t(2), t(2), output_type=float8_143), "cannot be given the dtype"),
    (lambda: ops.dropout(ints(2), seed(), 0.5), "not of a floating-point type"),
    (lambda: ops.dropout(t(2), ints(2), 0.5), "the seed is"),
    (lambda: ops.dropout(t(2), seed(), 1.5), "between 0 and 1"),
    (lambda: ops.random_normal(seed(), (2,), dtype=int32), "cannot draw"),
    (lambda: ops.random_uniform(seed(), (2,), dtype=popxl.bool), "cannot draw"),
    (lambda: ops.random_uniform(seed(), (2,), 3, 2, int32), "in order"),
    (lambda: ops.random_uniform(t(3, dtype=uint32), (2,)), "the seed is"),
    (lambda: updates.accumulate_(t(2, 3), t(3)), "same shape"),
    (lambda: updates.accumulate_(t(2), complexes(2)), "not of an integer or floating-point type"),
    (lambda: updates.accumulate_square_(ints(), ints()), "not of a floating-point type"),
    (lambda: updates.accumulator_scale_(t(2), t(3)), "cannot be broadcast"),
    (lambda: updates.sparse_accumulate_(t(4, 2), t(2), ints(3)), "the shape (3, 2)"),
    (lambda: updates.sparse_accumulate_(t(4), t(3), t(3)), "not of an integer type"),
    (lambda: updates.copy_var_update_(t(2), halves(2)), "different dtypes"),
    (lambda: updates.copy_var_update_(t(2), t(1)), "same shape"),
    (lambda: updates.adam_updater(ints(), ints()), "not of a floating-point type"),
    (lambda: updates.adam_updater(t(2), t(2), t(3), weight_decay=0.1), "same shape"),
    (lambda: updates.adam_var_update(ints(), ints(), ints(), ints(), 1), "floating-point"),
    (lambda: updates.adam_var_update(t(), t(), t(), t()), "no `learning_rate`"),
]


@pytest.mark.parametrize(
    ("error", "build", "fragment"),
    [(error, *case) for error, cases in BUILD_ERRORS.items() for case in cases],
)
def test_raised_when_the_op_is_added(error, build, fragment):
    with popxl.Ir().main_graph, pytest.raises(error, match=re.escape(fragment)):
        build()


@pytest.mark.parametrize(("build", "fragment"), SESSION_ERRORS)
@pytest.mark.filterwarnings("ignore::popxl.errors.SurprisingValueWarning")
def test_raised_only_by_the_session(build, fragment):
    ir = popxl.Ir()
    with ir.main_graph:
        build()
    with pytest.raises(PopartError, match=f"test_errors.py.*{re.escape(fragment)}"):
        popxl.Session(ir, "cpu")


@pytest.mark.parametrize("partials", ["", "HALF", "Float"])
def test_valid_partials_options_are_accepted(partials):
    with popxl.Ir().main_graph:
        assert matmul_with_option(partials).shape == ()
