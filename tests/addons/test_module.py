import functools
import gc
import inspect
import weakref

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons import Module
from popxl_addons.layers import Embedding
from popxl_addons.optimizers import AdamOptimizerStep
from tests.programs import run

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SPEC = popxl.TensorSpec(X.shape, popxl.float32)


class Scale(Module):
    def __init__(self, by=2.0, **kwargs):
        super().__init__(**kwargs)
        self.by = by

    def build(self, x):
        return x * self.add_variable_input("scale", lambda: np.full(x.shape, self.by, np.float32))


class Pair(Module):
    def __init__(self):
        super().__init__()
        self.late = Scale(5)
        self.unused = Scale()

    def build(self, x):
        x = x + self.add_variable_input("shift", lambda: np.ones((), np.float32))
        self.early = Scale(3)
        return self.late(self.early(x))


class Nest(Module):
    def __init__(self):
        super().__init__()
        self.pair = Pair()

    def build(self, x):
        factories, graph = Scale(7).create_graph(x)
        (x,) = graph.bind(self.add_variable_inputs("called.0", factories)).call(x)
        return self.pair(x)


def test_keys_names_and_values_are_the_same_in_every_graph_of_a_module():
    module = Nest()

    def build(x):
        for _ in range(2):
            factories, graph = module.create_graph(x)
            keys = ["pair.late.scale", "pair.shift", "pair.early.scale", "called.0.scale"]
            assert factories.keys_flat() == graph.args.keys_flat() == keys
            assert factories.pair.keys() == ["late", "unused", "shift", "early"]
            names = ["x", "scale", "pair/shift", "pair/early/scale", "pair/late/scale"]
            assert [t.name for t in graph.graph.inputs] == names
            assert graph.graph.name.startswith("Nest") and len(graph.graph.called_graphs) == 1
            yield from graph.bind(factories.init()).call(x)

    np.testing.assert_array_equal(run(lambda x: list(build(x)), X), [(X * 7 + 1) * 15] * 2)


def test_a_failed_build_leaves_nothing_behind(ir):
    class Fussy(Pair):
        def build(self, x, fail):
            y = super().build(x)
            assert not fail
            return y

    outer = Module()
    outer.fussy = Fussy()
    with pytest.raises(AssertionError):
        outer.fussy.create_graph(SPEC, True)
    _, graph = outer.fussy.create_graph(SPEC, False)
    assert [t.name for t in graph.args.tensors] == [
        "fussy/early/scale",
        "fussy/late/scale",
        "fussy/shift",
    ]


def test_a_child_can_be_inlined_and_then_built_as_a_graph(ir):
    class Both(Module):
        def __init__(self):
            super().__init__()
            self.child = Scale()

        def build(self, x):
            x = self.child(x)
            factories, graph = self.child.create_graph(x)
            return graph.bind(self.add_variable_inputs(0, factories)).call(x)

    assert Both().create_graph(SPEC)[0].keys_flat() == ["child.scale", "0.scale"]


def test_misuse_of_children_and_keys(ir):
    parent = Module()
    parent.child = Scale()
    with pytest.raises(ValueError, match="already exists"):
        parent.child = Scale()
    with pytest.raises(ValueError, match="own descendant"):
        parent.child.parent = parent
    with ir.create_empty_graph() as graph:
        x = popxl.graph_input(**SPEC)
        parent.child(x)
        with pytest.raises(ValueError, match="already exists"):
            parent.child(x)
        with pytest.raises(ValueError, match="not a valid key"):
            parent.add_variable_inputs(-1, addons.NamedVariableFactories())
    assert len(graph.inputs) == 2
    with pytest.raises(AttributeError, match="from_list"):
        iter(parent)
    with pytest.raises(ValueError, match="grad_inlining_error should be one of"):
        Module(grad_inlining_error="ignore")


def test_lists_of_modules_and_of_factories(ir):
    factory = addons.VariableFactory(lambda: X, name="w")

    class Listed(Module):
        def build(self, x):
            self.layers = Module.from_list([Scale(), Scale()])
            self.extra = Module.from_variable_factories([factory, factory])
            for layer in self.layers:
                x = layer(x)
            return x + self.extra[1]

    factories, _ = Listed().create_graph(SPEC)
    assert factories.keys_flat() == ["layers.0.scale", "layers.1.scale", "extra.0", "extra.1"]
    assert factories.extra[-1] is factory


def test_the_signature_of_build_stays_visible_without_the_base_constructor(ir):
    class Mixin:
        @popxl.in_sequence()
        def build(self, x: popxl.TensorByRef, by=1):
            return ops.add_(x, popxl.constant(by, x.dtype, "by"))

    class Bare(Mixin, Module):
        def __init__(self):
            self.config = 3

    module = Bare()
    module.set_name_scope("bare")
    graph = ir.create_graph(module, SPEC)
    assert graph._by_ref_inputs == {graph.inputs[0]}
    assert [t.name for t in graph.constants] == ["bare/by"]


def test_an_error_inside_a_layer_names_the_users_line(ir):
    line = inspect.currentframe().f_lineno + 1
    _, graph = AdamOptimizerStep().create_graph(SPEC, SPEC, lr=0.1)
    assert {node.origin[:2] for node in graph.graph._body.nodes} == {(__file__, line)}

    line = inspect.currentframe().f_lineno + 1
    factories, graph = Embedding(popxl.float32, 4, 4).create_graph(SPEC)
    graph.bind(factories.init()).call(X)
    with pytest.raises(popxl.errors.PopxlError, match=f"test_module.py:{line}"):
        popxl.Session(ir, "cpu")


def test_a_cached_module_builds_once_and_shares_its_factories(ir):
    module = Scale(cache=True)
    (factories, graph), (again, same) = module.create_graph(SPEC), module.create_graph(x=SPEC)
    assert same is not graph and same.graph is graph.graph and same.args is not graph.args
    assert again is not factories and again.scale is factories.scale
    assert module.create_graph(popxl.TensorSpec((2,), popxl.float32))[1].graph is not graph.graph


def test_the_graph_cache_compares_arguments_by_value(ir):
    create = functools.partial(addons.GraphCache().create_graph, lambda x, option: x)
    group, graph = ir.replica_grouping(), ir.create_empty_graph()
    options = [-1, -2, 1, 1.0, 0.0, -0.0, None, [1], {"a": 1}, {"b": 1}, group, graph]
    options += [addons.GraphWithNamedArgs(graph), addons.BoundGraph(graph)]
    graphs = [create(SPEC, option) for option in options]
    assert len(set(graphs)) == len(options)
    assert [create(popxl.constant(X), option=option) for option in options] == graphs
    with popxl.name_scope("scope"):
        assert create(SPEC, ir.replica_grouping()) is graphs[10]
    with popxl.ipu(1):
        assert create(SPEC, -1) is not graphs[0]
    with pytest.raises(TypeError, match="no hash"):
        create(SPEC, X)


def test_the_graph_cache_matches_modules_by_hash_and_keeps_no_ir_alive():
    class Hashed(Scale):
        def __hash__(self):
            return hash(self.by)

    cache, ir = addons.GraphCache(), popxl.Ir()
    with ir.main_graph:
        assert len({cache.create_graph(Hashed(by), SPEC) for by in (2, 2, 3)}) == 2
    alive = weakref.ref(ir)
    del ir
    gc.collect()
    assert alive() is None


def test_function_passes_on_only_what_became_inputs():
    @addons.function
    def combine(a, scale, *, others):
        return a * scale + others[0] - others[1]

    def build(x):
        results = [combine(x, 3, others=[x, x * x])[0], combine(others=(x, x), a=x, scale=3)[0]]
        assert len(popxl.gcg().called_graphs) == 1
        return results

    np.testing.assert_array_equal(run(build, X), [4 * X - X * X, 3 * X])


def test_binding_skips_keys_on_one_side_and_maps_inputs(ir):
    factories, graph = Pair().create_graph(SPEC)
    variables, x = factories.init(), popxl.constant(X)
    shift = variables.pop("shift")
    variables.insert("spare", x)
    bound = graph.bind(variables)
    with pytest.raises(ValueError, match="Not enough inputs"):
        bound.call(x)
    site = bound.bind({graph.args.shift: x}).call_with_info(x, args={graph.args.shift: shift})
    mapping = bound.subgraph_io_map(x, shift, outs=site.outputs)
    assert mapping == {t: site.graph_to_parent(t) for t in graph.graph.inputs + graph.graph.outputs}
    assert "late.scale = late/scale" in graph.print_schedule()
    assert not hasattr(graph, "grad_graph_info")
