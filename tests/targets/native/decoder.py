"""A small program that takes each kind of table by address, and checks itself against NumPy."""

import numpy as np

import popxl
from popxl import ops
from tests.programs import load, store

LAYERS, WIDTH, CONTEXT = 2, 512, 256


class Decoder:
    """Each layer multiplies a row by its weights, notes that in its cache, and scores the cache.

    Each replica has weights of its own, and their results are added up.
    """

    def __init__(self, replicas=1, seed=0):
        self.ir, self._rng = popxl.Ir(replicas), np.random.default_rng(seed)
        self.weights = self._drawn(LAYERS, self.ir.replication_factor, WIDTH, WIDTH)
        self.cache = np.zeros((*self.weights.shape[:2], CONTEXT, WIDTH), np.float32)
        own, self._steps = self.ir.replica_grouping(group_size=1), 0

        def table_of(arrays):
            table = popxl.remote_buffer(arrays.shape[2:], popxl.float32, LAYERS)
            return table, [
                popxl.remote_variable(x.squeeze(), table, i, replica_grouping=own)
                for i, x in enumerate(arrays)
            ]

        def layer(i, total, x, position):
            row, cache = x @ ops.remote_load(weights, i), ops.remote_load(caches, i)
            ops.dynamic_update_(cache, position, row, [0], [1], False)
            ops.remote_store(caches, i, cache)
            return i + 1, total + ops.collectives.replicated_all_reduce(x @ cache.T)

        with self.ir.main_graph, popxl.in_sequence():
            (weights, _), (caches, self.variables) = table_of(self.weights), table_of(self.cache)
            self._streams, inputs = zip(
                load(self._drawn(1, WIDTH)), load(np.int32([0])), strict=True
            )
            operands = popxl.constant(0), popxl.constant(np.zeros((1, CONTEXT), "f")), *inputs
            _, self.total = ops.repeat(self.ir.create_graph(layer, *operands), LAYERS, *operands)
            self._sink = store(self.total)

    def _drawn(self, *shape):
        return self._rng.integers(-1, 2, shape).astype(np.float32)

    def inputs(self, session, x, position):
        return {
            stream: np.broadcast_to(data, session._full_input_shape(stream.shape))
            for stream, data in zip(self._streams, (x, np.int32(position)), strict=True)
        }

    def check(self, session, steps=2):
        for _ in range(steps):
            x, position, self._steps = self._drawn(WIDTH), self._steps % CONTEXT, self._steps + 1
            self.cache[:, :, position] = x @ self.weights
            for found in session.run(self.inputs(session, x, position))[self._sink].reshape(
                -1, CONTEXT
            ):
                np.testing.assert_array_equal(found, (self.cache @ x).sum((0, 1)))

    def check_caches(self, session):
        found = [*map(session.get_tensor_data, self.variables)]
        np.testing.assert_array_equal(found, self.cache.squeeze())
