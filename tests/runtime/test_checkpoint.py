"""Saving and loading variables."""

import os
import signal
import stat
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import popart
import popxl
from tests.programs import store
from tests.runtime.models import (
    DTYPES,
    KINDS,
    assert_same_bits,
    faulty,
    finish,
    growing,
    mapped,
    sample,
    start_python,
    summer,
)

FIXTURE = Path(__file__).with_name("checkpoint_v1.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def holding(arrays):
    """Return a Session whose variables start as `arrays`, and a function that reads them."""
    ir = popxl.Ir()
    with ir.main_graph:
        variables = {
            name: popxl.variable(data, name=name, downcast=False) for name, data in arrays.items()
        }
        store(popxl.constant(0))
    session = popxl.Session(ir)
    return session, lambda: {name: session.get_tensor_data(t) for name, t in variables.items()}


def loaded(path, like):
    session, read = holding({name: np.zeros_like(data) for name, data in like.items()})
    session.load_variables(str(path))
    return read()


def test_every_dtype_and_shape_round_trips(path):
    arrays = {
        f'{dtype.name}/"{shape}"é': sample(dtype, shape)
        for dtype in DTYPES
        for shape in [(), (3, 2), (0, 2)]
    }
    holding(arrays)[0].save_variables(path)
    for name, data in loaded(path, arrays).items():
        assert_same_bits(data, arrays[name])


def test_an_ir_without_variables_has_a_checkpoint_too(path):
    holding({})[0].save_variables(path)
    assert loaded(path, {}) == {}


def test_the_first_format_stays_readable():
    arrays = {
        "layer/weight": np.array([[1, 2], [3, 4]], "f"),
        "scale": np.array(1.5, popxl.bfloat16.as_numpy()),
        "small": np.array([0x40, 0x44], "u1").view(popxl.float8_143.as_numpy()),
        "phase": np.array([1 + 2j]),
        "step": np.array(7, "i4"),
    }
    for name, data in loaded(FIXTURE, arrays).items():
        assert_same_bits(data, arrays[name])


def test_plain_safetensors_files_work_in_both_directions(path):
    arrays = {"a": np.arange(3, dtype="f"), "b": np.ones((2, 2), "i8"), "c": np.ones(1, bool)}
    safetensors.numpy.save_file(arrays, path, {"format": "np"})
    np.testing.assert_equal(loaded(path, arrays), arrays)
    holding(arrays)[0].save_variables(path)
    np.testing.assert_equal(safetensors.numpy.load_file(path), arrays)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["format"] == "pt"


def test_a_checkpoint_does_not_depend_on_kinds_sharding_or_placement(path):
    data = np.arange(10, dtype="f").reshape(2, 5)

    def session_of(kinds, replicas, placement, data):
        ir = popxl.Ir(replicas)
        options = {"replica_grouping": ir.replica_grouping(2), "retrieval_mode": "all_replicas"}
        with ir.main_graph, popxl.in_sequence():
            ts = [growing(kind, data, 1, name=f"w{i}", **options) for i, kind in enumerate(kinds)]
        return popxl.Session(ir, placement=placement), ts

    with session_of(KINDS, 4, "spread", data)[0] as session:
        session.run()
        session.save_variables(path)
    session, variables = session_of(KINDS[::-1], 6, "folded", 0 * data)
    with session:
        session.run()
        session.load_variables(path)
        session.run()
    for t in variables:
        assert_same_bits(session.get_tensor_data(t), np.tile(data + 2, (3, 1)))


def test_every_mismatch_is_listed_and_nothing_changes(path):
    one = np.ones(2, "f")
    theirs = {"fits": one, "shape": one, "dtype": one, "extra": one, "z": np.ones(2, "D")}
    holding(theirs)[0].save_variables(path)
    ours = {"fits": 0 * one, "shape": np.zeros(3, "f"), "dtype": np.zeros(2, "i"), "lost": one}
    session, read = holding(ours | {"z": np.ones((2, 2))})
    with pytest.raises(ValueError, match="does not fit") as caught:
        session.load_variables(path)
    assert str(caught.value).split("\n  ")[1:] == [
        "'shape' is float32 of shape (3,), but the file has float32 of shape (2,).",
        "'dtype' is int32 of shape (2,), but the file has float32 of shape (2,).",
        "'lost' is not in the file.",
        "'z' is float64 of shape (2, 2), but the file has complex128 of shape (2,).",
        "'extra' is only in the file.",
    ]
    assert not read()["fits"].any()


@pytest.mark.long
def test_no_damage_loads_wrong_values(path):
    arrays = {"a": np.array([1, 2], "f"), "b": np.array([3, 4], "f")}
    session, read = holding(arrays)
    session.save_variables(path)
    good = path.read_bytes()
    for content in [good[:length] for length in range(len(good))] + [good + b"\0"]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="is damaged"):
            session.load_variables(path)
    for bit in range(8 * len(good)):
        path.write_bytes((int.from_bytes(good) ^ 1 << bit).to_bytes(len(good)))
        try:
            session.load_variables(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert bit >= 8 * 16, "The last 16 bytes are the data."
        assert {name: data.tolist() for name, data in read().items()} == {"a": [1, 2], "b": [3, 4]}


def test_what_cannot_be_read_or_written_is_refused_clearly(path, tmp_path):
    session, _ = holding({"a": np.ones(1, "f")})
    with pytest.raises(FileNotFoundError, match=path.name):
        session.load_variables(path)
    safetensors.numpy.save_file({"a": np.ones(1, "f")}, path, {"popxl_format": "2"})
    with pytest.raises(ValueError, match="format version 2.*Upgrade"):
        session.load_variables(path)
    with pytest.raises(ValueError, match="reserves the name"):
        holding({"__metadata__": np.ones(1)})[0].save_variables(path)
    for call in (session.save_variables, session.load_variables):
        with pytest.raises(IsADirectoryError, match=tmp_path.name) as refusal:
            call(tmp_path)
        assert "partial" not in str(refusal.value)
    assert list(tmp_path.iterdir()) == [path]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    session = popxl.Session(summer().ir)
    session.save_variables("~/model.safetensors")
    session.load_variables("~/model.safetensors")
    assert (os.listdir(), os.listdir("home")) == (["home"], ["model.safetensors"])


def test_a_save_makes_its_folder_and_gives_the_usual_permissions(tmp_path):
    (session, _), path, plain = holding({}), tmp_path / "new" / "weights", tmp_path / "plain"
    plain.touch()
    session.save_variables(path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    session.save_variables(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640 and os.listdir(path.parent) == ["weights"]


def test_chosen_variables_are_saved_from_the_device_one_at_a_time(path, tmp_path):
    ir, data = popxl.Ir(), np.zeros(1 << 20, "f")
    with ir.main_graph, popxl.in_sequence():
        frozen = popxl.variable(mapped(tmp_path / "frozen", data + 3, "r"), name="frozen")
        trained = [growing("plain", data, frozen, name=f"w{i}") for i in range(6)]
    with popxl.Session(ir, weights_to_host_on_exit=False) as session:
        session.run()
        tracemalloc.start()
        try:
            session.save_variables(path, [frozen, *trained])
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 1.5 * data.nbytes and not session.get_tensor_data(trained[0]).any()
    session.load_variables(path)
    assert all((x == 3).all() for x in session.get_tensors_data(trained).values())


def test_a_load_fills_memmaps_unless_they_are_read_only(path, tmp_path):
    model = summer(mapped(tmp_path / "total", np.zeros(2, "f"), "r"))
    with popxl.Session(model.ir) as session:
        model.step(session)
        session.save_variables(path)
    with pytest.raises(ValueError, match="'total' has other values in a read-only"):
        session.load_variables(path)
    assert session.get_tensor_data(model.total).tolist() == [0, 0]
    popxl.Session(summer(np.memmap(tmp_path / "total", "f")).ir).load_variables(path)
    assert np.fromfile(tmp_path / "total", "f").tolist() == [1, 1]


def test_a_save_after_a_fault_warns_and_replaces_nothing(path, capfd):
    model = faulty()
    with popxl.Session(model.ir) as session:
        with pytest.raises(popart.popart_runtime_error):
            model.step(session, 10)
        session.save_variables(path)
        assert "may have partly updated" in capfd.readouterr().err
        with pytest.raises(popart.popart_runtime_error):
            model.step(session, 10)
    with pytest.raises(RuntimeError, match=r"not replaced.*\['total', 'count'\].*new path"):
        session.save_variables(path)
    assert safetensors.numpy.load_file(path)["count"] == 1


@pytest.mark.long
def test_a_save_that_runs_out_of_room_or_is_killed_leaves_the_last_one_whole(path):
    script = """
import resource, signal, sys, numpy as np, popxl, pytest
from tests.runtime.models import summer

model = summer(np.zeros(10_000, "f"))
with popxl.Session(model.ir) as session:
    session.save_variables(sys.argv[1])
    model.step(session)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    with pytest.raises(OSError, match="which is unchanged"):
        session.save_variables(sys.argv[1])
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    session.save_variables(sys.argv[1])
"""
    finish(start_python(script, path), -signal.SIGXFSZ)
    assert len(os.listdir(path.parent)) == 2
    assert loaded(path, {"total": np.ones(10_000, "f"), "count": np.int32(5)})["count"] == 0


@pytest.mark.long
def test_of_several_instances_one_writes_and_all_learn_the_outcome(path, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import sys, numpy as np, popxl, pytest
from tests.runtime.models import growing

ir, data = popxl.Ir("popdist"), np.arange(4, dtype="f")
with ir.main_graph:
    w = growing("sharded", data, 1, name="w")
with popxl.Session(ir) as session:
    session.run()
    session.save_variables(sys.argv[1])
    session.run()
    with pytest.raises(OSError):
        session.save_variables(sys.argv[1] + "/below")
    session.load_variables(sys.argv[1])
assert session.get_tensor_data(w).tolist() == [1, 2, 3, 4]
""")
    launcher = "import sys; from popxl.runtime.distributed.poprun import main; sys.exit(main())"
    options = ["--num-instances", 2, "--num-replicas", 2]
    finish(start_python(launcher, *options, sys.executable, script, path))
    assert safetensors.numpy.load_file(path)["w"].tolist() == [1, 2, 3, 4]
