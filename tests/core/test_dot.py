import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import popxl
from popxl import ops

AWKWARD = "a\"b'{c}|<d>&amp;\\N\\/../é\n];"


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("POPART_DOT_CHECKS", raising=False)
    monkeypatch.chdir(tmp_path)


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def small_ir(name="x"):
    ir = popxl.Ir()
    ir.create_empty_graph("no ops")
    with ir.create_empty_graph(name) as graph:
        x = popxl.graph_input((2,), popxl.float32, name, by_ref=True)
        popxl.graph_output(ops.add_(x.flatten_(), popxl.constant(1.0)))
    with ir.main_graph, popxl.in_sequence():
        w = popxl.variable([1.0, 2.0], name=name)
        ops.call(graph, w)
        ops.host_store(popxl.d2h_stream(w.shape, w.dtype, name), w)
        ops.remote_store(popxl.remote_buffer(w.shape, w.dtype), 0, w)
    return ir


def test_each_graph_with_ops_gets_a_file(tmp_path):
    ir = small_ir()
    popxl.transforms.autodiff(ir.create_graph(lambda x: -x, ir.main_graph.variables[0]))
    ir.dot_checkpoint("Start")
    assert {"Start_.dot", "Start_1.dot", "Start_2.dot"} < set(files(tmp_path))
    assert len(files(tmp_path)) == 4
    assert ir.options.dotChecks == {"ALL"}


def test_the_folder_is_created_and_kept_for_later_checkpoints_and_the_session(tmp_path):
    ir = small_ir()
    ir.dot_checkpoint("one", tmp_path / "a" / "b")
    ir.dot_checkpoint("two")
    popxl.Session(ir)
    names = [f"a/b/{check}_{k}.dot" for check in ("Final", "one", "two") for k in ("", "1")]
    assert files(tmp_path) == names


def test_a_session_alone_writes_nothing(tmp_path):
    popxl.Session(small_ir())
    assert files(tmp_path) == []


@pytest.mark.parametrize(
    ("variable", "option", "written"),
    [
        ("", set(), []),
        ("FOO:baz", set(), ["Foo"]),
        (None, {"BAR"}, ["bar"]),
        ("foo", {"Bar"}, ["Foo", "bar"]),
        ("all", set(), ["Foo", "bar"]),
    ],
)
def test_only_active_checkpoints_are_written(monkeypatch, tmp_path, variable, option, written):
    if variable is not None:
        monkeypatch.setenv("POPART_DOT_CHECKS", variable)
    ir = small_ir()
    ir.options.dotChecks = option
    ir.dot_checkpoint("Foo")
    ir.dot_checkpoint("bar")
    assert files(tmp_path) == [f"{check}_{k}.dot" for check in written for k in ("", "1")]


def test_a_tilde_in_the_folder_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    small_ir().dot_checkpoint("check", "~/dots")
    assert files(tmp_path) == ["home/dots/check_.dot", "home/dots/check_1.dot"]


def test_names_never_steer_a_path(tmp_path):
    small_ir("../up").dot_checkpoint("../a\\b\n", tmp_path / "inner")
    assert files(tmp_path) == ["inner/.._a_b__.dot", "inner/.._a_b__1.dot"]


def test_names_never_change_the_structure(tmp_path):
    def structure(name):
        small_ir(name).dot_checkpoint("check")
        text = (tmp_path / "check_.dot").read_text(encoding="utf-8")
        return re.findall(r'[<>"\n]', text)

    assert structure(AWKWARD) == structure("plain")


@pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")
def test_graphviz_draws_names_as_they_are(tmp_path):
    small_ir(AWKWARD).dot_checkpoint("check")
    texts = set()
    for file in files(tmp_path):
        drawn = subprocess.run(["dot", "-Tsvg", file], capture_output=True, check=True)
        assert drawn.stderr == b""
        texts |= {text.strip() for text in ElementTree.fromstring(drawn.stdout).itertext()}
    name = AWKWARD.replace("\n", "\\n")
    assert {name, f"{name}_subgraph(1)", "call", "0 writes", "view", "remote_buffer_1"} <= texts
