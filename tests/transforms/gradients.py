"""Running gradient graphs, and checking them against finite differences."""

import numpy as np

import popxl
from popxl import ops
from tests.programs import run

VECTOR = popxl.TensorSpec((3,), popxl.float32)


def samples(count, shape=(3,)):
    """Return float64 arrays that are well away from zero."""
    return list(np.random.default_rng(0).uniform(0.5, 1.5, (count, *shape)))


def call(fn, *tensors):
    """Run `fn` as a graph of its own."""
    return ops.call(popxl.gir().create_graph(fn, *tensors), *tensors)


def backward(info, site, *grads):
    """Call a gradient graph in the usual way."""
    return ops.call(info.graph, *grads, inputs_dict=info.inputs_dict(site))


def gradients(fn, *arrays, required=None, **options):
    """Return the gradients of the sum of all outputs of `fn`, for the inputs at `required`."""

    def build(*tensors):
        graph = popxl.gir().create_graph(fn, *tensors)
        site = ops.call_with_info(graph, *tensors)
        ones = [np.ones(t.shape) for t in graph.outputs]
        wanted = None if required is None else [graph.inputs[i] for i in required]
        return backward(popxl.transforms.autodiff(graph, grads_required=wanted), site, *ones)

    return run(build, *arrays, **options)


def finite_differences(reference, arrays, i, step=1e-6):
    """Return the gradient of the sum of all outputs of a NumPy function, for `arrays[i]`."""

    def total(offset):
        return np.sum(reference(*arrays[:i], arrays[i] + offset, *arrays[i + 1 :]))

    offsets = np.eye(arrays[i].size).reshape(-1, *arrays[i].shape) * step
    return np.reshape([total(d) - total(-d) for d in offsets], arrays[i].shape) / (2 * step)


def check_gradients(fn, reference, *arrays, required=None):
    """Assert that `fn` has the gradients of the NumPy function `reference`."""
    found = gradients(fn, *arrays, required=required)
    for i, grad in zip(required or range(len(arrays)), found, strict=True):
        np.testing.assert_allclose(grad, finite_differences(reference, arrays, i), 1e-6, 1e-7)


def structure(ir):
    """Return all that differentiating could change in `ir`."""
    return [
        (body.name, [*body.values], [*body.outputs], [*body.sites], [n.outputs for n in body.nodes])
        for body in ir._program.bodies.values()
    ]
