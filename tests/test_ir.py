import functools
import gc
import typing
import weakref

import numpy as np
import pytest

import popxl
from popxl import Tensor, TensorByRef, ops
from tests.programs import load, run, store

SPEC = popxl.TensorSpec((2,), popxl.float32)
Reference = TensorByRef
References = list[TensorByRef]


def input_names(fn, *args, **kwargs):
    return [t.name for t in popxl.Ir().create_graph(fn, *args, **kwargs).inputs]


def test_identity():
    ir, other = popxl.Ir(), popxl.Ir()
    assert ir == ir.main_graph.ir != other
    assert len({ir, other, ir}) == 2
    assert repr(ir) == f"Ir[id={ir.id}]"
    with pytest.raises(TypeError):
        _ = ir == None  # noqa: E711


@pytest.mark.long
def test_a_graph_keeps_its_ir_alive_and_nothing_else_does():
    with popxl.Ir().main_graph as main, popxl.in_sequence():
        gc.collect()
        graph = main.ir.create_graph(lambda x: x * x, SPEC)
        popxl.transforms.autodiff(graph)
        store(ops.call(graph, popxl.variable([1.0, 2.0]))[0])
        main.register_op_created_hook(print)
    ir = weakref.ref(main.ir)
    del main, graph
    gc.collect()
    assert ir() is None


def test_the_replica_count_can_change_until_there_is_a_session():
    ir = popxl.Ir()
    assert (ir.replication_factor, ir.num_host_transfers) == (1, 1)
    with ir.main_graph:
        w = popxl.variable(3)
        stream = store(w)
    ir.replication_factor = 2
    assert ir.instance_replication_factor == w.replica_grouping.group_size == 2
    with popxl.Session(ir) as session:
        np.testing.assert_array_equal(session.run()[stream], [3, 3])
    with pytest.raises(RuntimeError, match="Session"):
        ir.replication_factor = 4
    with pytest.raises(RuntimeError, match="Session"):
        ir.options.replicatedGraphCount = 4
    assert ir.replication_factor == 2


@pytest.mark.parametrize("replication", [0, -1, 10**9, "all"])
def test_a_bad_replica_count(replication):
    with pytest.raises(ValueError, match="between 1 and"):
        popxl.Ir(replication)


def test_streams_count_once_used_and_until_a_session_drops_their_graph():
    ir = popxl.Ir()
    with ir.create_empty_graph("never called"):
        dropped, _ = load(np.ones(2))
    with ir.main_graph:
        popxl.d2h_stream((), popxl.int32)
        source, x = load(np.ones(2, "float32"))
        sink = store(x)
    assert (ir.get_all_h2d_streams(), ir.get_all_d2h_streams()) == ({source, dropped}, {sink})
    popxl.Session(ir)
    assert ir.get_all_h2d_streams() == {source}


def test_graphs_are_named_after_their_function_and_numbered():
    def outer():
        def inner():
            pass

        return inner

    class Layer(popxl.Module):
        def build(self):
            pass

    ir, here = popxl.Ir(), "test_graphs_are_named_after_their_function_and_numbered"
    graphs = [ir.create_graph(fn) for fn in (outer(), outer(), Layer(), Layer().build)]
    graphs += [ir.create_empty_graph(name) for name in (None, "", "mine")]
    bases = [f"{here}.{name}" for name in ("outer.inner", "outer.inner", "Layer", "Layer.build")]
    bases += ["graph", "graph", "mine"]
    assert [g.name for g in graphs] == [f"{base}_subgraph({n})" for n, base in enumerate(bases)]


def test_inputs_follow_the_signature_then_the_keywords_then_the_body():
    def fn(a, pair, *rest, b, default=SPEC, **named):
        assert type(pair) is list
        assert all(t in popxl.gcg() for t in (a, *pair, *rest, b, default, *named.values()))
        popxl.graph_input(**SPEC, name="own")

    names = input_names(fn, SPEC, (SPEC, SPEC), SPEC, z=SPEC, b=SPEC, y=SPEC)
    assert names == ["a", "pair_0", "pair_1", "rest_0", "b", "default", "z", "y", "own"]


@pytest.mark.parametrize(
    "value", [1, None, np.ones(2), {"x": SPEC, "n": 1}, {}, (), [1, 2], [[SPEC, 1]]]
)
def test_other_arguments_pass_unchanged(value):
    received = []
    assert input_names(lambda p: received.append(p), value) == []
    assert received[0] is value


def test_only_the_type_of_a_tensor_is_read():
    with popxl.Ir().main_graph:
        foreign = ops.init((2,), popxl.int8, meta_shape=(4,))
    graph = popxl.Ir().create_graph(lambda a, b: None, foreign, foreign)
    assert [t.spec for t in graph.inputs] == [foreign.spec] * 2


def test_a_wrapped_function_keeps_its_signature():
    @popxl.in_sequence()
    def fn(x, y):
        pass

    assert input_names(fn, SPEC, y=SPEC) == ["x", "y"]


@pytest.mark.parametrize(
    ("error", "fn", "args", "kwargs"),
    [
        (TypeError, functools.partial(print), (), {}),
        (TypeError, 3, (), {}),
        (ValueError, lambda x: x, (), {}),
        (ValueError, lambda x: x, (SPEC,), {"y": SPEC}),
        (TypeError, lambda p: None, ([SPEC, 1],), {}),
        (TypeError, lambda *p: None, (SPEC, 1), {}),
        (TypeError, lambda **p: None, (), {"a": SPEC, "b": 1}),
        (ValueError, lambda: 1, (), {}),
        (ValueError, lambda: np.array(1), (), {}),
        (ValueError, lambda x: (x, None), (SPEC,), {}),
        (ValueError, lambda: popxl.gmg().variables, (), {}),
        (NotImplementedError, popxl.Module(), (), {}),
    ],
)
def test_a_bad_function_leaves_the_ir_usable(error, fn, args, kwargs):
    ir = popxl.Ir()
    with ir.main_graph as main:
        popxl.variable(1)
        with pytest.raises(error):
            ir.create_graph(fn, *args, **kwargs)
        assert popxl.gcg() is main


@pytest.mark.parametrize("container", [tuple, list, iter])
def test_returned_tensors_follow_the_marked_outputs(container):
    def fn(a, b):
        popxl.graph_output(b)
        return container([a, a])

    graph = popxl.Ir().create_graph(fn, SPEC, SPEC)
    assert [t.name for t in graph.outputs] == ["b", "a", "a"]


def test_a_module_is_built_through_its_call_method_or_inline():
    class Scale(popxl.Module):
        def __init__(self):
            self.calls = 0

        def __call__(self, *args):
            self.calls += 1
            return super().__call__(*args)

        def build(self, x):
            self.factor = popxl.graph_input(**x.spec, name="factor")
            return x * self.factor

    module = Scale()
    graph = popxl.Ir().create_graph(module, SPEC)
    assert (list(graph.inputs_by_name), module.calls) == (["x", "factor"], 1)
    with graph:
        assert module(module.factor) in graph


def test_annotations_decide_what_is_passed_by_reference():
    cases = [
        (TensorByRef, [1]),
        ("popxl.TensorByRef", [1]),
        ("Reference", [1]),
        (TensorByRef | None, [1]),
        (Tensor, [0]),
        ("NotDefined[Tensor]", [0]),
        (typing.List[TensorByRef], [1, 1]),  # noqa: UP006
        (typing.Tuple[TensorByRef], [1, 1]),  # noqa: UP006
        (tuple[TensorByRef, ...], [1, 1]),
        (list["TensorByRef"], [1, 1]),
        ("list[popxl.TensorByRef] | None", [1, 1]),
        ("References", [1, 1]),
        (list[Tensor], [0, 0]),
        (tuple[Tensor, TensorByRef], [0, 1]),
        ("typing.Tuple[TensorByRef, popxl.Tensor]", [1, 0]),
    ]

    def bump(p):
        for t in p if isinstance(p, list) else [p]:
            t += 1

    def bump_all(*args: TensorByRef, **kwargs: TensorByRef):
        bump([*args, *kwargs.values()])

    def build():
        for annotation, expected in cases:
            bump.__annotations__ = {"p": annotation}
            counts = [popxl.variable(0) for _ in expected]
            argument = counts if len(counts) > 1 else counts[0]
            ops.call(popxl.gir().create_graph(bump, argument), *counts)
            yield from counts
        a, b = popxl.variable(0), popxl.variable(0)
        ops.call(popxl.gir().create_graph(bump_all, a, b=b), a, b)
        yield from (a, b)

    assert run(build) == [count for _, expected in cases for count in expected] + [1, 1]
