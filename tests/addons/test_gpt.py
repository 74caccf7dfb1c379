"""The GPT of `gpt.py` against the same model, whole, in PyTorch."""

import functools
import sys

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.addons import gpt
from tests.programs import PLACEMENTS, run
from tests.runtime.jobs import launch

pytestmark = pytest.mark.long

RUNS, LAYERS, SEQUENCES = 3, 2, 2
# The axis along which tensor parallelism splits each weight. The others are not split.
SPLIT_AXES = {
    "word.weight": 0,
    "attention.qkv.weight": 1,
    "attention.output.weight": 0,
    "up.weight": 1,
    "up.bias": 0,
    "down.weight": 0,
    "logits.weight": 1,
}


@pytest.fixture(scope="module", autouse=True)
def compile_each_program_once(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POPXL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def seeded(config, placement="folded", seed=0):
    np.random.seed(seed)
    return gpt.build(config, placement)


def whole_weights(session):
    weights = {}
    for key, data in session.get_named_tensors_data().to_dict().items():
        layer, is_weight, name = key.partition(".fwd.")
        if is_weight:
            whole = np.concatenate(data, SPLIT_AXES[name]) if name in SPLIT_AXES else data
            weights[f"{layer}.{name}"] = whole.astype(np.float32)
    return weights


@functools.cache
def dropout_factors():
    """Follow the seeds with plain ops. The leading axes: step, layer, micro batch, sequence."""

    def factors(seed):
        ones = popxl.constant(np.ones((gpt.SEQUENCE, gpt.HIDDEN), np.float32))
        found = []
        for _ in range(LAYERS):
            running, seed = ops.split_random_seed(seed)
            for _ in range(gpt.MICRO_BATCHES):
                used, running = ops.split_random_seed(running)
                found.append(ops.dropout(ones, used, gpt.DROPOUT))
        return found

    steps = np.arange(1, RUNS * gpt.STEPS_PER_RUN + 1, dtype=np.uint32)
    seeds = popxl.create_seeds(gpt.SEED, replicas=SEQUENCES) + steps[:, None, None]
    found = np.array(run(factors, seeds.reshape(-1, 2), replicas=len(steps) * SEQUENCES))
    found = found.reshape(LAYERS, gpt.MICRO_BATCHES, len(steps), SEQUENCES, *found.shape[2:])
    return np.moveaxis(found, 2, 0)


def train_in_torch(initial):
    """Return the losses, the gradient norms and the last weights."""
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    w = {key: torch.tensor(data, requires_grad=True) for key, data in initial.items()}
    optimizer = torch.optim.AdamW(w.values(), gpt.LEARNING_RATE, eps=1e-5)

    def normed(x, layer):
        scale, shift = w[f"{layer}.norm.weight"], w[f"{layer}.norm.bias"]
        return functional.layer_norm(x, (gpt.HIDDEN,), scale, shift)

    def branch(h, layer):
        heads = (h @ w[f"{layer}.attention.qkv.weight"]).unflatten(-1, (gpt.HEADS, -1))
        q, k, v = heads.transpose(-2, -3).chunk(3, -1)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        mixed = mixed.transpose(-2, -3).flatten(-2) @ w[f"{layer}.attention.output.weight"]
        up = functional.gelu(
            h @ w[f"{layer}.up.weight"] + w[f"{layer}.up.bias"], approximate="tanh"
        )
        return mixed + up @ w[f"{layer}.down.weight"]

    batches = np.concatenate([gpt.tokens_of(i, SEQUENCES) for i in range(RUNS)])
    losses, norms = [], []
    for tokens, factors in zip(torch.tensor(batches), torch.tensor(dropout_factors()), strict=True):
        x = w["embeddings.word.weight"][tokens[..., :-1]] + w["embeddings.position.weight"]
        for i in range(LAYERS):
            x = x + factors[i] * branch(normed(x, f"block.{i}"), f"block.{i}")
        logs = (normed(x, "head") @ w["head.logits.weight"]).log_softmax(-1)
        loss = -logs.gather(-1, tokens[..., 1:, None]).mean((-1, -2))
        optimizer.zero_grad()
        loss.mean().backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(w.values(), gpt.MAX_NORM)))
        optimizer.step()
        losses.append(loss.detach().numpy().repeat(gpt.TENSOR_PARALLEL, -1))
    return np.array(losses), np.array(norms), {key: t.detach().numpy() for key, t in w.items()}


@pytest.fixture(scope="module")
def expected():
    losses, norms, weights = train_in_torch(whole_weights(seeded(gpt.Config())))
    assert losses[-1].mean() < losses[0].mean() - 0.25 and norms.min() > gpt.MAX_NORM
    return losses, norms, weights


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(popxl.float32, 1e-5), (popxl.float16, 3e-3)])
def test_training_follows_torch(expected, dtype, tolerance, placement):
    session = seeded(gpt.Config(dtype), placement)
    losses, norms = gpt.train(session, RUNS)
    np.testing.assert_allclose(losses, expected[0], tolerance)
    np.testing.assert_allclose(norms, expected[1], 3 * tolerance)
    if dtype is popxl.float32:
        for key, weight in whole_weights(session).items():
            np.testing.assert_allclose(weight, expected[2][key], atol=2e-5, err_msg=key)


def test_two_instances_follow_torch_and_one_resumes_from_their_checkpoint(expected, tmp_path):
    job = "--num-instances", 2, "--num-replicas", 4, sys.executable, gpt.__file__, tmp_path
    status, _, stderr = launch(*job, patience=600)  # Each instance compiles the whole model.
    assert status == 0, stderr
    before = np.concatenate([np.load(tmp_path / f"losses{i}.npy") for i in range(2)], -1)

    session = seeded(gpt.Config(), seed=1)
    session.load_checkpoint(str(tmp_path / "checkpoint"), "error")
    after, _ = gpt.train(session, 1)
    np.testing.assert_allclose([*before, *after], expected[0], 1e-5)


def test_the_compiled_program_grows_neither_with_layers_nor_with_replicas():
    def lines(layers, replicas):
        session = seeded(gpt.Config(popxl.float16, layers, replicas))
        return len(session.stablehlo().splitlines())

    assert lines(28, 64) <= 1.05 * lines(2, 4)
