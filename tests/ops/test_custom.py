import collections
import functools
import gc
import os
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.ode import odeint

import popart
import popxl
from popxl import ops
from popxl.transforms import autodiff
from tests.programs import PLACEMENTS, run
from tests.transforms.gradients import VECTOR, check_gradients, gradients, samples
from tests.values.helpers import gradients_of

X = np.float32([-1, 3, 2])


@popxl.custom_op
def leaky(x, *, slope=0.5):
    """A leaky ReLU."""
    return jnp.where(x > 0, x, slope * x)


def with_backward(factor):
    @jax.custom_vjp
    def straight(x):
        return x

    straight.defvjp(lambda x: (x, None), lambda _, grad: (grad * factor,))
    return straight


def ops_of(fn, differentiate=False):
    """Return the custom ops that `fn` adds, or those of its gradient."""
    graph = popxl.Ir().create_graph(lambda x: fn(x), VECTOR)
    return [node.op for node in (autodiff(graph).graph if differentiate else graph)._body.nodes]


def test_keywords_are_static_and_results_keep_their_structure():
    several = popxl.custom_op(lambda x, y, *, axes: [x.sum(tuple(axes)), x.argmax(), x > y])

    def build(x):
        total, index, mask = several(x, leaky(x, slope=2), axes=[0])
        assert [t.dtype for t in (total, index, mask)] == [popxl.float32, popxl.int32, popxl.bool]
        return total, index, mask, leaky(x), *popxl.custom_op(lambda: (jnp.arange(2),))()

    expected = [4, 1, [True, False, False], [-0.5, 3, 2], [0, 1]]
    assert [result.tolist() for result in run(build, X)] == expected
    assert (leaky.__name__, leaky.__doc__) == ("leaky", "A leaky ReLU.")


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "index"), [(np.float32, np.int32), (np.float64, np.int64)])
def test_jax_is_in_64_bit_mode_only_if_an_operand_is(dtype, index):
    def fn(x):
        y = jax.lax.fori_loop(0, 2, lambda i, y: y * 1.1 + i, jnp.cumsum(jnp.sort(x)))
        y += jax.random.uniform(jax.random.key(0), x.shape) + jnp.linalg.norm(jnp.outer(x, x), 2)
        return y + jnp.ones(3), jnp.argsort(x), jnp.argmax(x) // 2

    found = run(popxl.custom_op(fn), X.astype(dtype))

    with jax.enable_x64(dtype is np.float64):
        expected = jax.jit(fn)(X.astype(dtype))
    assert [result.dtype for result in found] == [dtype, index, index]
    for result, value in zip(found, expected, strict=True):
        np.testing.assert_allclose(result, value, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.long
def test_an_op_can_be_a_graph_function_and_keeps_its_defaults():
    seed = jax.random.key(1)
    op = popxl.custom_op(lambda x, key=seed: x * jax.random.normal(key, x.shape))
    np.testing.assert_allclose(gradients(op, X)[0], jax.random.normal(seed, X.shape), rtol=1e-6)


def test_a_closure_is_read_when_the_op_is_added():
    table, scale, settings = np.ones(3, np.float32), np.ones((), np.float32), {"shift": 0}
    op = popxl.custom_op(lambda x: x * table * scale + settings["shift"])

    def build(x):
        results = [op(x)]
        for change in (
            lambda: table.fill(2),
            lambda: scale.fill(3),
            lambda: settings.update(shift=1),
        ):
            change()
            results.append(op(x))
        return results

    np.testing.assert_array_equal(run(build, X), [X, 2 * X, 6 * X, 6 * X + 1])


def test_functions_that_jax_has_traced_before_read_their_closures_again():
    settings = {"factor": 1.0}

    def scale(x):
        return x * np.full(3, settings["factor"], np.float32)

    def step(x, _):
        return scale(x), None

    uses = [
        lambda x: jax.lax.scan(step, x, length=1)[0],
        lambda x: jax.lax.cond(x[0] == x[0], scale, jnp.negative, x),
        jax.checkpoint(scale),
        jax.jit(scale),
    ]
    custom_ops = list(map(popxl.custom_op, uses))

    def build(x):
        before = [op(x) for op in custom_ops]
        settings["factor"] = 2.0
        return before + [op(x) for op in custom_ops]

    np.testing.assert_array_equal(run(build, X), [X] * 4 + [2 * X] * 4)


def test_gradients_with_several_operands_and_results():
    def fn(np, x, indices, w):
        return np.argmax(x), np.sin(x[indices] * w), np.sqrt(x - x), x * w

    def build(x, w):
        op = popxl.custom_op(functools.partial(fn, jnp))
        _, y, _, z = op(x, popxl.constant([2, 0, 0]), w)
        return y, z

    check_gradients(build, lambda x, w: fn(np, x, [2, 0, 0], w)[1::2], *samples(2))


def halving(x):
    return lax.scan(lambda factor, item: (factor * 0.5, factor * item), 1.0, x)[1]


def doubled_until_ten(x):
    return x * lax.while_loop(lambda n: n < 10, lambda n: n * 2, 1.0)


def counted(x):
    count, total = lax.fori_loop(0, 3, lambda i, c: (c[0] + 1, c[1] + x[i]), (0, 0.0))
    return x * total / count


def chosen(x):
    return x * lax.cond(x[0] > 0, lambda: 2.0, lambda: 3.0) + lax.switch(1, [lambda: 1, lambda: 5])


def decayed(x):
    return odeint(lambda y, t, rate: -rate * y, x, jnp.array([0.0, 1.0]), x[1] / 3)[1]


def through_a_ref(x):
    total = jax.new_ref(jnp.zeros_like(x))

    def add(i, _):
        total[i] = x[i] * x[i] + total[i - 1]

    lax.fori_loop(0, 3, add, None)
    factor = jax.new_ref(1.0)
    lax.cond(x[0] > 0, lambda: factor.__setitem__(..., 7.0), lambda: None)
    return total[...] * factor[...]


def solved(x):
    matrix = jnp.eye(3) * 9 + jnp.outer(x, x)
    return jax.scipy.sparse.linalg.cg(lambda y: matrix @ y, x)[0] + jnp.linalg.solve(matrix, x)


def sampled(x):
    def step(key, item):
        key, used = jax.random.split(key)
        return key, item + jax.random.normal(used)

    return lax.scan(step, jax.random.key(0), x)[1]


def with_arranged_keys(x):
    keys = jax.random.split(jax.random.key(1), (256, 256))
    at = jnp.argmax(x)
    keys = keys.T.at[at].set(keys[3])[::-1]
    keys = jnp.where(at > 0, jnp.concatenate([keys[5:], keys[:5]]), keys)
    picked = lax.dynamic_slice_in_dim(keys, at, 2)[1, jnp.arange(x.size) * 7]
    return x * jax.vmap(jax.random.uniform)(picked).reshape(x.shape)


@pytest.mark.parametrize(
    "fn",
    [halving, doubled_until_ten, counted, chosen, decayed, solved, sampled, with_arranged_keys],
)
@pytest.mark.parametrize("placement", ["folded", pytest.param("spread", marks=pytest.mark.long)])
def test_ordinary_jax_code_gives_what_jax_gives(fn, placement):
    def build(x):
        return popxl.custom_op(fn)(x), *gradients_of(lambda x: popxl.custom_op(fn)(x), x)

    x = np.stack([X, np.abs(X)])
    y, grad = run(build, x, replicas=2, placement=placement)
    for i in range(2):
        np.testing.assert_allclose(y[i], jax.jit(fn)(x[i]), rtol=1e-5, atol=1e-6)
        expected = jax.jit(jax.grad(lambda x: fn(x).sum()))(x[i])
        np.testing.assert_allclose(grad[i], expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("placement", ["folded", "spread"])
def test_refs_may_be_written_in_loops_and_branches(placement):
    x = np.stack([X, np.abs(X)])
    found = run(popxl.custom_op(through_a_ref), x, replicas=2, placement=placement)
    np.testing.assert_array_equal(found, np.cumsum(x * x, 1) * [[1], [7]])


def test_arguments_and_results_may_be_pytrees():
    @popxl.custom_op
    def layer(variables, x):
        dense = variables["params"]["dense"]
        y = variables["activation"](x * dense.kernel + dense.bias) * variables["gain"]
        return y, {"mean": y.mean(), "nothing": None}

    Dense = collections.namedtuple("Dense", "kernel bias")

    def apply(kernel, bias, x):
        variables = {"params": {"dense": Dense(kernel, bias)}, "activation": jnp.tanh, "gain": 2}
        y, statistics = layer(variables, x)
        assert statistics["nothing"] is None
        return y, statistics["mean"]

    def expected(kernel, bias, x):
        return 2 * np.tanh(x * kernel + bias)

    np.testing.assert_allclose(run(apply, X, -X, X)[0], expected(X, -X, X), rtol=1e-6)
    check_gradients(lambda *ts: apply(*ts)[0], expected, *samples(3))


def test_custom_derivatives_are_honoured():
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda xs, dxs: (jnp.round(*xs), 5 * dxs[0]))
    op = popxl.custom_op(lambda x: rounded(with_backward(3)(x)))
    np.testing.assert_array_equal(gradients(op, X)[0], [15, 15, 15])


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_in_a_loop_in_a_subgraph_on_replicas(placement):
    def fn(x):
        return ops.repeat(popxl.gir().create_graph(lambda a: leaky(a) * a, x), 2, x)

    x = np.float32([[-2, 1], [2, -1], [3, -4], [1, 1]])
    (grad,) = gradients(fn, x, replicas=4, placement=placement)
    np.testing.assert_allclose(grad, np.where(x > 0, 4 * x**3, x**3))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_host_function_sees_one_replica_at_a_time(placement):
    op = popxl.custom_op(lambda x: jax.pure_callback(lambda a: np.cumsum(a), x, x))
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    np.testing.assert_array_equal(run(op, x, replicas=4, placement=placement), x.cumsum(1))


def test_callbacks_are_not_cached_and_not_repeated_by_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    seen = []

    @popxl.custom_op
    @jax.jit
    def watched(x):
        jax.debug.callback(lambda value: seen.append(float(value)), x)
        return x * x

    def build(x):
        graph = popxl.gir().create_graph(
            lambda a: ops.repeat(popxl.gir().create_graph(watched, a), 2, a), x
        )
        info, site = autodiff(graph), ops.call_with_info(graph, x)
        return *site.outputs, *ops.call(info.graph, 1, inputs_dict=info.inputs_dict(site))

    assert run(build, np.float32(2)) == [16, 32]
    assert sorted(seen) == [2, 4]
    assert not list(tmp_path.glob("*.popef"))


def test_the_cache_key_covers_what_is_computed():
    def key(fn, differentiate=False):
        return repr(ops_of(popxl.custom_op(fn), differentiate))

    def lookups(changed):
        table = np.zeros(5000, np.float32)
        table[2500] = changed
        inner = jax.jit(lambda x: x[:, None] * table)
        return [
            lambda x: x[:, None] * table,
            inner,
            lambda x: jax.lax.cond(x[0] > 0, inner, lambda y: -inner(y), x),
        ]

    assert key(lambda x: x * 2) == key(lambda y: y * 2) != key(lambda x: x * 3)
    for a, same, other in zip(lookups(1), lookups(1), lookups(2), strict=True):
        assert key(a) == key(same) != key(other)
    assert key(with_backward(1)) == key(with_backward(2))
    assert key(with_backward(1), True) != key(with_backward(2), True) == key(with_backward(2), True)


def test_equal_uses_share_an_op_that_does_not_outlive_them():
    first, second, other = ops_of(lambda x: (leaky(x), leaky(x), leaky(x, slope=0.25)))
    assert first is second is not other

    used = [weakref.ref(op) for op in [first, *ops_of(leaky, differentiate=True)[:1]]]
    del first, second
    gc.collect()
    assert [op() for op in used] == [None, None]


CHOLESKY = """
import jax.numpy as jnp, numpy as np, popxl
from tests.programs import run
table = np.arange(5000, dtype=np.float32)
op = popxl.custom_op(lambda x: jnp.linalg.cholesky(x) * jnp.asarray(table)[x[0, 1].astype(int)])
print(run(op, np.float32([[4, 2], [2, 10]])).tolist())
"""


@pytest.mark.long
def test_a_lapack_op_runs_from_the_cache_in_a_new_process(tmp_path):
    # This process has other XLA flags, and so other keys, if a test started JAX before popxl did.
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "POPXL_CACHE_DIR": str(tmp_path),
    }

    def printed():
        return subprocess.check_output([sys.executable, "-c", CHOLESKY], env=environment, text=True)

    first = printed()
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.popef")}

    assert first == printed() == "[[4.0, 0.0], [2.0, 6.0]]\n"
    assert len(stored) == 1
    assert stored == {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.popef")}


def misshapen(x):
    return x.reshape(7)


def test_an_error_names_the_function_and_its_line():
    line = misshapen.__code__.co_firstlineno + 1
    with pytest.raises(popart.popart_exception, match=f"`misshapen`.*test_custom.py:{line} .*'x'"):
        ops_of(popxl.custom_op(misshapen))


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x: popxl.custom_op(3), TypeError, "takes a function"),
        (lambda x: leaky(X), TypeError, "leaky: argument 0"),
        (lambda x: leaky(x, slope=x), TypeError, "`slope`"),
        (lambda x: leaky(x, x), popart.popart_exception, "positional argument"),
        (popxl.custom_op(lambda x: None), popart.popart_exception, "must return"),
        (popxl.custom_op(lambda x: {"y": "x"}), popart.popart_exception, "must return"),
        (popxl.custom_op(lambda x: x.astype(jnp.int4)), popart.popart_exception, "no popxl dtype"),
    ],
)
def test_misuse(fn, error, message):
    with pytest.raises(error, match=message):
        ops_of(fn)


def test_a_function_that_jax_cannot_differentiate_is_refused():
    op = popxl.custom_op(lambda x: jax.lax.while_loop(lambda y: y[0] < 9, lambda y: y * 2, x))
    with pytest.raises(
        popart.popart_exception, match="^The gradient of `<lambda>` at .*while_loop"
    ):
        ops_of(op, differentiate=True)


def test_a_callback_whose_result_is_used_is_not_run_again():
    op = popxl.custom_op(lambda x: x * io_callback(np.sin, x, jax.lax.stop_gradient(x)))
    with pytest.raises(popart.popart_exception, match="repeat an `io_callback`"):
        ops_of(op, differentiate=True)


def test_a_result_shaped_like_a_shard_is_a_shard():
    with popxl.Ir().main_graph:
        shard = ops.init((3,), popxl.float32, meta_shape=(2, 3))
        results = popxl.custom_op(lambda x: (x * 2, x.sum()))(shard)
    assert [t.meta_shape for t in results] == [(2, 3), ()]
