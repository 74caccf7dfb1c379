"""The optimizers against PyTorch's, on gradients that are given."""

import ml_dtypes
import numpy as np
import pytest
import torch

import popxl
from popxl import ops, optim
from tests.programs import load, store
from tests.transforms.against_torch import normal

SHAPES = {"matrix": (67, 65), "vector": (5,), "scalar": ()}
OURS_ALONE = "clip_norm accumulate skip_nonfinite master_weights shard_state remote_state".split()  # noqa: SIM905


class Training:
    """`matrix` is split over the replicas of each group of `split`, and the others are shared."""

    def __init__(self, kind, settings, replicas=1, split=None, dtype=np.float32, placement=None):
        self.kind, self.settings, self.dtype, self.replicas = kind, settings, dtype, replicas
        ir = popxl.Ir(replicas)
        self.groups = dict.fromkeys(SHAPES, ir.replica_grouping())
        if split:
            self.groups["matrix"] = ir.replica_grouping_from_assignments(split)
        self.first = {
            name: normal(self.groups[name].num_groups, *shape).astype(dtype)
            for name, shape in SHAPES.items()
        }
        with ir.main_graph:
            self.params = {
                name: popxl.variable(
                    x if len(x) > 1 else x[0], None, name, False, self.groups[name]
                )
                for name, x in self.first.items()
            }
            self.optimizer = getattr(optim, kind)(self.params, **settings)
            loads = {name: load(x[0]) for name, x in self.first.items()}
            self.streams = {name: stream for name, (stream, _) in loads.items()}
            self.norm = store(self.optimizer.step({k: loads[k][1] for k in sorted(loads)}))
        self.session = popxl.Session(ir, "cpu", placement=placement)

    def gradients(self, count):
        return [
            {k: normal(self.replicas, *s, seed=i + 1).astype(self.dtype) for k, s in SHAPES.items()}
            for i in range(count)
        ]

    def run(self, gradients):
        """Return the norm that each replica found in each step."""
        with self.session as session:
            return [
                session.run(
                    {s: g[k] if self.replicas > 1 else g[k][0] for k, s in self.streams.items()}
                )[self.norm]
                for g in gradients
            ]

    def values(self):
        variables = self.params | self.optimizer.state
        return {name: self.session.get_tensor_data(v).copy() for name, v in variables.items()}

    def in_torch(self, gradients):
        """Return the weights and the norms, in float64."""
        settings = {k: x for k, x in self.settings.items() if k not in OURS_ALONE}
        rate, decay = settings.pop("lr", 1e-3), settings.get("weight_decay")
        weights = {
            k: torch.tensor(np.float64(x), requires_grad=True) for k, x in self.first.items()
        }
        groups = [{"params": [w]} for w in weights.values()]
        if isinstance(decay, dict):
            del settings["weight_decay"]
            groups = [{"params": [w], "weight_decay": decay[k]} for k, w in weights.items()]
        optimizer = getattr(torch.optim, self.kind)(groups, 1, **settings)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, rate if callable(rate) else lambda _: rate
        )
        every, norms = self.settings.get("accumulate", 1), []
        for start in range(0, len(gradients) - every + 1, every):
            for name, weight in weights.items():
                mean = np.mean([np.float64(g[name]) for g in gradients[start : start + every]], 0)
                owner = np.array(self.groups[name].assignment)
                weight.grad = torch.tensor(
                    np.array([mean[owner == k].mean(0) for k in range(len(weight))])
                )
            limit = self.settings.get("clip_norm", np.inf)
            norms += [0] * (every - 1) + [
                float(torch.nn.utils.clip_grad_norm_(weights.values(), limit))
            ]
            if np.isfinite(norms[-1]):
                optimizer.step()
                schedule.step()
        return {name: weight.detach().numpy() for name, weight in weights.items()}, norms

    def check(self, gradients, tolerance=2e-6, suffix=""):
        weights, norms = self.in_torch(gradients)
        found = np.reshape(self.run(gradients), (len(gradients), -1))
        np.testing.assert_array_equal(found, found[:, [0] * self.replicas])
        is_finite = np.isfinite(norms)
        assert np.isfinite(found[: len(norms), 0]).tolist() == is_finite.tolist()
        np.testing.assert_allclose(
            found[: len(norms), 0][is_finite], np.array(norms)[is_finite], 1e-5
        )
        for name, weight in weights.items():
            ours = self.values()[name + suffix].reshape(weight.shape)
            np.testing.assert_allclose(ours, weight, rtol=0, atol=tolerance)


def warm_up(step):
    return 0.01 * (step + 1) / 4


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


DECAYS = {"scalar": 0, "vector": 0.5, "matrix": 2}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("AdamW", {}),
        ("SGD", {"lr": warm_up, "momentum": 0.9, "dampening": 0.3, "clip_norm": 20}),
        long("SGD", {}),
        long("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": DECAYS}),
        long("SGD", {"lr": 0.1, "weight_decay": 0.1, "maximize": True, "clip_norm": 1000}),
        long("AdamW", {"lr": warm_up, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": DECAYS}),
        long("AdamW", {"lr": 0.1, "betas": (0.0, 0.5), "amsgrad": True, "remote_state": True}),
    ],
)
def test_steps(kind, settings):
    training = Training(kind, settings)
    training.check(training.gradients(4))


@pytest.mark.long
def test_float64_is_updated_in_float64():
    training = Training("AdamW", {"lr": 0.1, "clip_norm": 1, "eps": 0.01}, dtype=np.float64)
    training.check(training.gradients(3), tolerance=1e-13)


@pytest.mark.long
@pytest.mark.parametrize(
    ("placement", "split", "options"),
    [
        ("folded", [0, 1, 0, 1], []),
        ("spread", [0, 1, 0, 1], ["shard_state"]),
        ("mixed", [0, 0, 1, 1], ["shard_state", "remote_state"]),
        ("folded", [0, 1, 2, 3], ["shard_state", "remote_state"]),
        ("mixed", [0, 0, 1, 1, 1, 1, 0, 0], ["shard_state"]),
    ],
    ids=str,
)
def test_all_options_on_replicas_and_resuming_at_any_point(placement, split, options, tmp_path):
    settings = {"lr": warm_up, "eps": 0.01, "clip_norm": 5, "accumulate": 2}
    settings |= dict.fromkeys([*options, "skip_nonfinite", "master_weights"], True)
    training = Training("AdamW", settings, len(split), split, ml_dtypes.bfloat16, placement)
    gradients, path = training.gradients(8), tmp_path / "checkpoint"
    gradients[2]["matrix"][-1, -1, -1] = np.nan
    training.session.save_variables(path)
    training.check(gradients, suffix=".master")
    expected = training.values()
    assert expected["optimizer.step"] == 3
    for name in SHAPES:
        assert (expected[name] == expected[f"{name}.master"].astype(training.dtype)).all()
    location = training.optimizer.state["vector.m"].location_info
    assert (location.replicated_tensor_sharding.name == "On") == ("shard_state" in options)

    training.session.load_variables(path)
    training.run(gradients[:5])
    training.session.save_variables(path)
    training.run(gradients[:2])
    training.session.load_variables(path)
    training.run(gradients[5:])
    for name, value in training.values().items():
        assert value.tobytes() == expected[name].tobytes(), name


@pytest.mark.long
def test_a_skipped_step_changes_nothing_and_a_written_weight_wins_over_its_master():
    settings = {"lr": 1e-4, "momentum": 0.5, "skip_nonfinite": True, "master_weights": True}
    training = Training("SGD", settings, dtype=np.float16)
    good, bad = training.gradients(2)
    bad["vector"][0, 0] = np.inf
    training.check([good, bad, good], suffix=".master")
    before = training.values()
    training.run([bad])
    assert all((value == before[name]).all() for name, value in training.values().items())

    training.session.write_variable_data(training.params["vector"], np.full(5, 8, np.float16))
    training.run([good])
    np.testing.assert_allclose(training.values()["vector.master"], 8, atol=1e-3)


@pytest.mark.long
def test_half_precision_without_masters_is_rounded_once():
    training = Training("AdamW", {"lr": 0.1, "shard_state": True}, 2, dtype=np.float16)
    gradients = training.gradients(1)
    training.run(gradients)
    expected = training.in_torch(gradients)[0]["matrix"][0]
    np.testing.assert_allclose(training.values()["matrix"], expected, rtol=2**-11, atol=1e-6)
    assert training.values()["matrix.m"].dtype == np.float32


def test_the_names_of_the_state():
    with popxl.Ir().main_graph, popxl.name_scope("net"):
        w = popxl.variable([1.0], popxl.float16, "w")
        state = optim.SGD([w, w], momentum=0.5, accumulate=2, master_weights=True).state
    own = ["optimizer.step", "optimizer.accumulated", "w.momentum", "w.grad_sum", "w.master"]
    assert list(state) == [f"net/{name}" for name in own]


def test_errors():
    with popxl.Ir().main_graph:
        w = popxl.variable([1.0, 2.0], name="w")
        remote = popxl.remote_variable([1.0], popxl.remote_buffer((1,), popxl.float32))
        for error, message, params, settings in [
            (ValueError, "at least one variable", {}, {}),
            (TypeError, "only what `popxl.variable` made", [w * 2], {}),
            (TypeError, "only what `popxl.variable` made", [remote], {}),
            (TypeError, "parameter groups", [{"params": [w], "lr": 0.1}], {}),
            (TypeError, "cannot be trained", [popxl.variable(1)], {}),
            (ValueError, "`lr` must be a number, at least 0", w, {"lr": -1}),
            (ValueError, "`eps` must be", w, {"eps": float("nan")}),
            (ValueError, r"`betas\[1\]`.*below 1", w, {"betas": (0.9, 1)}),
            (ValueError, "must be positive", w, {"accumulate": 0}),
            (ValueError, "must be positive", w, {"clip_norm": 0}),
            (ValueError, "`weight_decay` must be a list or tuple of 1", [w], {"weight_decay": {}}),
        ]:
            with pytest.raises(error, match=message):
                optim.AdamW(params, **settings)
        with pytest.raises(ValueError, match="Nesterov"):
            optim.SGD(w, nesterov=True)
        assert not [t for t in popxl.gcg().variables if "." in t.name]

        for error, message, grads, rate in [
            (ValueError, r"lacks \['w'\]", {"v": w}, 1),
            (TypeError, r"`grads\['w'\]` must be a floating-point Tensor", {"w": None}, 1),
            (ValueError, "must have the shape", {"w": ops.sum(w)}, 1),
            (ValueError, "`lr` must be one floating-point number", {"w": w}, w),
        ]:
            with pytest.raises(error, match=message):
                optim.SGD({"w": w}, rate).step(grads)
