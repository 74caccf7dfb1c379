"""The mistakes in indexing, convolution, pooling, resampling, norms and losses."""

import re

import pytest

import popxl
from popxl import constant, ops
from popxl.errors import PopartError, PoplibsError
from popxl.ops.scatter_reduce import grouped_scatter_reduce
from tests.ops.test_errors import bools, complexes, fp8, halves, ints, t


def image():
    return t(1, 4, 5, 5)


def kernel():
    return t(4, 4, 3, 3)


def roi_align(rois=(2, 4), bins=(2, 2), scale=1.0, samples=1):
    return ops.roi_align(image(), t(*rois), ints(2), bins, scale, samples)


BUILD_ERRORS = {
    PopartError: [
        (lambda: ops.gather(t(2, 3), ints(1), -3), "`gather`: axis -3 is out of range for 'x'"),
        (lambda: ops.groupedgather(t(2, 3), ints(2, 1), -2, 2), "holds the 2 groups"),
        (lambda: ops.onehot(ints(2), ints(), t(2), 0), "not a constant"),
        (lambda: ops.onehot(ints(2), constant([2, 3]), t(2), 0), "one element"),
        (lambda: ops.onehot(ints(2), constant(3), t(2), 2), "axis 2"),
        (lambda: ops.scatter(t(3), ints(3), t(2)), "no larger"),
        (lambda: ops.scatter(t(3), ints(1, 1), t(2)), "no larger"),
        (lambda: ops.scatter(t(3), ints(2), t(2), 1), "axis 1"),
        (lambda: ops.scatter_reduce(t(3, 2), ints(3), "sum", axis=2, axis_size=1), "axis 2"),
        (lambda: ops.scatter_reduce(t(3, 2, 2), ints(3, 2, 1), "sum", axis_size=1), "a vector"),
        (lambda: ops.scatter_reduce(t(3, 2), ints(2), "sum", axis_size=1), "a vector"),
        (lambda: ops.scatter_reduce(t(2), ints(3), "sum", t(2), 0, None, False), "no larger"),
        (lambda: ops.scatter_reduce(t(2), ints(2), "sum", axis_size=-1), "cannot be negative"),
        (lambda: grouped_scatter_reduce(t(2), ints(2), "sum", t(2), group_size=2), "the groups"),
        (lambda: ops.dynamic_slice(t(3), ints(), [1], [1], True), "axis 1"),
        (lambda: ops.dynamic_slice(t(3), ints(), [0], [1, 1], True), "a length for each"),
        (lambda: ops.dynamic_slice(t(3), ints(2), [0, -1], [1, 1], True), "twice"),
        (lambda: ops.conv(image(), t(4, 4, 3)), "the same number of spatial axes"),
        (lambda: ops.conv(t(1, 4, 5), t(4, 4, 3), (1, 1)), "`stride` is (1, 1), but needs 1"),
        (lambda: ops.conv(image(), kernel(), padding=(1, 1)), "needs 4 entries"),
        (lambda: ops.conv(image(), kernel(), dilation=(1,)), "`dilation`"),
        (lambda: ops.conv(image(), kernel(), (0, 1)), "must be positive"),
        (lambda: ops.conv(image(), kernel(), groups=2), "for each of 2 `groups`"),
        (lambda: ops.conv(image(), kernel(), groups=0), "`groups`"),
        (lambda: ops.conv_transpose(image(), t(3, 4, 2, 2)), "for the 4 channels"),
        (lambda: ops.conv_transpose(image(), kernel(), groups=0), "`groups` (0)"),
        (lambda: ops.conv_transpose(image(), kernel(), output_shape=(7,)), "2 or 4 entries"),
        (
            lambda: ops.conv_transpose(image(), kernel(), pad_type="valid", output_shape=(7, 7)),
            'cannot be "valid"',
        ),
        (lambda: ops.average_pool(image(), (2,)), "`kernel_size` is (2,)"),
        (lambda: ops.max_pool(image(), (2, 2), storage_order="column"), "`storage_order`"),
        (lambda: ops.interpolate(image(), (2, 2)), "for every axis"),
        (lambda: ops.interpolate(t(2), (-1,)), "positive entry"),
        (lambda: roi_align(rois=(4,)), "(N, C, H, W), (R, 4) and (R,)"),
        (lambda: roi_align(bins=(2,)), "`output_size`"),
        (lambda: ops.batch_norm_inference(t(2, 3), t(3), t(3), t(1, 3), t(3)), "shape (3,)"),
        (lambda: ops.batch_norm_inference(t(3), t(3), t(3), t(3), t(3)), "channel axis"),
        (lambda: ops.nll_loss(t(), ints()), "holds the classes"),
        (lambda: ops.nll_loss(t(2, 3), ints(3)), "holds the classes"),
        (lambda: ops.nll_loss(t(2, 3), t(2)), "not of an integer type"),
    ],
    ValueError: [
        (lambda: ops.scatter_reduce(t(2), ints(2), "sum"), "`initial_values` or `axis_size`"),
        (lambda: ops.scatter_reduce(t(2), ints(2), "mul", t(2)), "not 'mul'"),
        (lambda: ops.conv(image(), kernel(), pad_type="same"), "'same_upper'"),
        (lambda: ops.conv_transpose(image(), kernel(), pad_type="same"), "`pad_type`"),
        (lambda: ops.conv_pow2scaled(fp8(1, 1, 1), fp8(1, 1, 1), ints(1)), "must be a scalar"),
        (lambda: ops.interpolate(image(), mode="area"), "`mode`"),
        (lambda: ops.interpolate(image(), nearest_mode="up"), "`nearest_mode`"),
        (lambda: ops.interpolate(image(), coordinate_transformation_mode=""), "`coordinate_"),
        (lambda: ops.nll_loss(t(2), ints(), reduction="max"), "`reduction`"),
        (lambda: ops.nll_loss_with_softmax_grad(t(2), ints(), reduction="max"), "`reduction`"),
    ],
    TypeError: [
        (lambda: ops.conv_pow2scaled(image(), fp8(4, 4, 3, 3), ints(1)), "`t` must be of type"),
        (lambda: ops.conv_transpose_pow2scaled(fp8(1, 1, 1), fp8(1, 1, 1), t()), "popxl.int32"),
        (lambda: ops.max_pool(image(), (2, 2), (1.5, 1)), "`stride` takes only integers"),
    ],
    KeyError: [(lambda: ops.max_pool(image(), (2, 2), auto_pad="same"), "`auto_pad`")],
}

SESSION_ERRORS = {
    PopartError: [
        (lambda: ops.gather(t(2), t(1)), "not of an integer type"),
        (lambda: ops.groupedgather(t(2, 3), ints(3, 1), 1, 2), "`group_size`=2"),
        (lambda: ops.onehot(t(2), constant(3), t(2), 0), "not of an integer type"),
        (lambda: ops.onehot(ints(2), constant(3), t(3), 0), "two elements"),
        (lambda: ops.scatter(t(2), ints(2), halves(2)), "different dtypes"),
        (lambda: ops.scatter(t(2, 2), ints(2), t(2)), "same number of axes"),
        (lambda: ops.scatter(t(2), ints(2), t(2, 2)), "same number of axes"),
        (lambda: ops.scatter(t(2, 2), ints(2, 3), t(2, 3)), "only along axis 0"),
        (lambda: ops.scatter_reduce(t(2, 3), ints(2), "sum", t(2, 2)), "only along axis 0"),
        (lambda: ops.scatter_reduce(t(2, 3), ints(2), "sum", None, 1, 2, False), "number of axes"),
        (lambda: ops.scatter_reduce(bools(2), ints(2), "sum", axis_size=2), "not numeric"),
        (lambda: ops.scatter_reduce(complexes(2), ints(2), "max", axis_size=2), "integer or float"),
        (lambda: grouped_scatter_reduce(t(3, 2), ints(3, 2), "sum", None, 1, 2, 2), "`group_size`"),
        (lambda: ops.dynamic_slice(t(3), ints(2), [0], [1], True), "one start for each"),
        (lambda: ops.dynamic_update(t(3), t(), t(1), [0], [1], True), "not of an integer type"),
        (lambda: ops.dynamic_update(t(3), ints(), t(1), [1], [1], True), "axis 1"),
        (lambda: ops.dynamic_update_(t(3, 2), ints(), t(2), [0], [2], True), "(2, 2)"),
        (lambda: ops.dynamic_update_(t(3), ints(), halves(1), [0], [1], True), "different dtypes"),
        (lambda: ops.conv(image(), halves(4, 4, 3, 3)), "different dtypes"),
        (lambda: ops.conv(fp8(1, 1, 1), fp8(1, 1, 1)), "is float8"),
        (lambda: ops.conv(image(), t(3, 2, 1, 1), groups=2), "does not divide"),
        (lambda: ops.conv(image(), kernel(), dilation=(1, 3)), "the kernel covers (3, 7)"),
        (lambda: ops.conv_transpose(image(), kernel(), groups=3), "does not divide"),
        (lambda: ops.conv_transpose(image(), kernel(), padding=(9,)), "nothing is left"),
        (lambda: ops.conv_transpose(image(), kernel(), output_shape=(1, 3, 7, 7)), "give (1, 4)"),
        (lambda: ops.average_pool(ints(1, 1, 2), (2,)), "not of a floating-point type"),
        (lambda: ops.average_pool(image(), (2, 2), out_pads=(1,)), "not supported"),
        (lambda: ops.max_pool(image(), (2, 2), in_dilations=(1, 2)), "not supported"),
        (lambda: ops.max_pool(image(), (6, 2)), "the kernel covers (6, 2)"),
        (lambda: ops.interpolate(ints(2), (2,), "linear"), "not of a floating-point type"),
        (lambda: ops.interpolate(t(2), (2,), "nearest", "ceil", "tf_crop_and_resize"), "region"),
        (lambda: roi_align(rois=(2, 5)), "x1, y1, x2, y2"),
        (lambda: ops.layer_norm(t(2, 3, 4), t(4), t(4), flatten=True), "to match axis 1"),
        (lambda: ops.group_norm(ints(2, 2), t(2), t(2), 1), "not of a floating-point type"),
        (lambda: ops.nll_loss(ints(2), ints()), "not of a floating-point type"),
        (lambda: ops.nll_loss_with_softmax_grad(t(2, 2), t(2)), "not of an integer type"),
        (lambda: ops.nll_loss_with_softmax_grad(t(2, 2), ints(2, 2)), "holds the classes"),
        (lambda: ops.nll_loss_with_softmax_grad(t(2, 2), ints(2), t(2)), "one element"),
    ],
    PoplibsError: [
        (lambda: roi_align(samples=0), "`sampling_ratio` (0)"),
        (lambda: roi_align(scale=-1), "`spatial_scale` (-1"),
        (lambda: ops.layer_norm(t(3), t(3), t(3)), "channel axis"),
        (lambda: ops.group_norm(t(2, 3), t(3), t(3), 2), "do not form 2 equal groups"),
    ],
}


def for_each(errors):
    rows = [(error, *case) for error, cases in errors.items() for case in cases]
    return pytest.mark.parametrize(("error", "build", "fragment"), rows)


@for_each(BUILD_ERRORS)
def test_raised_when_the_op_is_added(error, build, fragment):
    with popxl.Ir().main_graph, pytest.raises(error, match=re.escape(fragment)):
        build()


@for_each(SESSION_ERRORS)
def test_raised_only_by_the_session(error, build, fragment):
    ir = popxl.Ir()
    with ir.main_graph:
        build()
    with pytest.raises(error, match=f"test_layer_errors.py.*{re.escape(fragment)}"):
        popxl.Session(ir, "cpu")
