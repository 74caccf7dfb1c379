"""Checkpoints that are not an exact image of the Ir: subsets, other names, types and splits."""

import itertools
import json
import resource

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import popxl
from tests.programs import store
from tests.runtime.models import KINDS, assert_same_bits, growing, mapped
from tests.runtime.test_checkpoint import FIXTURE, holding

ONE = np.ones(2, "f")
FLOATS = [popxl.float64, popxl.float32, popxl.float16, popxl.bfloat16]
FLOATS += [popxl.float8_143, popxl.float8_152]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def written(path, arrays):
    safetensors.numpy.save_file(arrays, path)
    return path


@pytest.mark.parametrize("kind", KINDS)
def test_a_subset_is_saved_and_loaded_while_the_rest_trains_on(path, kind):
    ir = popxl.Ir(2)
    with ir.main_graph, popxl.in_sequence():
        a, b, c = (growing(kind, 0 * ONE, 1, name=name) for name in "abc")
    with popxl.Session(ir) as session:
        session.run()
        session.save_variables(path, iter(["c", a, "a"]))
        session.run()
        assert session.load_variables(path, strict=False) == (["b"], [])
        session.run()
    assert [session.get_tensor_data(t)[0] for t in (a, b, c)] == [2, 3, 2]
    assert sorted(safetensors.numpy.load_file(path)) == ["a", "c"]


def test_a_subset_must_be_of_this_session(path):
    session, _ = holding({"a": ONE})
    with popxl.Ir().main_graph:
        stranger, constant = popxl.variable(ONE, name="a"), popxl.constant(1)
    for variables in ["b"], [stranger]:
        with pytest.raises(ValueError, match="is not a variable of this Session"):
            session.save_variables(path, variables)
    for variables in "a", stranger, [constant]:
        with pytest.raises(TypeError, match="`variables`"):
            session.save_variables(path, variables)
    assert not path.exists()


def test_the_first_format_takes_the_options():
    session, read = holding({"w": np.zeros((2, 2), "e"), "new": ONE})
    result = session.load_variables(
        FIXTURE, strict=False, rename={"layer/weight": "w"}, convert=True
    )
    assert result.missing == ["new"]
    assert sorted(result.unused) == ["phase", "scale", "small", "step"]
    assert read()["w"].tolist() == [[1, 2], [3, 4]]


def test_names_can_be_swapped_and_skipped_but_not_merged(path):
    written(path, {"a": ONE, "b": 2 * ONE, "c": 3 * ONE})
    session, read = holding({"a": 0 * ONE, "b": 0 * ONE})
    with pytest.raises(ValueError, match="'a' and 'c' both become 'a'"):
        session.load_variables(path, strict=False, rename={"c": "a"})
    with pytest.raises(ValueError, match="'c', renamed to 'C', is only in the file"):
        session.load_variables(path, rename=str.upper)
    assert session.load_variables(path, rename={"a": "b", "b": "a", "c": None}) == ([], ["c"])
    assert [data[0] for data in read().values()] == [2, 1]


def test_a_loose_load_still_refuses_another_shape(path):
    session, read = holding({"a": 0 * ONE, "b": np.zeros(3, "f")})
    with pytest.raises(ValueError, match=r"'b' is float32 of shape \(3,\)"):
        session.load_variables(written(path, {"a": ONE, "b": ONE}), strict=False)
    assert not read()["a"].any()


def test_every_float_type_converts_to_every_other(path):
    def of_type(values, dtype):
        return np.array(values).astype(dtype._native).view(dtype.as_numpy())

    pairs = {f"{a.name}>{b.name}": (a, b) for a, b in itertools.product(FLOATS, FLOATS)}
    values = [0, -1.5, 0.125, 48]
    holding({name: of_type(values, a) for name, (a, _) in pairs.items()})[0].save_variables(path)
    session, read = holding({name: of_type([1] * 4, b) for name, (_, b) in pairs.items()})
    with pytest.raises(ValueError, match="Pass `convert=True`"):
        session.load_variables(path)
    session.load_variables(path, convert=True)
    for name, data in read().items():
        assert_same_bits(data, of_type(values, pairs[name][1]))


def test_a_conversion_rounds_but_neither_overflows_nor_makes_integers(path):
    data = np.random.default_rng(0).normal(size=600_001).astype("f")
    data[:3] = np.nan, -np.inf, 1e-30
    session, read = holding({"a": np.zeros(data.shape, "e"), "b": np.zeros(2, "e")})
    with pytest.raises(ValueError, match="'b' is float16, which cannot hold the file's 70000"):
        session.load_variables(written(path, {"a": data, "b": 70000 * ONE}), convert=True)
    with pytest.raises(ValueError, match="but the file has int32"):
        session.load_variables(written(path, {"a": data, "b": np.ones(2, "i")}), convert=True)
    assert not read()["a"].any()
    session.load_variables(written(path, {"a": data, "b": ONE}), convert=True)
    assert_array_equal(read()["a"], data.astype("e"))


def by_hand(path, header, data=b""):
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)
    return path


def with_codes(path, dtype, codes):
    entry = {"dtype": dtype, "shape": [len(codes)], "data_offsets": [0, len(codes)]}
    return by_hand(path, json.dumps({"a": entry}), bytes(codes))


# The values are those of the OCP's specification of 8-bit floats.
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("F8_E4M3", {0x38: 1, 0xC2: -2.5, 0x01: 2**-9, 0x7E: 448, 0x7F: np.nan}),
        ("F8_E5M2", {0x3C: 1, 0xC1: -2.5, 0x01: 2**-16, 0x7B: 57344, 0xFC: -np.inf}),
    ],
)
def test_the_usual_float8_types_convert(path, dtype, values):
    session, read = holding({"a": np.zeros(5, "e")})
    with pytest.raises(ValueError, match=f"(?s)Pass `convert=True`.*the file has {dtype}"):
        session.load_variables(with_codes(path, dtype, values))
    session.load_variables(path, convert=True)
    assert_array_equal(read()["a"], list(values.values()))


@pytest.mark.parametrize(
    ("dtype", "one", "code", "ours", "value"),
    [
        ("F8_E4M3", 0x38, 0x7E, popxl.float8_143, 448),
        ("F8_E5M2", 0x3C, 0x7C, popxl.float8_152, "inf"),
    ],
)
def test_the_usual_float8_types_are_recoded_into_ours_if_they_fit(
    path, dtype, one, code, ours, value
):
    session, read = holding({"a": np.zeros(1, ours.as_numpy())})
    with pytest.raises(ValueError, match=f"cannot hold the file's {value}"):
        session.load_variables(with_codes(path, dtype, [code]), convert=True)
    session.load_variables(with_codes(path, dtype, [one]), convert=True)
    assert read()["a"].tobytes() == b"\x40"


DEEP = "[" * 50_000 + "]" * 50_000
EMPTY = '"dtype": "F32", "shape": [0], "data_offsets": [0, 0]'


@pytest.mark.parametrize(
    "header",
    [
        f'{{"a": {{{EMPTY}, "more": {DEEP}}}}}',
        json.dumps({"__metadata__": {"popxl_format": "1", "popxl_variables": DEEP}}),
    ],
    ids=["entry", "metadata"],
)
def test_a_deeply_nested_header_is_refused(path, header):
    with pytest.raises(ValueError, match=f"{path.name} is damaged.*(100 deep|recursion limit)"):
        holding({})[0].load_variables(by_hand(path, header))


@pytest.mark.parametrize("name", ["a.safetensors", "a.index.json"])
def test_a_huge_header_or_index_is_refused(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.write((2**26 + 1).to_bytes(8, "little"))
        file.truncate(1 << 36)  # It is sparse.
    with pytest.raises(ValueError, match=f"{name}.*64 MiB"):
        holding({})[0].load_variables(tmp_path / name)


def split_over(parts, whole):
    """Return a Session with `whole` split along each of its axes, and the variables."""
    ir = popxl.Ir(2 * parts)
    with ir.main_graph:
        grouping, variables = ir.replica_grouping(group_size=2), {}
        for axis in range(whole.ndim):
            data = np.split(whole, parts, axis) if parts > 1 else whole
            variables[axis] = popxl.variable(data, name=str(axis), replica_grouping=grouping)
        store(popxl.constant(0))
    return popxl.Session(ir, placement="folded"), variables


@pytest.mark.parametrize(("before", "after"), [(2, 3), (1, 2), (3, 1)])
def test_a_checkpoint_loads_on_another_split(path, before, after):
    whole = np.arange(6 * 6 * 12, dtype="f").reshape(6, 6, 12)
    split_over(before, whole)[0].save_variables(path)
    session, variables = split_over(after, np.zeros(whole.shape, "e"))
    with pytest.raises(ValueError, match="Pass `split_axes`"):
        session.load_variables(path, convert=True)
    with pytest.raises(ValueError, match="'1' is .* when joined along axis 0"):
        session.load_variables(path, convert=True, split_axes=lambda name: 0)
    session.load_variables(path, convert=True, split_axes={"0": 0, "1": 1, "2": -1})
    for axis, variable in variables.items():
        expected = np.split(whole, after, axis) if after > 1 else whole
        assert_array_equal(session.get_tensor_data(variable), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"split_axes": {"b": 0}}, ValueError, "names 'b', but the Ir has no such variable"),
        ({"split_axes": {"a": 1}}, ValueError, "gives 1 for 'a', which is no axis"),
        ({"split_axes": 0}, TypeError, "must be a dict or a function"),
        ({"rename": {1: "a"}}, TypeError, "keys of `rename` must be names"),
        ({"rename": len}, TypeError, "must give a name or None"),
    ],
)
def test_bad_options_are_explained(path, options, error, message):
    with pytest.raises(error, match=message):
        holding({"a": ONE})[0].load_variables(written(path, {"a": ONE}), **options)


def test_a_read_only_variable_is_compared_after_conversion(path, tmp_path):
    session, _ = holding({"a": mapped(tmp_path / "a", ONE, "r")})
    session.load_variables(written(path, {"a": ONE.astype("e")}), convert=True)
    with pytest.raises(ValueError, match="other values in a read-only"):
        session.load_variables(written(path, {"a": 2 * ONE.astype("e")}), convert=True)


def test_a_long_list_of_mismatches_is_summarised(path):
    written(path, {f"model.w{i}": ONE for i in range(200)} | {"odd": ONE})
    session, _ = holding({f"w{i}": ONE for i in range(200)} | {"odd": np.ones(3, "f")})
    with pytest.raises(ValueError, match="Pass `rename`") as caught:
        session.load_variables(path)
    lines = str(caught.value).split("\n  ")
    assert len(lines) == 10 and any(line.startswith("'odd'") for line in lines)
    assert "... and 197 more: 200 variables are not in the file." in lines
    assert "... and 197 more: 200 tensors are only in the file." in lines


SHARD_OF = {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"}


@pytest.fixture
def index(tmp_path):
    written(tmp_path / "one.safetensors", {"a": ONE, "c": 3 * ONE})
    written(tmp_path / "two.safetensors", {"b": 2 * ONE})
    return tmp_path / "model.safetensors.index.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_of_shards_loads(index, encoding):
    index.write_text(json.dumps({"metadata": {"loss": np.nan}, "weight_map": SHARD_OF}), encoding)
    for source in (index, index.parent):
        session, read = holding(dict.fromkeys("abc", 0 * ONE))
        session.load_variables(source)
        assert [data[0] for data in read().values()] == [1, 2, 3]


@pytest.mark.long
def test_more_shards_than_descriptors_load(index):
    arrays = {f"w{i}": i * ONE for i in range(1100)}
    for name, data in arrays.items():
        written(index.with_name(name), {name: data})
    index.write_text(json.dumps({"weight_map": {name: name for name in arrays}}))
    session, read = holding(dict.fromkeys(arrays, -ONE))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        session.load_variables(index)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_equal(read(), arrays)


def test_a_file_that_is_replaced_during_a_load_is_never_read_under_its_old_header(index):
    def replace_the_file(name):  # `rename` is called between reading the headers and the data.
        written(index.with_name("new"), {"b": 7 * ONE, "z": ONE}).replace(two)
        return name

    index.write_text(json.dumps({"weight_map": SHARD_OF}))
    two, (session, read) = index.with_name("two.safetensors"), holding({"b": 0 * ONE})
    session.load_variables(two, rename=replace_the_file)
    assert read()["b"].tolist() == [2, 2]
    written(two, {"b": 3 * ONE})
    with pytest.raises(OSError, match="two.safetensors was replaced"):
        session.load_variables(index, strict=False, rename=replace_the_file)
    assert read()["b"].tolist() == [2, 2]


def test_a_folder_with_one_file_loads(tmp_path):
    session, read = holding({"a": 0 * ONE})
    session.load_variables(written(tmp_path / "model.safetensors", {"a": ONE}).parent)
    assert read()["a"].all()


def with_b_in(shard):
    return json.dumps({"weight_map": SHARD_OF | {"b": shard}})


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("", ValueError, "is not JSON"),
        pytest.param(DEEP, ValueError, "index.json.*100 deep", id="deep"),
        pytest.param("[" * 101 + "]" * 101, ValueError, "100 deep", id="101"),
        pytest.param("[" * 100 + "]" * 100, ValueError, 'has no "weight_map"', id="100"),
        ("[]", ValueError, 'has no "weight_map"'),
        ('{"weight_map": {"a": "x", "a": "y"}}', ValueError, "gives 'a' twice"),
        (with_b_in(None), ValueError, "no file beside it"),
        (with_b_in("../two.safetensors"), ValueError, "no file beside it"),
        (with_b_in("one.safetensors"), ValueError, "places 'b' in one.safetensors, which does not"),
        (with_b_in("three.safetensors"), FileNotFoundError, "lacks 1 of the 2 shards.*three"),
    ],
)
def test_a_bad_index_is_explained_and_changes_nothing(index, text, error, message):
    index.write_text(text)
    session, read = holding(dict.fromkeys("abc", 0 * ONE))
    with pytest.raises(error, match=message):
        session.load_variables(index.parent)
    assert not read()["a"].any()
