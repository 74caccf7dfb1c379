"""`utils`, `streams`, `ops.streams` and `debugging`."""

import copy
import logging
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import popxl
from popxl_addons import debugging, utils
from popxl_addons.ops.streams import host_load, host_store
from popxl_addons.streams import InputStreams, OutputStreams


def test_the_timer_logs_minutes_and_tells_an_active_wandb_run(caplog, monkeypatch):
    summary, clock = {}, iter([0, 90, 0, 6, 0, 6, 0])
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=SimpleNamespace(summary=summary)))
    monkeypatch.setattr(utils, "time", SimpleNamespace(monotonic=clock.__next__))
    caplog.set_level(logging.INFO)
    assert utils.timer("Load Data")(lambda: 7)() == 7
    with utils.timer(), utils.null_context():
        pass
    with utils.timer("Quiet", log_to_wandb=False):
        pass
    with pytest.raises(KeyError), utils.timer("Failing"):
        raise KeyError
    assert caplog.messages == [
        *("Starting Load Data", "Load Data duration: 1.50 mins", "Starting", "Duration: 0.10 mins"),
        *("Starting Quiet", "Quiet duration: 0.10 mins", "Starting Failing"),
    ]
    assert summary == {"load_data_mins": 1.5}


def test_an_ordered_dict_has_positions():
    items = utils.OrderedDict[str, int](b=1, a=2)
    assert (items.idx(0), items.idx(-1)) == (1, 2)
    assert (repr(items), repr(utils.OrderedDict())) == ("{\nb: 1,\na: 2,\n}", "{}")
    with pytest.raises(IndexError, match="position 2"):
        items.idx(2)


def test_a_weights_dict_checks_every_insertion():
    ir, data = popxl.Ir(2), np.ones((3, 2), np.float32).T
    with ir.main_graph:
        w = popxl.variable(data, name="w", replica_grouping=ir.replica_grouping(group_size=1))
    (graph_input,) = ir.create_graph(lambda x: None, w).inputs
    weights = utils.WeightsDict({w: data})
    weights.update(utils.WeightsDict([(graph_input, data)]))
    assert list({**weights}) == list(weights.dict) == [w, graph_input]
    for bad, message in [
        (data[0].astype(float), "'w' has dtype float32.*float64"),
        (data.tolist(), "'w' has dtype float32.*list"),
        (data[0], r"'w' has shape \(2, 3\).*\(3,\)"),
    ]:
        for insert in (utils.WeightsDict, weights.update):
            with pytest.raises(ValueError, match=message):
                insert({w: bad})
    del weights[graph_input]
    assert len(weights) == 1
    assert weights[w] is data


def test_the_small_helpers():
    assert utils.suffix_graph_name("f_subgraph(0)_grad_subgraph(12)", "bs") == "f_grad_bs"
    assert utils.duplicate_items(iter("abcbaa")) == ["a", "b"]
    assert utils.overrides(utils.OrderedDict, dict, "__repr__")
    assert not utils.overrides(InputStreams, utils.OrderedDict, "idx")


@pytest.mark.parametrize(
    ("collection", "kind"),
    [(InputStreams, popxl.HostToDeviceStream), (OutputStreams, popxl.DeviceToHostStream)],
)
def test_streams_are_found_by_name_and_by_position(collection, kind):
    with popxl.Ir().main_graph, popxl.name_scope("io"):
        streams = collection(words=((2,), popxl.int32), values=((), popxl.float16))
    words, values = streams
    assert (type(words), words.shape, values.dtype) == (kind, (2,), popxl.float16)
    assert streams.words is streams["words"] is streams[0] is streams[np.int64(-2)] is words
    assert streams[1:] == [values] == list(reversed(streams))[:1]
    assert dict(streams) == dict(copy.copy(streams).items()) == {"words": words, "values": values}
    assert list(streams.values()) == [words, values]
    assert "words" in streams
    assert list(collection.from_streams(iter(streams)).keys()) == ["io/words", "io/values"]
    assert len(collection.from_streams([])) == 0
    with pytest.raises(AttributeError, match="'labels'.*'words', 'values'"):
        streams.labels  # noqa: B018
    with pytest.raises(KeyError, match="'labels'.*'words', 'values'"):
        streams["labels"]
    with pytest.raises(IndexError):
        streams[2]


def test_streams_made_on_the_spot_and_printing_by_level(capfd):
    ir = popxl.Ir()
    with ir.main_graph as main:
        data, x_stream, x = host_load(np.array([1, 2]), popxl.float16, "x")
        before = main.listing()
        assert debugging.print_tensor(x, "hidden") is x
        debugging.print_text("hidden", level="TRACE")
        assert main.listing() == before
        debugging.print_text("only words", level="INFO")
        debugging.print_text("a scalar", popxl.constant(77), "WARN")
        y = debugging.print_tensor(x + x, title="doubled", level="INFO")
        y_stream = host_store(y)
        with pytest.raises(KeyError, match="'LOUD'"):
            debugging.print_tensor(x, level="LOUD")
    assert (x_stream.tensor_id, y_stream.tensor_id) == ("x_stream", f"{y.name}_stream")
    with popxl.Session(ir) as session:
        result = session.run({x_stream: data})[y_stream]
    np.testing.assert_array_equal(result, np.float16([2, 4]), strict=True)
    printed = "".join(capfd.readouterr())
    assert all(text in printed for text in ("only words", "a scalar", "77", "doubled"))


@pytest.mark.parametrize(("threshold", "prints"), [("DEBUG", True), ("verbose", False)])
def test_the_threshold_comes_from_the_environment(threshold, prints, monkeypatch, caplog):
    monkeypatch.setenv("MODEL_LOG_LEVEL", threshold)
    print_tensor = runpy.run_path(debugging.__file__)["print_tensor"]
    with popxl.Ir().main_graph:
        x = popxl.constant(1)
        assert (print_tensor(x) is not x) == prints
    assert ("'verbose'" in caplog.text) != prints
