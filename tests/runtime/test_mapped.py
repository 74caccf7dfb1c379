"""Variables that stay in files or take no memory, and what can go wrong with those files."""

import os
import resource
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import popxl
from popxl import ops
from popxl._base import memory_limits
from popxl_addons import NamedTensors, TaskSession
from tests.programs import PLACEMENTS, load, store
from tests.runtime.models import finish, mapped, start_python

pytestmark = [pytest.mark.on_a_cpu, pytest.mark.skipif(sys.platform != "linux", reason="/proc")]

SHAPE = 256, 300
W = np.random.default_rng(0).integers(-3, 4, SHAPE).astype(np.float32)


def scratch_files(folder):
    with open("/proc/self/maps") as lines:
        return [line for line in lines if f"{folder}/" in line and "(deleted)" in line]


def trainer(data, is_remote, replicas=1):
    """Return a program that outputs `x @ w`, then adds `x[0, 0]` to `w` and its root to a row."""
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        source, x = load(np.ones((1, SHAPE[0]), np.float32))
        if is_remote:
            table = popxl.remote_buffer(SHAPE, popxl.float32, 2)
            variable = popxl.remote_variable(data, table, 1, name="w")
        w = ops.remote_load(table, 1) if is_remote else (variable := popxl.variable(data, name="w"))
        sink = store(y := x @ w)
        w += x[0, 0]
        if is_remote:
            ops.remote_store(table, 1, w)
        store(ops.sqrt(x))

    def step(session, amount=1, method="run", *arguments):
        inputs = {source: np.full(session._full_input_shape(x.shape), amount, np.float32)}
        return getattr(session, method)(*arguments, inputs)

    return ir, variable, y, sink, step


@pytest.mark.parametrize("is_remote", [True, False])
@pytest.mark.parametrize(
    "placement", [None, *(pytest.param(p, marks=pytest.mark.long) for p in PLACEMENTS)]
)
def test_runs_write_a_scratch_file_and_only_a_download_the_users(
    tmp_path, monkeypatch, is_remote, placement
):
    monkeypatch.setenv("POPXL_SCRATCH_DIR", str(tmp_path))
    file = mapped(tmp_path / "w", W)
    ir, _, _, sink, step = trainer(file, is_remote, 4 if placement else 1)
    with popxl.Session(ir, "cpu", placement=placement) as session:
        step(session)
        assert scratch_files(tmp_path) and os.listdir(tmp_path) == ["w"]
        np.testing.assert_array_equal(file, W)
        session.weights_from_host()
        step(session, 2)
        assert (step(session)[sink] == (W + 2).sum(0)).all()
    np.testing.assert_array_equal(np.fromfile(tmp_path / "w", np.float32), W.ravel() + 3)
    assert not scratch_files(tmp_path)


def test_watch_profile_and_a_run_that_is_undone_leave_the_entries_as_they_were():
    ir, w, y, sink, step = trainer(W, is_remote=True)
    with popxl.Session(ir, "cpu", check_nans=True) as session:
        for done in range(3):
            np.testing.assert_array_equal(
                step(session, 1, "watch", y)[y][0][0][0], (W + done).sum(0)
            )
            with pytest.raises(Exception, match="has been undone"):
                step(session, -1)
            np.testing.assert_array_equal(step(session)[sink][0], (W + done).sum(0))
        step(session, 1, "profile")
    np.testing.assert_array_equal(session.get_tensor_data(w), W + 3)


def reader(*shapes, **options):
    ir = popxl.Ir(options.pop("replicas", 1))
    with ir.main_graph:
        grouping = ir.replica_grouping(group_size=1)
        weights = [
            popxl.variable(shape=s, name=f"w{i}", replica_grouping=grouping)
            for i, s in enumerate(shapes)
        ]
        sinks = [store(popxl.constant(np.ones((1, w.shape[0]), np.float32)) @ w) for w in weights]
    return popxl.Session(ir, "cpu", **options), weights, sinks


def test_a_declared_variable_is_zeros_until_it_is_written():
    session, (w, small), sinks = reader(SHAPE, (2, 3))
    assert (w.shape, w.dtype) == (SHAPE, popxl.float32)
    with session:
        assert not any(y.any() for y in session.run().values())
        session.write_variables_data({w: W, small: W[:2, :3]})
        found = session.run()
    np.testing.assert_array_equal(found[sinks[0]][0], W.sum(0))
    np.testing.assert_array_equal(found[sinks[1]][0], W[:2, :3].sum(0))
    with popxl.Ir().main_graph:
        for arguments in {}, {"data": W, "shape": SHAPE}:
            with pytest.raises(TypeError, match="either `data`, or a `shape`"):
                popxl.variable(**arguments)


def test_a_mapped_checkpoint_is_read_where_it_lies_and_never_written(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"w0": W[:2, :3].copy(), "w1": W, "w2": W.astype(np.float16)}, path)
    before, (session, weights, sinks) = path.read_bytes(), reader((2, 3), SHAPE, SHAPE)
    session.load_variables(path, mmap=True, convert=True)
    with session:
        np.testing.assert_array_equal(
            [session.run()[sink][0] for sink in sinks[1:]], [W.sum(0)] * 2
        )
        with path.open("r+b") as file:  # Only what was not copied can show this.
            file.seek(start := before.index(W.tobytes()))
            file.write((W + 1).tobytes())
        assert start % 64
        np.testing.assert_array_equal(session.run()[sinks[1]][0], (W + 1).sum(0))
        before = path.read_bytes()
        session.write_variable_data(weights[1], W * 2)
        np.testing.assert_array_equal(session.run()[sinks[1]][0], W.sum(0) * 2)
        session.save_variables(tmp_path / "saved")
    assert path.read_bytes() == before
    np.testing.assert_array_equal(safetensors.numpy.load_file(tmp_path / "saved")["w1"], W * 2)


def test_a_whole_is_mapped_for_replicas_that_split_its_first_axis(tmp_path):
    safetensors.numpy.save_file({"w0": np.concatenate([W, -W])}, tmp_path / "w")
    session, _, (sink,) = reader((2, *SHAPE), replicas=2)
    with session:
        session.load_variables(tmp_path / "w", mmap=True, split_axes={"w0": 0})
        np.testing.assert_array_equal(session.run()[sink][:, 0], [W.sum(0), -W.sum(0)])


def test_training_from_a_mapped_checkpoint_leaves_it_as_it_was(tmp_path):
    safetensors.numpy.save_file({"w": W}, tmp_path / "w")
    ir, w, _, _, step = trainer(W * 0, is_remote=True)
    with popxl.Session(ir, "cpu") as session:
        session.load_variables(tmp_path / "w", mmap=True)
        step(session)
    np.testing.assert_array_equal(session.get_tensor_data(w), W + 1)
    np.testing.assert_array_equal(safetensors.numpy.load_file(tmp_path / "w")["w"], W)


def test_a_file_that_is_cut_short_is_named(tmp_path):
    safetensors.numpy.save_file({"w0": W}, tmp_path / "checkpoint")
    session, (w,), _ = reader(SHAPE)
    session.load_variables(tmp_path / "checkpoint", mmap=True)
    with session:
        os.truncate(tmp_path / "checkpoint", 100)
        for attempt in session.run, session.weights_from_host, lambda: session.get_tensor_data(w):
            with pytest.raises(OSError, match="checkpoint is mapped up to .* cut to 100"):
                attempt()

    ir, _, _, _, step = trainer(file := mapped(tmp_path / "raw", W), is_remote=True)
    with popxl.Session(ir, "cpu") as session:
        step(session)
        os.truncate(tmp_path / "raw", 0)
        with pytest.raises(OSError, match="raw is mapped up to"):
            session.weights_to_host()
        os.truncate(tmp_path / "raw", W.nbytes)
    np.testing.assert_array_equal(file, W + 1)


def test_a_scratch_folder_that_is_missing_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_SCRATCH_DIR", str(tmp_path / "absent"))
    session = popxl.Session(trainer(mapped(tmp_path / "w", W), is_remote=True)[0], "cpu")
    with pytest.raises(OSError, match="absent cannot take .* Set POPXL_SCRATCH_DIR"), session:
        pass


@pytest.mark.long
def test_a_full_disk_is_named(tmp_path):
    script = """
import os, sys, numpy as np, popxl, pytest
from tests.runtime.test_mapped import SHAPE, trainer

small, roomy = sys.argv[1:]
ir, *_ = trainer(np.memmap(f"{roomy}/w", np.float32, "w+", shape=SHAPE), True)
os.environ["POPXL_SCRATCH_DIR"] = small
with pytest.raises(OSError, match="No space .*small cannot take"), popxl.Session(ir, "cpu"):
    pass
ir, *_ = trainer(np.memmap(f"{small}/w", np.float32, "w+", shape=SHAPE), True)
os.environ["POPXL_SCRATCH_DIR"] = roomy
with pytest.raises(OSError, match="disk is full.*small/w"), popxl.Session(ir, "cpu"):
    pass
"""
    (tmp_path / "small").mkdir()
    mount = 'mount -t tmpfs -o size=200k none "$0" && exec "$@"'
    alone = ["unshare", "-Urm", "sh", "-c", mount, tmp_path / "small"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*alone, "true"], capture_output=True).returncode
    ):
        pytest.skip("No file system can be mounted here.")
    command = [*alone, sys.executable, "-c", script, tmp_path / "small", tmp_path]
    subprocess.run(command, check=True, cwd=os.path.dirname(os.path.dirname(popxl.__file__)))


def test_a_program_that_cannot_fit_names_its_largest_buffers(monkeypatch):
    limit = memory_limits.Limit("its control group", 50e6, 0)
    monkeypatch.setattr(memory_limits, "limits", lambda: [limit])
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        w = popxl.variable(np.ones((2000, 5000), np.float32), name="big")
        cache = popxl.variable(shape=(5000, 5000), name="cache")
        cache += 1
        w += 1
        store(w * 2)
    with pytest.raises(
        MemoryError, match=r"(?s)needs 80 MB .* control group allows 50 MB.* 40 MB  variable 'big'"
    ):
        popxl.Session(ir, "cpu")


def test_a_remote_variable_can_be_declared_by_its_shape():
    ir = popxl.Ir()
    with ir.main_graph:
        buffer = popxl.remote_buffer((300, 300), popxl.float16)
        w = popxl.remote_variable(None, buffer, shape=(300, 300), dtype=popxl.float16)
        with pytest.raises(TypeError, match="either `data`, or a `shape`"):
            popxl.remote_variable(None, buffer)
        sink = store(ops.remote_load(buffer, 0))
    with popxl.Session(ir, "cpu") as session:
        assert not session.run()[sink].any()
        session.write_variable_data(w, np.ones((300, 300), np.float16))
        assert session.run()[sink].all()


def test_the_limits_are_this_hosts():
    host, *_ = memory_limits.limits()
    assert 0 < host.used < os.sysconf("SC_PHYS_PAGES") * resource.getpagesize() <= host.total


@pytest.mark.long
@pytest.mark.parametrize("kind", ["remote", "plain", "buffer"])
def test_training_works_on_three_times_the_memory_that_is_left(tmp_path, kind):
    script = """
import resource, sys, numpy as np, popxl
from popxl import ops
from tests.programs import store

folder, kind = sys.argv[1:]
layers, size = 48, 1536
ir = popxl.Ir()
with ir.main_graph, popxl.in_sequence():
    names = [f"{folder}/{i}" for i in range(layers * (kind != "buffer"))]
    files = [np.memmap(name, "f", "w+", shape=(size, size)) for name in names]
    x = popxl.constant(np.ones((4, size), "f"))
    def trained(w, x):
        y = x @ w
        w += x.T @ (y + 1) / 4096
        return y * 0 + 1
    if kind == "plain":
        for file in files:
            x = trained(last := popxl.variable(file), x)
    else:
        table = popxl.remote_buffer((size, size), popxl.float32, layers)
        for i, file in enumerate(files):
            popxl.remote_variable(file, table, i)
        def layer(i, x):
            y = trained(w := ops.remote_load(table, i), x)
            ops.remote_store(table, i, w)
            return i + 1, y
        arguments = popxl.constant(0), x
        ops.repeat(ir.create_graph(layer, *arguments), layers, *arguments)
        last = ops.remote_load(table, layers - 1)
    sink = store(last[5, 7])
popxl.Session(ir, "cpu")  # The compiler's threads and heap are not what is to be limited.
used = next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if "VmData" in line)
resource.setrlimit(resource.RLIMIT_DATA, (used + layers * size * size * 4 // 3,) * 2)
with popxl.Session(ir, "cpu") as session:
    results = [float(session.run()[sink]) * 1024 for _ in range(2)]
    print(results, {float(f[9, 9]) for f in files} <= {0})
print(all((file == 3.5 / 1024).all() for file in files))
"""
    process = start_python(script, tmp_path, kind, POPXL_SCRATCH_DIR=str(tmp_path))
    # In 1024ths, a step adds `y + 1` to each weight, and `y` is 0 and then 1536 / 1024.
    assert finish(process)[0] == "[1.0, 3.5] True\nTrue\n"


def counted(ir):
    with ir.main_graph:
        count = popxl.variable(0, name="count")
        count += 1
    return count


@pytest.mark.parametrize("mishap", ["cut checkpoint", "no scratch"])
def test_training_from_a_mapped_checkpoint_outlives(mishap, tmp_path, monkeypatch):
    ir, variable, _, _, step = trainer(np.zeros(SHAPE, np.float32), is_remote=True)
    safetensors.numpy.save_file({"w": W}, old := tmp_path / "old.safetensors")
    (session := popxl.Session(ir)).load_variables(old, mmap=True)
    with session:
        step(session, 2)
        if mishap == "cut checkpoint":
            os.truncate(old, 100)
        else:
            monkeypatch.setenv("POPXL_SCRATCH_DIR", str(tmp_path / "gone"))
        session.save_variables(new := tmp_path / "new.safetensors")
        step(session, 3)
    np.testing.assert_array_equal(safetensors.numpy.load_file(new)["w"], W + 2)
    np.testing.assert_array_equal(session.get_tensor_data(variable), W + 5)


def test_a_file_that_cannot_take_its_download_costs_no_other_variable(tmp_path):
    ir, _, _, _, step = trainer(mapped(tmp_path / "w", W), is_remote=False)
    count = counted(ir)
    with pytest.raises(OSError, match="has been cut"), popxl.Session(ir) as session:
        step(session)
        os.truncate(tmp_path / "w", 0)
    assert session.get_tensor_data(count) == 1


@pytest.mark.parametrize("kernels", ["1", "0"])
@pytest.mark.parametrize("writer", ["a write", "a download"])
def test_what_another_session_puts_in_a_file_changes_no_reader(
    writer, kernels, tmp_path, monkeypatch
):
    monkeypatch.setenv("POPXL_VENDOR_KERNELS", kernels)
    file = mapped(tmp_path / "w", W)
    with (ir := popxl.Ir()).main_graph:
        frozen = popxl.variable(file if writer == "a write" else np.memmap(file.filename, "f", "r"))
        sink = store(frozen.reshape(SHAPE)[-1])
    with popxl.Session(ir) as reader:
        if writer == "a write":
            popxl.Session(ir).write_variable_data(frozen, W + 1)
        else:
            other, _, _, _, step = trainer(file, is_remote=False)
            with popxl.Session(other) as session:
                step(session)
        np.testing.assert_array_equal(file, W + 1)
        np.testing.assert_array_equal(reader.run()[sink], W[-1])
        reader.weights_from_host()
        np.testing.assert_array_equal(reader.run()[sink], W[-1] + 1)


def test_a_mapped_checkpoint_holds_no_descriptor(tmp_path):
    ir, variable, *_ = trainer(np.zeros(SHAPE, np.float32), is_remote=True)
    safetensors.numpy.save_file({"w": W}, path := tmp_path / "w.safetensors")
    session, before = popxl.Session(ir), len(os.listdir("/proc/self/fd"))
    session.load_variables(path, mmap=True)
    assert len(os.listdir("/proc/self/fd")) <= before
    np.testing.assert_array_equal(session.get_tensor_data(variable), W)


def test_a_task_session_resumes_its_files_one_at_a_time(tmp_path):
    with (ir := popxl.Ir()).main_graph:
        files = {f"w{i}": mapped(tmp_path / f"w{i}", W + i) for i in range(16)}
        state = NamedTensors(**{name: popxl.variable(file) for name, file in files.items()})
    counted(ir)
    session = TaskSession([], [], state, ir=ir)
    session.save_checkpoint(tmp_path / "saved")
    files["w9"][...] = 0
    (tmp_path / "saved/session_info.json").unlink()  # Its reader reserves untouched pages.
    tracemalloc.start()
    session.load_checkpoint(tmp_path / "saved")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 6 * W.nbytes
    np.testing.assert_array_equal(files["w9"], W + 9)
