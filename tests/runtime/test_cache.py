"""The executable cache: what hits, what misses, and that no file can do harm."""

import os
import pickle
import signal
import stat
import tracemalloc
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.runtime.compile import cache_key, compiler, machine
from tests.programs import load, store
from tests.runtime.models import finish, start_python, summer

HIT, MISS = "Loading serialized PopART executable", "Starting compilation"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("POPART_LOG_LEVEL", "INFO")
    monkeypatch.setenv("POPART_LOG_FORMAT", "%L %v")
    return tmp_path / "cache"


@pytest.fixture
def attempt(capfd):
    """A function that makes and checks a Session, and returns whether it hit, and its warnings."""

    def attempt(start=0, **options):
        model = summer(np.full(2, start, "f"))
        vars(model.ir.options).update(options)
        with popxl.Session(model.ir) as session:
            assert model.step(session).tolist() == [start + 1] * 2
        log = capfd.readouterr().err
        assert log.count(HIT) + log.count(MISS) == 1
        return HIT in log, [line for line in log.splitlines() if line.startswith("W ")]

    return attempt


def test_other_variable_values_hit(attempt, folder):
    assert [attempt(start=1), attempt(start=5)] == [(False, []), (True, [])]
    (file,) = folder.iterdir()
    assert file.suffix == ".popef" and file.stem.isdecimal()
    file.rename(folder / "renamed")
    assert attempt() == (True, [])


def test_a_hit_reports_the_memory_that_compiling_found():
    ir = popxl.Ir()
    with ir.main_graph:
        x = load(np.ones((128, 128), "f"))[1]
        store(x @ x @ x)
    compiled, loaded = (popxl.Session(ir).report() for _ in range(2))
    assert loaded.cache_hit and not compiled.cache_hit
    assert loaded.temporary_bytes == compiled.temporary_bytes >= 128 * 128 * 4


@pytest.mark.parametrize("dtype", [popxl.int64, popxl.float64])
def test_a_hit_keeps_a_large_constant_of_64_bits(dtype):
    ir, large = popxl.Ir(), np.arange(1000) + 2**40
    with ir.main_graph:
        sink = store(popxl.variable(1, dtype) + popxl.constant(large, dtype))
    for is_a_hit in False, True:
        with popxl.Session(ir) as session:
            np.testing.assert_array_equal(session.run()[sink], large + 1)
            assert session.report().cache_hit == is_a_hit


def program(
    constant=1.0,
    op=ops.add,
    slope=0.0,
    stride=1,
    grouped=False,
    replicas=4,
    transfers=1,
    count=2,
    entries=2,
    dtype=popxl.float32,
    custom=1.0,
    **options,
):
    ir = popxl.Ir(replicas)
    ir.num_host_transfers = transfers
    vars(ir.options).update(options)
    with ir.main_graph, popxl.in_sequence():
        grouping = ir.replica_grouping(group_size=2) if grouped else None
        w = popxl.variable(np.ones((2, 3) if grouped else 3), dtype, replica_grouping=grouping)
        body = ir.create_graph(lambda x: op(x, popxl.constant([1, constant, 1], dtype)), w)
        (y,) = ops.repeat(body, count, w)
        y = popxl.custom_op(lambda x: x * custom)(ops.clip(y, min=slope))
        group = ir.replica_grouping(stride=stride, group_size=2)
        y = ops.collectives.replicated_all_reduce(y, group=group)
        ops.remote_store(popxl.remote_buffer((3,), dtype, entries), load(np.int32(0))[1], y)
    return ir


@pytest.mark.long
def test_every_kind_of_change_misses(folder):
    changes = [
        {},
        {"constant": 2.0},
        {"op": ops.sub},
        {"slope": -0.0},
        {"stride": 2},
        {"grouped": True},
        {"replicas": 2},
        {"transfers": 2},
        {"count": 3},
        {"entries": 3},
        {"dtype": popxl.float16},
        {"custom": 2.0},
        {"engineOptions": {"a": "b"}},
    ]
    for change in changes:
        popxl.Session(program(**change), placement="folded")
    popxl.Session(program(), placement="mixed")
    assert len(list(folder.iterdir())) == len(changes) + 1
    assert popxl.Session(program(), placement="folded").report().cache_hit


@pytest.mark.parametrize(
    "elsewhere",
    [
        mock.patch.object(jax, "__version__", "0.0.1"),
        mock.patch.object(machine, "_processor", lambda: "flags: another"),
        mock.patch.object(cache_key, "source_digest", lambda folder: b"another popxl"),
        mock.patch.dict(os.environ, XLA_FLAGS="--xla_cpu_enable_fast_min_max=false"),
        jax._src.config.optimization_level("O1"),
    ],
    ids=["jax", "cpu", "popxl", "flags", "effort"],
)
def test_a_file_from_another_setup_is_never_loaded(attempt, folder, elsewhere):
    attempt()
    (ours,) = folder.iterdir()
    with elsewhere, mock.patch.object(compiler, "machine_of", machine.machine_of.__wrapped__):
        assert attempt() == (False, [])
    (theirs,) = set(folder.iterdir()) - {ours}
    theirs.replace(ours)
    hit, (warning,) = attempt()
    assert not hit and "Cache file hash did not match the IR hash" in warning


def test_the_order_of_flags_and_those_for_dumps_do_not_count(attempt, monkeypatch, tmp_path):
    attempt()  # XLA reads its flags now, so those below reach only the key.
    on, off = (f"--xla_cpu_enable_fast_min_max={value}" for value in ("true", "false"))
    other = "--xla_cpu_enable_fast_math=false"
    (tmp_path / "flags").write_text(f"{other}\n{on}\n{off}\n")
    for flags, hit in [
        (f"{on} {off} {other}", False),
        (f" {other}  {on} --xla_dump_to='a b' {off} --xla_dump_hlo_as_text", True),
        (str(tmp_path / "flags"), True),
        (f"{off} {on} {other}", False),
    ]:
        monkeypatch.setenv("XLA_FLAGS", flags)
        assert attempt() == (hit, [])


@pytest.mark.long
def test_a_damaged_file_is_not_unpickled_and_is_replaced(attempt, folder):
    attempt()
    (file,) = folder.iterdir()
    good = file.read_bytes()

    def flipped(at):
        return good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :]

    cut = [b"", good[:20], good[:84], good[:-1]]
    flips = map(flipped, (0, 8, 12, 40, 50, 60, 84, len(good) // 2, len(good) - 1))
    with mock.patch.object(pickle, "loads", wraps=pickle.loads) as loads:
        for content in [*cut, *flips, good + b"\0", pickle.dumps("foreign" * 50)]:
            file.write_bytes(content)
            hit, warnings = attempt()
            assert not hit and len(warnings) <= 1
        assert loads.call_count == 0
        assert attempt() == (True, []) and loads.call_count == 1


def test_a_whole_file_that_does_not_load_is_compiled_again(attempt):
    with mock.patch.object(pickle, "dumps", lambda _: b"no pickle"):
        attempt()
    hit, (warning,) = attempt()
    assert not hit and "Could not load" in warning
    assert attempt() == (True, [])


def test_stray_files_are_not_read_through(attempt, folder):
    attempt()
    (file,) = folder.iterdir()
    os.mkfifo(folder / "pipe")
    (folder / "folder").mkdir()
    (folder / "dangling").symlink_to("nowhere")
    (folder / "huge").touch()
    for path in (folder / "huge", file):
        os.truncate(path, 1 << 33)  # It is sparse.
    tracemalloc.start()
    try:
        hit, (warning,) = attempt()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        (folder / "huge").unlink()
    assert not hit and "damaged" in warning and peak < 1 << 26


def test_an_unusable_folder_costs_one_warning(attempt, folder, tmp_path):
    attempt()
    (file,) = folder.iterdir()
    file.unlink()
    file.mkdir()
    (tmp_path / "file").touch()
    for path in (folder, tmp_path / "file", tmp_path / "file" / "below", "nul\0", "long" * 100):
        hit, warnings = attempt(cachePath=path)
        assert not hit and len(warnings) == 1
    assert list(folder.iterdir()) == [file]


def give_away(path):
    if os.geteuid() != 0:
        pytest.skip("Only root can change an owner.")
    os.chown(path, 12345, -1)


def link_from_elsewhere(path):
    path.symlink_to(path.rename(path.parent.with_name("elsewhere")))


def let_the_group_write(path):
    path.chmod(0o775)


def let_others_write(path):
    path.chmod(0o1757)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (let_the_group_write, "other users can write"),
        (let_others_write, "other users can write"),
        (give_away, "belongs to user 12345"),
        (link_from_elsewhere, "symbolic link"),
    ],
)
def test_a_file_that_others_control_is_not_unpickled_and_is_replaced(
    attempt, folder, spoil, reason
):
    attempt()
    spoil(*folder.iterdir())
    with mock.patch.object(pickle, "loads", wraps=pickle.loads) as loads:
        hit, (warning,) = attempt()
    assert not hit and not loads.called and reason in warning
    assert attempt() == (True, [])


@pytest.mark.parametrize("spoil", [let_the_group_write, let_others_write, give_away])
def test_a_folder_that_others_control_is_neither_read_nor_written(attempt, folder, tmp_path, spoil):
    (tmp_path / "link").symlink_to(folder)
    attempt()
    assert attempt(cachePath=tmp_path / "link") == (True, [])
    spoil(folder)
    with mock.patch.object(compiler, "pickle") as pickling:
        for path in (folder, tmp_path / "link"):
            hit, (warning,) = attempt(cachePath=path)
            assert not hit and f"Could not use {path}" in warning
    assert pickling.mock_calls == []


def test_a_folder_that_someone_makes_during_the_compilation_is_not_written(attempt, folder):
    def compile_meanwhile(*arguments, compile_as=compiler.compile_as):
        folder.mkdir()
        let_others_write(folder)
        return compile_as(*arguments)

    with mock.patch.object(compiler, "compile_as", compile_meanwhile):
        _, (warning,) = attempt()
    assert "other users can write" in warning and not any(folder.iterdir())


def test_what_root_has_cached_serves_any_user(attempt):
    if os.geteuid() != 0:
        pytest.skip("Only root can make files that root owns.")
    attempt()
    with mock.patch.object(os, "geteuid", lambda: 12345):
        assert attempt() == (True, [])


@pytest.mark.parametrize(("umask", "mode"), [(0, 0o755), (0o002, 0o755), (0o077, 0o700)])
def test_nobody_else_can_write_what_is_made_under_any_umask(attempt, folder, umask, mode):
    seen = []

    def note_modes(_):
        seen.extend(stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*")))

    before = os.umask(umask)
    try:
        with mock.patch.object(os, "fsync", note_modes):
            assert [attempt(), attempt()] == [(False, []), (True, [])]
    finally:
        os.umask(before)
    # First the draft in its own folder, and then the finished file.
    assert seen == [mode, mode, mode & 0o666, mode, mode & 0o666]


@pytest.mark.parametrize("library", ["cuda_driver", "cudnn"])
def test_a_gpu_with_another_driver_or_cudnn_is_another_machine(monkeypatch, library):
    plugin, client = mock.Mock(), SimpleNamespace(platform="gpu", platform_version="cuda 12090")
    monkeypatch.setattr(jax._src.lib, "cuda_versions", plugin)
    getattr(plugin, f"{library}_get_version").side_effect = [1, 1, 2, RuntimeError("not found")]
    first, same, *others = (machine.machine_of.__wrapped__(client) for _ in range(4))
    assert first == same and first not in others


CHANGING_CORES = """
import os, sys, popxl
from tests.runtime.models import summer

cpus, ir = sorted(os.sched_getaffinity(0)), summer().ir
os.sched_setaffinity(0, cpus[: int(sys.argv[1])])
ir.options.enableEngineCaching = False
popxl.Session(ir)
os.sched_setaffinity(0, cpus[: int(sys.argv[2])])
print(popxl.Session(summer().ir).report().cache_hit, end="")
"""


@pytest.mark.long
def test_the_cores_that_xla_started_with_count():
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("It needs two cores that can be taken away.")

    def hits(at_the_start, later, **variables):
        return finish(start_python(CHANGING_CORES, at_the_start, later, **variables))[0] == "True"

    assert [hits(1, 2), hits(2, 2), hits(1, 1), hits(2, 2, NPROC="3")] == [0, 0, 1, 0]


@pytest.mark.long
def test_the_flags_that_xla_has_read_count_even_if_they_are_unset_later(tmp_path):
    script = """
import os, popxl
from tests.runtime.models import summer

popxl.Session(summer(replicas=2).ir)
del os.environ["XLA_FLAGS"]
print(popxl.Session(summer().ir).report().cache_hit, end="")
"""
    flags = ["--xla_cpu_enable_fast_math", "", f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"]
    hits = [finish(start_python(script, XLA_FLAGS=each))[0] for each in flags]
    assert hits == ["False", "False", "True"]


def test_any_path_can_be_the_folder(attempt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for path, place in [("a b/[é]{0}*", "a b/[é]{0}*"), ("", "."), (Path("~/c"), "home/c")]:
        assert [attempt(cachePath=path), attempt(cachePath=path)] == [(False, []), (True, [])]
        assert len(list(Path(place).glob("*.popef"))) == 1


def test_a_program_that_prints_says_that_it_is_not_cached(folder, capfd):
    popxl.Session(summer(then=lambda amount: store(ops.print_tensor(amount))).ir)
    assert "W This program is not cached" in capfd.readouterr().err and not folder.exists()


TRAIN = """
import sys, jax, numpy as np, popxl
from popxl import ops
from tests.programs import load, store

def session():
    ir = popxl.Ir(2)
    with ir.main_graph, popxl.in_sequence():
        ws = [popxl.variable(np.full((2, 2), i, "f")) for i in (1, 2)]
        x, t = load(np.ones((1, 2), "f"))
        forward = ir.create_graph(lambda t, a, b: ops.sum(ops.relu(t @ a) @ b), t, *ws)
        site = ops.call_with_info(forward, t, *ws)
        grad = popxl.transforms.autodiff(forward)
        seed = popxl.constant(1.0)
        _, *dws = ops.call(grad.graph, seed, inputs_dict=grad.inputs_dict(site))
        for w, dw in zip(ws, dws):
            w += ops.collectives.replicated_all_reduce(dw)
    with popxl.Session(ir, placement="spread") as session:
        session.run({x: np.ones((2, 1, 2), "f")})
    print([session.get_tensor_data(w)[0, 0].item() for w in ws], flush=True)
"""
TRAINED = "[9.0, 6.0]\n"


@pytest.mark.long
def test_processes_fill_one_folder_at_once_and_the_next_neither_traces_nor_compiles(folder):
    # JAX's own cache is warm by the time that ours is filled.
    write = f"""{TRAIN}
import os
ours = os.environ.pop("POPXL_CACHE_DIR")
session()
os.environ["POPXL_CACHE_DIR"] = ours
sys.stdin.read()
session()
"""
    jax_cache = {
        "JAX_COMPILATION_CACHE_DIR": str(folder.parent / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    writers = [start_python(write, **jax_cache) for _ in range(2)]
    assert [writer.stdout.readline() for writer in writers] == [TRAINED] * 2
    for writer in writers:
        writer.stdin.close()
        writer.stdin = None
    for out, log in map(finish, writers):
        assert out == TRAINED and "\nW " not in log
    assert len(list(folder.iterdir())) == 1 and any((folder.parent / "jax").iterdir())

    read = f"""{TRAIN}
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: print(event))
session()
jax.jit(lambda: 0)()
"""
    out, log = finish(start_python(read))
    assert HIT in log and out.startswith(TRAINED) and "trace" in out and "compile" in out


@pytest.mark.long
def test_a_writer_that_runs_out_of_room_or_is_killed_leaves_no_entry(attempt, folder):
    script = """
import resource, signal, popxl
from tests.runtime.models import summer

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
model = summer()
with popxl.Session(model.ir) as session:
    print(model.step(session), flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
popxl.Session(summer().ir)
"""
    out, log = finish(start_python(script, PYTHONDONTWRITEBYTECODE="1"), -signal.SIGXFSZ)
    assert out == "[1. 1.]\n" and log.count("\nW ") == 1
    (left,) = folder.iterdir()
    assert attempt() == (False, []) and left.exists()

    for path in (*left.iterdir(), left):
        os.utime(path, (0, 0))
    attempt(engineOptions={"another": "entry"})
    assert [path.suffix for path in folder.iterdir()] == [".popef"] * 2
