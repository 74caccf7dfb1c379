"""The statistics of the random ops. The seeds are fixed, and each bound is five deviations wide."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import popxl
from popxl import ops
from popxl.ops import random
from popxl.ops.random_seed import create_random_seed
from tests.programs import run

SEED = np.uint32([7, 11])
COUNT = 100_000
BOUND = 5 / COUNT**0.5


@pytest.mark.long
def test_distributions():
    def build(seed):
        return (
            ops.random_uniform(seed, (COUNT,), -1, 3),
            ops.random_normal(seed, (COUNT,), 2, 3),
            ops.random_uniform(seed, (COUNT,), -2, 2, popxl.int32),
            ops.dropout(popxl.constant(np.ones(COUNT)), seed, 0.2),
        )

    uniform, normal, integers, dropped = run(build, SEED)
    assert -1 <= uniform.min() < -0.999 < 2.999 < uniform.max() <= 3
    np.testing.assert_allclose(np.histogram(uniform, 4)[0] / COUNT, 0.25, atol=BOUND / 2)
    np.testing.assert_allclose([normal.mean(), normal.std()], [2, 3], atol=3 * BOUND)
    np.testing.assert_allclose(np.mean(abs(normal - 2) < 3), 0.6827, atol=BOUND / 2)
    np.testing.assert_allclose(np.bincount(integers + 2) / COUNT, [0.2] * 5, atol=BOUND / 2)
    assert set(dropped) == {0, 1.25}
    np.testing.assert_allclose(np.mean(dropped == 0), 0.2, atol=BOUND / 2)


@pytest.mark.long
def test_nearby_and_split_seeds_give_unrelated_streams():
    def build(seed):
        seeds = [seed, seed + 1, seed + np.uint32([0, 1]), seed + np.uint32([1, 0])]
        seeds += [*ops.split_random_seed(seeds[0]), *ops.split_random_seed(seeds[2])]
        return [ops.random_uniform(seed, (COUNT + 1,)) for seed in seeds]

    streams = run(build, SEED)
    correlations = np.corrcoef([s[start:][:COUNT] for s in streams for start in (0, 1)])
    np.testing.assert_allclose(correlations, np.eye(len(correlations)), atol=BOUND)


def test_equal_seeds_give_equal_values_in_every_op_and_on_every_replica():
    first, second = run(
        lambda seed: [ops.random_normal(seed, (8,)) for _ in range(2)],
        np.stack([SEED, SEED, SEED + 1]),
        replicas=3,
    )
    np.testing.assert_array_equal(first, second)
    assert (first[0] == first[1]).all()
    assert (first[0] != first[2]).all()


def test_split_seeds_keep_the_first_word_and_their_parent():
    def build(seed):
        children = ops.split_random_seed(seed, 3)
        assert type(children) is tuple
        return seed, *children, create_random_seed(seed, popxl.constant(2, popxl.uint32))

    parent, *children, created = (seed.tolist() for seed in run(build, SEED))
    assert (parent, created) == (SEED.tolist(), children[2])
    for one, other in itertools.combinations([parent, *children], 2):
        assert one[0] == other[0]
        assert one[1] != other[1]


def test_the_tails_are_not_cut_off(monkeypatch):
    """The generator is made to give the rarest bits, which no test could wait for."""
    rare = np.uint64([1 << 24, 2**64 - 1 - (1 << 24)])  # Each has a probability of 2**-40.
    monkeypatch.setattr(random, "random_bits", lambda seed, shape: jnp.asarray(rare).reshape(shape))

    def build(seed, logits):
        return ops.random_normal(seed, (2,)), ops.random_categorical(seed, logits)

    normal, drawn = run(build, np.uint32([0, 0]), np.float32([0, -25]))
    np.testing.assert_allclose(normal, scipy.stats.norm.ppf(2.0**-40) * np.array([1, -1]), 1e-4)
    assert drawn == 1


def test_integers_are_even_over_most_of_the_64_bit_range():
    high = 3 * 2**62 - 1
    drawn = run(lambda s: ops.random_uniform(s, (9000,), 0, high, popxl.uint64), np.uint32([1, 2]))
    np.testing.assert_allclose(np.bincount((drawn >> np.uint64(62)).astype(int)), 3000, rtol=0.05)
