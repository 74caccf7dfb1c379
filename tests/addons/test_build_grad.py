import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.errors import PopartError
from popxl_addons import Module
from tests.programs import run

X = np.float32([1, 2, 3])
SPEC = popxl.TensorSpec(X.shape, popxl.float32)


class Tenfold(Module):
    """`x * w`, with gradients ten times the true ones, so that their use shows."""

    def build(self, x):
        w = self.add_variable_input("w", lambda: 2 * X)
        self.aux["unread"] = y = x * w
        self.aux["x"], self.aux["w"], self.aux["factor"] = x, w, 10
        return y

    def build_grad(self, dy):
        dy = dy * self.aux["factor"]
        assert self.aux["w"] is self.aux["w"]
        self.var_grad["w"] = ops.cast(dy * self.aux["x"], popxl.float16)
        assert "w" in self.var_grad and "x" in self.aux
        return dy * self.aux["w"]


class Inner(Module):
    def build(self, x):
        (y,) = self.call_module(Tenfold())(x=x)
        return y


class Outer(Module):
    def __init__(self):
        super().__init__()
        self.inlined = Inner()

    def build(self, x):
        return self.call_module(Inner(), "called")(self.inlined(x))


def gradients(graph, gradient, variables, x):
    site = graph.bind(variables).call_with_info(x)
    return gradient.call(np.ones_like(X), args=gradient.grad_graph_info.inputs_dict(site))


def test_a_gradient_by_hand_is_used_through_inlining_and_nesting():
    def build(x):
        module = Outer()
        module.create_graph(x)
        factories, graph = module.create_graph(x)
        assert factories.keys_flat() == ["inlined.Tenfold.w", "called.Tenfold.w"]
        assert len(graph.called_graphs_grad_info) == 2
        return gradients(graph, addons.autodiff(graph), factories.init(), x)

    np.testing.assert_array_equal(run(build, X), [400 * X**2, 200 * X**2, 20 * X**2])


def test_the_info_describes_the_graph_and_existing_calls_follow():
    def build(x):
        factories, graph = Tenfold().create_graph(x)
        site = graph.bind(factories.init()).call_with_info(x)
        (x_in, w_in), (y,) = graph.graph.inputs, graph.graph.outputs
        gradient = graph.autodiff(grads_required=[w_in, x_in])
        info = gradient.grad_graph_info
        assert graph.graph.outputs == (y, y, x_in, w_in) and len(site.outputs) == 4
        assert [t.name for t in gradient.graph.inputs] == ["dy", "w", "x"]
        assert (info.inputs, info.outputs) == ((y, w_in, x_in), (x_in, w_in))
        return gradient.call(x, args=info.inputs_dict(site))

    dx, dw = run(build, X)
    np.testing.assert_array_equal([dx, dw], [20 * X**2, 10 * X**2])
    assert dw.dtype == np.float32


def test_choosing_the_method(ir):
    _, graph = Tenfold().create_graph(SPEC)
    assert graph.copy().autodiff(method="autodiff").graph.name.count("build_grad") == 0
    with pytest.raises(ValueError, match="method"):
        graph.autodiff(method="hand")
    assert "build_grad" in graph.autodiff().graph.name
    with pytest.raises(Exception, match="Autodiff has already been applied"):
        graph.autodiff()
    graph.autodiff(graph.graph.outputs[:1], force=True)
    with pytest.raises(Exception, match="`from_module` is specified"):
        Inner().create_graph(SPEC)[1].autodiff(method="build_grad")


def test_a_gradient_by_hand_cannot_be_lost_unnoticed(ir):
    x = popxl.constant(X)
    with pytest.raises(Exception, match="`build_grad` has been implemented"):
        ir.create_graph(Tenfold(), x)
    with pytest.warns(UserWarning, match="`build_grad` has been implemented"):
        ir.create_graph(Tenfold(grad_inlining_error="warning"), x)
    ir.create_graph(Tenfold(grad_inlining_error="none"), x)
    with pytest.raises(ValueError, match="You cannot use graph caching"):
        Tenfold(cache=True)

    class Unregistered(Module):
        def build(self, x):
            return self.call_module(Tenfold(), autodiff="none")(x)

    with pytest.raises(PopartError):
        Unregistered().create_graph(x)[1].autodiff()


def setting(key, value, *results):
    def build_grad(self, dy):
        self.var_grad[key] = value(dy)
        return [result(dy) for result in results]

    return build_grad


def same(dy):
    return dy


@pytest.mark.parametrize(
    ("build_grad", "error", "message"),
    [
        (lambda self, *dy: dy, TypeError, "fixed number of positional parameters"),
        (lambda self, dy, more: dy, ValueError, "do not match the signature"),
        (lambda self, dy: dy, Exception, "Not all variable gradients have been specified"),
        (lambda self, dy: self.aux["other"], KeyError, "stored no 'other'"),
        (setting("w", lambda dy: X), TypeError, "Not a tensor"),
        (setting("v", same), KeyError, "Not a variable"),
        (setting("w", ops.sum), ValueError, "meta-shape of Tensor does not match variable."),
        (setting("w", same, same, same), Exception, "Too many outputs in the grad graph"),
        (setting("w", same), Exception, "Not all forward graph inputs have been specified"),
        (setting("w", same, ops.sum), ValueError, "meta-shape of output Tensor at position 0"),
    ],
)
def test_a_faulty_build_grad_leaves_the_forward_graph_alone(ir, build_grad, error, message):
    module = type("Faulty", (Tenfold,), {"build_grad": build_grad})()
    _, graph = module.create_graph(SPEC)
    with pytest.raises(error, match=message):
        graph.autodiff()
    assert len(graph.graph.outputs) == 1 and not graph.autodiff_applied
    with pytest.raises(Exception, match=" within the `build_graph` method"):
        module.var_grad["w"]
    with pytest.raises(Exception, match="get items within the `build_graph`"):
        module.aux["x"]


def test_faulty_requests(ir):
    _, graph = Tenfold().create_graph(SPEC)
    (x, _), (y,) = graph.graph.inputs, graph.graph.outputs
    with pytest.raises(ValueError, match="`grads_provided` is not a output of `fwd_graph`"):
        graph.autodiff([x])
    with pytest.raises(ValueError, match="`grads_required` is not a input of `fwd_graph`"):
        graph.autodiff([y, y], [y])
    with pytest.raises(ValueError, match="more than once"):
        graph.autodiff([y], [x, x])
