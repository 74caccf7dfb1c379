"""The collectives, the sharded loss and the distributed norm, on four replicas."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import PopartError
from popxl_addons import NamedTensors
from popxl_addons.ops import replicated_all_reduce_TP as tp
from popxl_addons.ops import replicated_strided_collectives as strided
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from popxl_addons.ops.layer_norm_distributed import layer_norm_distributed
from tests.addons.against_torch import Row, check, normal, torch, with_gradients
from tests.ops.table import BFLOAT16
from tests.programs import PLACEMENTS, run

F = torch.nn.functional
REPLICAS, ROWS, COLUMNS, IGNORED = 4, 96, 257, 5
GROUPINGS = {
    "all": [[0, 1, 2, 3]],
    "neighbours": [[0, 1], [2, 3]],
    "strided": [[0, 2], [1, 3]],
    "alone": [[0], [1], [2], [3]],
}


def grouping(groups):
    if len(groups) == 1:
        return None
    assignment = [next(i for i, g in enumerate(groups) if r in g) for r in range(REPLICAS)]
    return popxl.gir().replica_grouping_from_assignments(assignment)


def on_each_member(groups, function):
    """Return the reference in which each replica computes `function(rank, *its group's stacks)`."""

    def reference(*operands):
        results = {
            replica: function(rank, *(operand[members] for operand in operands))
            for members in groups
            for rank, replica in enumerate(members)
        }
        return torch.stack([results[replica] for replica in range(REPLICAS)])

    return reference


def collective_rows(groups):
    x = normal(REPLICAS, 151, 133)
    reductions = {
        "add": on_each_member(groups, lambda rank, t: t.sum(0)),
        "mean": on_each_member(groups, lambda rank, t: t.mean(0)),
    }

    def all_reduce(function, op, forward, backward):
        return Row(
            f"{function.__name__} {op}",
            lambda t: function(t, op, grouping(groups)),
            reductions[op] if forward else lambda t: t,
            [x],
            backward=lambda g, t: [reductions[op](g) if backward else g],
        )

    def piece(rank, t):
        flat = t.mean(0).ravel()
        return F.pad(flat, (0, -len(flat) % len(t))).reshape(len(t), -1)[rank]

    def scattered(t, configured=False):
        return strided.replicated_reduce_scatter_strided(t, "mean", grouping(groups), configured)

    def gathered(t):
        return strided.replicated_all_gather_strided(t, grouping(groups), grad="slice")

    own_slice = on_each_member(groups, lambda rank, g: g[rank].reshape(-1, *x.shape[1:])[rank])
    return [
        all_reduce(tp.replicated_all_reduce, "add", True, True),
        all_reduce(tp.replicated_all_reduce_identical_inputs, "add", False, True),
        all_reduce(tp.replicated_all_reduce_identical_grad_inputs, "add", True, False),
        all_reduce(strided.replicated_all_reduce_strided, "mean", True, True),
        all_reduce(strided.replicated_all_reduce_strided_identical_inputs, "mean", False, True),
        all_reduce(
            strided.replicated_all_reduce_strided_identical_grad_inputs, "mean", True, False
        ),
        Row("reduce-scatter", scattered, on_each_member(groups, piece), [x], wrt=()),
        Row("padded shards", lambda t: gathered(scattered(t, True)), reductions["mean"], [x], ()),
        Row(
            "all-gather",
            gathered,
            on_each_member(groups, lambda rank, t: t.ravel()),
            [x],
            backward=lambda g, t: [own_slice(g)],
        ),
    ]


def joined(blocks):
    return torch.cat(list(blocks), -1)


def loss_row(groups, reduction, ignores):
    ranks = np.array([next(g.index(r) for g in groups if r in g) for r in range(REPLICAS)])
    labels = np.random.default_rng(0).integers(0, COLUMNS * len(groups[0]), ROWS)
    labels[::7] = IGNORED
    offsets = ranks * COLUMNS
    shifted = (labels - offsets[:, None]).astype(np.uint32 if ignores else np.int32)

    def loss(logits):
        ignored = IGNORED if ignores else -100
        targets = torch.from_numpy(labels)
        return F.cross_entropy(joined(logits), targets, ignore_index=ignored, reduction=reduction)

    def own_gradient(rank, g, logits):
        return torch.autograd.grad(loss(logits), logits, g[rank])[0][rank]

    def build(logits, indices, ignore_index):
        ignore_index = ignore_index if ignores else None
        return cross_entropy_sharded_loss(
            logits, indices, ignore_index, grouping(groups), reduction
        )

    return Row(
        f"sharded loss, {reduction}",
        build,
        on_each_member(groups, lambda rank, logits, *_: loss(logits)),
        [
            normal(REPLICAS, ROWS, COLUMNS) * 4 + 100,
            shifted,
            (IGNORED - offsets).astype(shifted.dtype),
        ],
        backward=lambda g, logits, *_: [on_each_member(groups, own_gradient)(g, logits)],
    )


def norm_row(groups):
    def block(rank, t, w, b):
        whole = F.layer_norm(joined(t), joined(w).shape, joined(w), joined(b), eps=0.1)
        return whole.chunk(len(t), -1)[rank]

    t = normal(REPLICAS, ROWS, COLUMNS) + np.arange(REPLICAS)[:, None, None]
    return Row(
        "distributed norm",
        lambda t, w, b: layer_norm_distributed(t, w, b, 0.1, grouping(groups)),
        on_each_member(groups, block),
        [t, normal(REPLICAS, COLUMNS), normal(REPLICAS, COLUMNS, seed=2)],
        wrt=(0, 1, 2),
    )


def all_rows(groups):
    losses = [("mean", True), ("sum", False), ("none", True)]
    return [*collective_rows(groups), *(loss_row(groups, *how) for how in losses), norm_row(groups)]


@pytest.mark.long
def test_values_and_gradients():
    check(all_rows(GROUPINGS["strided"]), [np.float16], REPLICAS, "mixed")


@pytest.mark.long
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("groups", GROUPINGS)
def test_every_grouping_in_every_placement(groups, placement):
    half = BFLOAT16 if groups == "neighbours" else np.float16
    check(all_rows(GROUPINGS[groups]), [np.float32, half], REPLICAS, placement)


@pytest.mark.long
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_members_get_the_same_bits(placement):
    def build(logits, labels):
        losses = [cross_entropy_sharded_loss(logits, labels, reduction=r) for r in ("none", "mean")]
        return *losses, tp.replicated_all_reduce_identical_grad_inputs(logits)

    labels = np.arange(5003) % 28 - 7 * np.arange(REPLICAS)[:, None]
    arrays = np.float32(normal(REPLICAS, 5003, 7)), np.int32(labels)
    for result in run(build, *arrays, replicas=REPLICAS, placement=placement):
        assert len({member.tobytes() for member in result}) == 1


def test_gradient_of_an_all_reduce_can_be_differentiated_again():
    def backward(g):
        graph = popxl.gir().create_graph(tp.replicated_all_reduce_identical_inputs, g)
        return ops.call(popxl.transforms.autodiff(graph).graph, g)

    g = np.array([[1], [2]], np.float32)
    first, second = run(lambda g: with_gradients(backward, [0], g, g), g, replicas=2)
    assert (first.tolist(), second.tolist()) == ([[3], [3]], [[1], [2]])


def test_graph_that_reduces_a_tree():
    def build(b, a):
        tree = NamedTensors.from_dict({"b": b, "a.w": ops.collectives.replica_sharded_slice(a)})
        with popxl.name_scope("outer"):
            graph, keys = strided.replicated_all_reduce_strided_graph(tree, "mean")
        assert keys == ["a.w", "b"]
        assert (graph.args.b.name, graph.args.a.w.meta_shape) == (b.name, (2,))
        return graph.bind(tree).call()

    a, b = run(build, np.float32([1, 3]), np.float32([[1, 0], [0, 7]]), replicas=2)
    assert (a.tolist(), b.tolist()) == ([[4], [4]], [2, 2])


@pytest.mark.long
def test_edges_of_the_sharded_loss():
    many = 70_000  # Neither their count nor the sum of their losses fits float16.
    logits = np.array([[[0, 0]] * 2, [[-np.inf, -np.inf]] * 2], np.float16)
    labels = np.array([[1, 9], [-1, 7]], np.int32)

    def build(logits, labels, uniform, targets):
        def unreduced(logits, labels):
            return cross_entropy_sharded_loss(logits, labels, reduction="none")

        ones, three = popxl.constant([1, 1], popxl.float16), popxl.constant(3)
        return [
            *with_gradients(unreduced, [0], ones, logits, labels),
            cross_entropy_sharded_loss(logits, popxl.constant([3, 3]), three),
            cross_entropy_sharded_loss(uniform, targets),
        ]

    targets = np.repeat(np.array([[0], [-2]], np.int32), many, 1)
    uniform = np.zeros((2, many, 2), np.float16)
    losses, grads, all_ignored, mean = run(build, logits, labels, uniform, targets, replicas=2)
    np.testing.assert_array_equal(losses, np.float16([[np.log(2), 0]] * 2))
    np.testing.assert_array_equal(grads, [[[0.5, -0.5], [0.5, 0.5]], [[0, 0], [0, 0]]])
    np.testing.assert_array_equal(all_ignored, [0, 0])
    np.testing.assert_array_equal(mean, np.float16([np.log(4)] * 2))


@pytest.mark.parametrize(
    "function",
    [tp.replicated_all_reduce_identical_inputs, tp.replicated_all_reduce_identical_grad_inputs],
)
def test_all_reduce_keeps_the_name_and_the_meta_shape_and_saves_nothing(function):
    with popxl.Ir(2).create_empty_graph() as graph:
        y = function(popxl.graph_input((3,), popxl.float16, "w", meta_shape=(2, 3)))
        popxl.graph_output(y)
    assert (y.name, y.meta_shape) == ("w_all_reduce", (2, 3))
    assert len(popxl.transforms.autodiff(graph).inputs) == 1


def test_errors():
    with popxl.Ir(2).main_graph:
        x, row = popxl.constant(np.ones((3, 4))), popxl.constant(np.ones(4))
        labels = popxl.constant([0, 1, 2])
        for error, match, call in [
            (PopartError, "only 'add'", lambda: tp.replicated_all_reduce(x, "mean")),
            (PopartError, "'mean'", lambda: strided.replicated_all_reduce_strided(x, "max")),
            (ValueError, "'sum'", lambda: tp.replicated_all_reduce_identical_inputs(x, "sum")),
            (TypeError, "Tensor", lambda: tp.replicated_all_reduce_identical_inputs(1.0)),
            (PopartError, r"\(N, C\)", lambda: cross_entropy_sharded_loss(row, labels)),
            (PopartError, r"\(N, C\)", lambda: cross_entropy_sharded_loss(x.T, labels)),
            (TypeError, "ignore_index", lambda: cross_entropy_sharded_loss(x, labels, 0)),
            (
                ValueError,
                "reduction",
                lambda: cross_entropy_sharded_loss(x, labels, None, None, ""),
            ),
            (AssertionError, r"\(N, H\)", lambda: layer_norm_distributed(row, row, row)),
            (PopartError, r"\(N, H\)", lambda: layer_norm_distributed(x.T, row, row)),
        ]:
            with pytest.raises(error, match=match):
                call()
