"""`TaskSession`, and above all its checkpoints.

`graphcore_checkpoint/` was written with the calls that Graphcore's package makes: `np.savez` for
each variable, `json.dump`, and the raw bytes of a memory-mapped variable.
"""

import itertools
import os
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.errors import PopartRuntimeError
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.ops.streams import host_store
from popxl_addons.streams import OutputStreams
from popxl_addons.task_session import (
    TaskSession,
    initialise_memmap_dir_from_checkpoint,
    write_variables_pb,
)
from popxl_addons.variable_factory import VariableFactory
from tests.runtime.test_poprun import launch

FIXTURE = Path(__file__).with_name("graphcore_checkpoint")


class Loader:
    position = 0

    def save(self, path, /):
        assert isinstance(path, str)
        Path(path).write_text(str(self.position))

    def resume(self, *, filename):
        self.position = int(Path(filename).read_text())

    def __len__(self):
        return 0


def counters(keep=1, **data):
    """Return a session in which a run adds 1 to each writable variable. It has a dataloader."""
    ir = popxl.Ir()
    with ir.main_graph:
        data = data or {"a": np.float32([0, 0]), "b": np.int32(0)}
        state = {key: popxl.variable(value, name=f"net.{key}") for key, value in data.items()}
        streams = [host_store(ops.add_(t, popxl.constant(1, t.dtype))) for t in state.values()]
    session = TaskSession((), streams, NamedTensors.from_dict(state), keep, ir=ir)
    session.dataloader = Loader()
    return session


@pytest.fixture(scope="module")
def compiled():
    return counters()


@pytest.fixture
def session(compiled):
    state = compiled.state
    compiled.max_checkpoints, compiled.dataloader = 100, Loader()
    set_all(compiled, 1)
    yield compiled
    compiled.state = state


def set_all(session, n):
    write_variables_pb(session, {session.state.a: np.float32([n, n]), session.state.b: n})
    session.session_state, session.dataloader.position = {"steps": n}, n


def get_all(session):
    """Return the set of all numbers that a checkpoint holds. A mix has several."""
    data, steps = session.get_named_tensors_data(), session.session_state["steps"]
    return {*data.a.tolist(), int(data.b), steps, session.dataloader.position}


def loaded(session, folder):
    set_all(session, -1)
    session.load_checkpoint(folder, "error")
    return get_all(session)


def tree(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def members(path):
    with zipfile.ZipFile(path) as archive:
        return [(m.filename, m.compress_type, archive.read(m)) for m in archive.infolist()]


def test_runs_that_succeed_are_counted(session):
    with pytest.raises(ValueError, match="attached"):
        session.run()
    with session:
        assert session.run()[session.outputs[1]] == 2
        session.run_with_outputs({}, session.create_host_outputs())
    session.add_session_state_info({"loss": 3})
    assert session.session_state == {"steps": 2, "loss": 3}
    assert isinstance(session.outputs, OutputStreams)
    with pytest.raises(ValueError, match="`save` and `resume`"):
        session.dataloader = SimpleNamespace(save=print)
    with pytest.raises(ValueError, match="`max_checkpoints`"):
        counters(keep=0)


def test_a_checkpoint_of_graphcores_loads_whole_and_is_saved_alike(tmp_path, caplog):
    ir = popxl.Ir(2)
    with ir.main_graph:
        each, moments = ir.replica_grouping(group_size=1), np.zeros(4, np.float32)
        buffer = popxl.replica_sharded_buffer((4,), popxl.float32)
        variables = {
            "fwd.fc.weight": popxl.variable(np.zeros((2, 2), np.float16)),
            "fwd.layers.0.bias": popxl.variable(np.zeros((2, 3)), replica_grouping=each),
            "fwd.scale": popxl.variable(np.zeros(2), popxl.float8_143),
            "fwd.table": popxl.variable(np.zeros(2), name="net.table"),
            "optim.step": popxl.variable(0),
            "optim.moment": popxl.remote_replica_sharded_variable(moments, buffer),
        }
        seen = [variables["fwd.layers.0.bias"], variables["fwd.table"], ops.remote_load(buffer, 0)]
        outputs = OutputStreams.from_streams(map(host_store, seen))
    session = TaskSession([], outputs, NamedTensors.from_dict(variables), 1, ir, "cpu")
    assert session.outputs is outputs
    assert session.dataloader is None
    assert "cannot be resumed" in caplog.text
    session.dataloader = Loader()
    session.add_session_state_info({"total_steps": 0})
    session.load_checkpoint(FIXTURE, "error")
    session.save_checkpoint(tmp_path)
    with session:
        results = session.run()

    expected = [[[5, 6, 7], [8, 9, 10]], [[0.5, 1.5]] * 2, [[1, 2], [3, 4]]]
    assert [results[stream].tolist() for stream in outputs] == expected
    assert session.session_state == {"steps": 13, "total_steps": 100}
    ours, theirs = tree(tmp_path), tree(FIXTURE)
    del ours["model/fwd.table.npz"], theirs["model/net.table.npy"]
    assert ours.keys() == theirs.keys()
    for name in ours:
        if name.endswith(".npz"):
            assert members(tmp_path / name) == members(FIXTURE / name)
        else:
            assert ours[name] == theirs[name]


def test_bfloat16_and_the_names_of_numpys_arguments_come_back(tmp_path):
    half = np.float32([1.5, -3]).astype(popxl.bfloat16.as_numpy())
    session = counters(file=half, allow_pickle=np.zeros((0, 2), np.int32))
    session.session_state["lr"] = np.float32(0.5)
    session.save_checkpoint(tmp_path)
    with session:
        session.run()
        session.load_checkpoint(tmp_path)
        assert session.run()[session.outputs[0]].tolist() == [2.5, -2]
    assert session.session_state == {"steps": 1, "lr": 0.5}


def test_keys_on_one_side_are_reported_as_asked(session, tmp_path, caplog):
    session.save_checkpoint(tmp_path)
    (tmp_path / "model/b.npz").write_text("never opened")
    (tmp_path / "model/b.npz").rename(tmp_path / "model/c.npz")
    (tmp_path / "session_info.json").unlink()
    set_all(session, 2)
    with pytest.raises(ValueError, match=r"\['b'\].*\['c'\]"):
        session.load_checkpoint(tmp_path, "error")
    with pytest.raises(ValueError, match="'loud'"):
        session.load_checkpoint(tmp_path, "loud")
    assert get_all(session) == {2}
    session.load_checkpoint(tmp_path)
    assert "['b']" in caplog.messages[0] and "no session_info.json" in caplog.messages[1]
    assert session.session_state == {"steps": 0}
    assert get_all(session) == {0, 1, 2}
    session.load_checkpoint(tmp_path, "none")
    assert len(caplog.messages) == 3


def test_by_default_a_checkpoint_that_is_incomplete_or_foreign_is_refused(
    session, tmp_path, caplog
):
    session.save_checkpoint(tmp_path)
    counters(a=np.float32([0, 0])).load_checkpoint(tmp_path)
    assert "Missing from this session: ['b']" in caplog.text
    with pytest.raises(ValueError, match=r"lacks \['c'\]"):
        counters(c=np.int32(0)).load_checkpoint(tmp_path)
    (tmp_path / "model/b.npz").unlink()
    set_all(session, 2)
    with pytest.raises(ValueError, match=r"lacks \['b'\].*none"):
        session.load_checkpoint(tmp_path)
    assert get_all(session) == {2}


def test_a_missing_count_of_steps_is_never_an_error(session, tmp_path, caplog):
    session.save_checkpoint(tmp_path)
    (tmp_path / "session_info.json").unlink()
    session.session_state["epoch"] = 4
    session.load_checkpoint(tmp_path, "error")
    assert session.session_state == {"steps": 0} and "no session_info.json" in caplog.text


def test_sessions_share_variables_by_key(session):
    other = counters(b=np.int32(7), c=np.int32(8))
    with pytest.raises(ValueError, match=r"\['a'\].*\['c'\]"):
        session.load_from_session(other, "error")
    with other:
        other.run()
        session.load_from_session(other)
    assert get_all(session) == {1, 8}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\x01\x02") - 1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("model/b.npz", lambda path: np.savez(path, b=np.array(None)), ValueError),
        ("model/b.npz", lambda path: np.savez(path, c=np.int32(1)), ValueError),
        ("model/b.npz", lambda path: np.savez(path, b=np.int32([1])), ValueError),
        ("model/b.npz", lambda path: np.savez(path, b=np.int64(1)), TypeError),
        ("model/b.npz", lambda path: path.write_bytes(path.read_bytes()[:99]), ValueError),
        ("model/b.npz", flip_a_bit, ValueError),
        ("session_info.json", lambda path: path.write_text('{"steps'), ValueError),
        ("session_info.json", lambda path: path.write_text("[1]"), ValueError),
        ("dataloader.bin", Path.unlink, FileNotFoundError),
        ("model", shutil.rmtree, FileNotFoundError),
        ("", shutil.rmtree, FileNotFoundError),
    ],
)
def test_a_bad_file_is_named_and_nothing_changes(session, tmp_path, name, spoil, error):
    session.save_checkpoint(tmp_path / "step")
    spoil(tmp_path / "step" / name)
    set_all(session, 2)
    with pytest.raises(error, match=name or "step"):
        session.load_checkpoint(tmp_path / "step", "none")
    assert get_all(session) == {2}


def test_paths_are_literal_and_archives_may_be_compressed(session, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    session.save_checkpoint("~/runs/[1]*")
    np.savez_compressed(tmp_path / "runs/[1]*/model/a.npz", a=np.ones(2, ">f4"))
    assert loaded(session, "~/runs/[1]*") == {1}


def test_what_cannot_be_saved_is_refused_before_a_file_is_touched(session, tmp_path):
    session.session_state["seen"] = {1}
    with pytest.raises(TypeError, match="`session_state` holds {1}"):
        session.save_checkpoint(tmp_path / "new")
    session.session_state = {}
    session.state = SimpleNamespace(to_dict=lambda: {"../a": None})
    with pytest.raises(ValueError, match="'../a'"):
        session.save_checkpoint(tmp_path / "new")
    assert tree(tmp_path) == {}


def before_each_change(monkeypatch, hook):
    """Call `hook` before each step that moves, links or deletes a file, except its own steps."""
    busy = []

    def hooked(function):
        def step(*args, **kwargs):
            if not busy:
                busy.append(True)
                try:
                    hook()
                finally:
                    busy.clear()
            return function(*args, **kwargs)

        return step

    for name in ("rename", "replace", "link", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, hooked(getattr(os, name)))


def content(session, path):
    """Return the numbers in the checkpoint at `path`, or None if there is none."""
    try:
        return loaded(session, path)
    except FileNotFoundError as error:
        assert "holds no checkpoint" in str(error) or not path.exists()
        return None


@pytest.mark.parametrize("has_links", [True, False])
def test_a_save_that_is_killed_at_any_step_leaves_a_whole_checkpoint(session, tmp_path, has_links):
    folder, left = tmp_path / "folder", []
    folder.mkdir()

    def no_links(*args):
        raise PermissionError

    def keep_what_a_kill_would_leave():
        left.append(shutil.copytree(folder, tmp_path / str(len(left))))

    for n in (1, 2):
        set_all(session, n)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "link", os.link if has_links else no_links)
            before_each_change(patch, keep_what_a_kill_would_leave)
            session.save_checkpoint(folder)

    contents = [content(session, path) for path in left]
    assert [found for found, _ in itertools.groupby(contents)] == [None, {1}, {2}]
    for path in left[::3]:
        set_all(session, 3)
        session.save_checkpoint(path)
        assert (tree(path).keys(), loaded(session, path)) == (tree(folder).keys(), {3})


@pytest.mark.parametrize("has_notes", [False, True])
def test_a_kill_leaves_each_folder_of_a_series_whole_or_gone(session, tmp_path, has_notes):
    run, left, session.max_checkpoints = tmp_path / "run", [], 1
    session.save_checkpoint(run / "step_1")
    if has_notes:
        (run / "step_1/model/notes.txt").write_text("mine")
    set_all(session, 2)
    with pytest.MonkeyPatch.context() as patch:
        before_each_change(
            patch, lambda: left.append(shutil.copytree(run, tmp_path / str(len(left))))
        )
        session.save_checkpoint(run / "step_2")
    contents = [[content(session, path / f"step_{n}") for n in (1, 2)] for path in left]
    assert [found for found, _ in itertools.groupby(contents)] == [
        [{1}, None],
        [{1}, {2}],
        [None, {2}],
    ]
    for path, (old, new) in zip(left, contents, strict=True):
        assert (path / "step_1").exists() == bool(old or has_notes)
        assert (path / "step_2").exists() == bool(new)
    assert set(tree(run / "step_1")) == ({"model", "model/notes.txt"} if has_notes else set())


def test_a_save_that_fails_while_it_writes_changes_nothing(session, tmp_path):
    session.save_checkpoint(tmp_path / "old")
    before, session.dataloader.save = tree(tmp_path), lambda path: 1 / 0
    set_all(session, 2)
    for name in ("old", "new"):
        with pytest.raises(ZeroDivisionError):
            session.save_checkpoint(tmp_path / name)
    assert tree(tmp_path) == before


def test_archives_that_are_the_users_outlive_every_save(session, tmp_path):
    (tmp_path / "model").mkdir()
    np.savez(tmp_path / "model/words.npz", words=[1])
    np.ones(2).tofile(tmp_path / "model/raw.npy")
    mine = tree(tmp_path)
    for _ in range(2):
        session.save_checkpoint(tmp_path)
    assert mine.items() < tree(tmp_path).items()


def test_rotation_stays_within_a_series(session, tmp_path):
    session.max_checkpoints = 1
    for name in ("best", "step_9", "last", "other/step_9", "step_10", "last"):
        session.save_checkpoint(tmp_path / name)
    kept = sorted(str(p.parent.relative_to(tmp_path)) for p in tmp_path.rglob("model"))
    assert kept == ["best", "last", "other/step_9", "step_10"]


def test_saving_over_a_checkpoint_removes_its_files_and_no_others(session, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "folder")
    for name in ("notes.txt", "model/notes.txt"):
        (folder / name).write_text("mine")
    np.save(folder / "model/mine.npy", [1])
    session.state, session.dataloader.save = NamedTensors(), lambda path: None
    session.save_checkpoint(folder)
    mine = {"notes.txt", "model/notes.txt", "model/mine.npy"}
    assert set(tree(folder)) == {"model", "session_info.json", *mine}


def test_only_the_newest_are_kept_and_only_our_files_are_deleted(tmp_path, monkeypatch, caplog):
    session = counters(keep=2)
    monkeypatch.chdir(tmp_path)

    def save(*names):
        for name in names:
            session.save_checkpoint(tmp_path / name)
        return sorted(str(p.parent.parent.relative_to(tmp_path)) for p in tmp_path.rglob("a.npz"))

    session.save_checkpoint("1")
    monkeypatch.chdir(FIXTURE)
    assert save("2", "1", "1/inner", "3") == ["1", "1/inner", "3"]
    assert not (tmp_path / "2").exists()
    (tmp_path / "1/session_info.json").write_text('{"steps": 1000}')
    (tmp_path / "3").rename(tmp_path / "archive")
    (tmp_path / "3").symlink_to("archive")
    assert save("4", "5") == ["1/inner", "4", "5", "archive"]
    assert sorted(os.listdir(tmp_path / "1")) == ["inner", "session_info.json"]
    shutil.rmtree(tmp_path / "1")

    monkeypatch.setattr(session.dataloader, "save", lambda path: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        save("6")
    assert save() == ["4", "5", "archive"]
    session.dataloader = Loader()
    (tmp_path / "4/notes.txt").touch()
    monkeypatch.setattr(Path, "rmdir", lambda path: os.rmdir(tmp_path))
    assert save("7") == ["5", "7", "archive"]
    assert "4 could not be deleted" in caplog.text


def test_memory_mapped_variables(tmp_path):
    initialise_memmap_dir_from_checkpoint(FIXTURE, tmp_path / "step/model")
    file = tmp_path / "step/model/net.table.npy"
    session = counters(table=np.memmap(file, np.float32, "r"), b=np.int32(0))
    with session:
        session.run()
        session.save_checkpoint(tmp_path / "step")
    assert np.load(file.with_name("table.npz"))["table"].tolist() == [1.5, 2.5]
    assert np.fromfile(file, np.float32).tolist() == [0.5, 1.5]

    with pytest.raises(ValueError, match="read-only.*skip_memmap"):
        session.load_checkpoint(tmp_path / "step")
    session.load_checkpoint(tmp_path / "step", "error", skip_memmap=True)
    assert session.get_tensor_data(session.state.b) == 1
    with pytest.raises(ValueError, match="net.table.npy has 8 bytes.*takes 12"):
        counters(table=np.zeros(3, np.float32)).load_checkpoint(FIXTURE, "none")


@pytest.mark.parametrize("first", ["mapped", "read again", "in memory", "unsigned"])
def test_a_memmap_dir_resumes_from_any_checkpoint(tmp_path, first):
    def session_in(folder, **options):
        ir = popxl.Ir()
        with ir.main_graph:
            factory = VariableFactory(lambda: np.zeros(3, np.float16), popxl.float16)
            w = factory.create_tensor("net.w", memmap_dir=folder, **options)
            w += 1
        return TaskSession([], [], NamedTensors(key=w), ir=ir)

    with session_in(None if first == "in memory" else tmp_path / "first") as session:
        session.run()
        session.save_checkpoint(tmp_path / "saved")
    if first == "unsigned":
        np.savez(tmp_path / "saved/model/key.npz", key=np.ones(3, np.float16))
    initialise_memmap_dir_from_checkpoint(tmp_path / "saved", tmp_path / "second")
    resumed = session_in(tmp_path / "second", read_only_if_exists=first == "read again")
    resumed.load_checkpoint(tmp_path / "saved", "error", skip_memmap=True)
    assert tree(tmp_path / "second") == {"net.w.npy": np.ones(3, np.float16).tobytes()}


def test_a_save_after_a_fault_has_the_devices_values_in_every_retrieval_mode(tmp_path, capfd):
    ir = popxl.Ir(2)
    with ir.main_graph, popxl.in_sequence():
        own = ir.replica_grouping(group_size=1)
        modes = "one_per_group", "all_replicas"
        state = {m: popxl.variable([0, 10], replica_grouping=own, retrieval_mode=m) for m in modes}
        for t in state.values():
            t += 1
        offset = popxl.h2d_stream((), popxl.int32)
        ops.remote_store(popxl.remote_buffer((), t.dtype), ops.host_load(offset), t)
    with TaskSession([offset], [], NamedTensors(**state), ir=ir) as session:
        session.save_checkpoint(tmp_path / "0")
        with pytest.raises(PopartRuntimeError):
            session.run({offset: np.int32([5, 5])})
        session.save_checkpoint(tmp_path / "1")
    assert "a fault may have partly updated" in capfd.readouterr().err
    for mode, n in itertools.product(modes, (0, 1)):  # The good one is not rotated out.
        assert np.load(tmp_path / f"{n}/model/{mode}.npz")[mode].tolist() == [n, 10 + n]


def test_only_the_sessions_own_variables_can_be_saved(session, tmp_path):
    with popxl.Ir().main_graph:
        strangers = {ValueError: popxl.variable(1), TypeError: popxl.constant(1)}
    for error, t in strangers.items():
        session.state = NamedTensors(stranger=t)
        with pytest.raises(error, match="'stranger'"):
            session.save_checkpoint(tmp_path)
    assert not os.listdir(tmp_path)


def test_wandb_gets_checkpoints_and_histograms(session, tmp_path, monkeypatch):
    logged = []

    def artifact(name, type):
        stored = tmp_path / type / name
        return SimpleNamespace(
            add_dir=lambda folder: shutil.copytree(folder, stored), download=lambda: str(stored)
        )

    wandb = SimpleNamespace(
        Artifact=artifact,
        use_artifact=artifact,
        log_artifact=logged.append,
        Histogram=lambda values: (values.dtype, values.tolist()),
        log=lambda entries, step: logged.append((step, entries)),
    )
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    session.save_checkpoint("wandb://best")
    assert loaded(session, "wandb://best") == {1}
    assert zipfile.is_zipfile(Path(logged.pop().download(), "model/a.npz"))
    assert os.listdir(tmp_path) == ["checkpoints"]

    session.write_variable_data(session.state.a, np.float32([np.nan, 4]))
    session.wandb_variable_histograms(9)
    assert logged == [
        (9, {"net.a:histogram": (np.float32, [4]), "net.a:not_finite": 1}),
        (9, {"net.b:histogram": (np.float32, [1]), "net.b:not_finite": 0}),
    ]


ON_TWO_INSTANCES = """
import sys
import numpy as np
import popxl
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.task_session import TaskSession

ir = popxl.Ir("popdist")
with ir.main_graph:
    w = popxl.variable(np.int32([10, 20]), replica_grouping=ir.replica_grouping(group_size=1))
    w += 1
with TaskSession([], [], NamedTensors(w=w), ir=ir) as session:
    session.run()
    session.save_checkpoint(sys.argv[1])
    session.run()
    session.load_checkpoint(sys.argv[1], "error")
    session.run()
    try:
        session.save_checkpoint(sys.argv[1] + "/session_info.json")
    except OSError:
        print("refused, with", session.get_tensor_data(w))
"""


@pytest.mark.long
def test_instances_save_and_fail_together(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(ON_TWO_INSTANCES)
    arguments = "--num-instances", 2, "--num-replicas", 2, sys.executable, script, tmp_path / "step"
    status, stdout, stderr = launch(*arguments)
    assert (status, stdout.count("refused, with [12 22]")) == (0, 2), stderr
    assert_array_equal(np.load(tmp_path / "step/model/w.npz")["w"], [11, 21])
