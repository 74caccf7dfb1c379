"""Rotary position embeddings, and the ways to stretch them over a longer context."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl_models._settings import InputError, Settings, refuse_others

FIRST_LENGTH = "original_max_position_embeddings"
KINDS = ("default", "linear", "llama3", "yarn")
NUMBERS = {"rope_theta", "factor", FIRST_LENGTH, "low_freq_factor", "high_freq_factor"}
NUMBERS |= {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"}
OTHERS = {"rope_type", "type", "truncate", "finetuned", "partial_rotary_factor"}


class Turns(NamedTuple):
    """The rotations of some tokens, with the axes (sequences, 1, tokens, half, pair)."""

    cos: Tensor
    sin: Tensor

    def rotate(self, heads: Tensor) -> Tensor:
        """Turn each feature in a head's first half together with its twin in the second."""
        halves = heads.reshape((*heads.shape[:-1], 2, -1))
        return (halves * self.cos + halves[:, :, :, ::-1] * self.sin).reshape(heads.shape)


@dataclass(frozen=True)
class Rotary:
    """How each pair of a head's features turns from one token to the next."""

    frequencies: tuple[float, ...]
    gain: float = 1  # Scales both queries and keys.
    positions: int = 0  # How far the stretching reaches, if it says.

    def at(self, positions: Tensor) -> Turns:
        """Return the rotations for `positions`, of shape (sequences, tokens)."""
        sequences, tokens = positions.shape
        steps = ops.cast(positions, popxl.float32).reshape((sequences, 1, tokens, 1, 1))
        angles = steps * np.array(self.frequencies, np.float32)
        cos, sin = ops.cos(angles) * self.gain, ops.sin(angles) * self.gain
        return Turns(cos, ops.concat([-sin, sin], axis=3))

    @classmethod
    def read(cls, config: Settings, head_dim: int, length: int, where: str) -> Self:
        """Return what config.json asks for. `length` is its `max_position_embeddings`."""
        kind, rope = _settings(config, length, where)
        plain = 1 / (float(rope["rope_theta"]) ** (np.arange(0, head_dim, 2) / head_dim)).astype(
            "f4"
        )
        if kind == "default":
            return cls(tuple(plain.tolist()))
        try:
            factor = (
                rope.get("factor", length / rope[FIRST_LENGTH])
                if kind == "yarn"
                else rope["factor"]
            )
            # Pairs that turned often within the first training length are kept as they are, and
            # those that hardly turned are slowed down.
            kept = {"linear": _linear, "llama3": _llama3, "yarn": _yarn}[kind](plain, rope)
        except KeyError as error:
            raise InputError(f"{where} has rope_type={kind!r}, but not its {error}.") from None
        frequencies = tuple((kept * plain + (1 - kept) * plain / factor).tolist())
        if kind != "yarn":
            return cls(frequencies)
        return cls(frequencies, _yarn_gain(factor, rope), int(factor * rope[FIRST_LENGTH]))


def _settings(config: Settings, length: int, where: str) -> tuple[str, Settings]:
    # Version 5 of `transformers` gathered these settings under a new name.
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(stored := config.get(name) or {}, dict):
        raise InputError(f"{where} has {name}={stored!r}, but it must be an object.")
    rope: Settings = {"rope_theta": 10_000, FIRST_LENGTH: length}
    for source in (
        {"rope_theta": config.get("rope_theta")},
        stored,
        {FIRST_LENGTH: config.get(FIRST_LENGTH)},
    ):
        rope |= {key: value for key, value in source.items() if value is not None}

    if (kind := rope.get("rope_type", rope.get("type", "default"))) not in KINDS:
        raise InputError(
            f"{where} has rope_type={kind!r}, which is not supported. Choose a model with "
            f"{', '.join(KINDS)}."
        )
    unknown = dict.fromkeys(sorted(rope.keys() - NUMBERS - OTHERS))
    refuse_others(rope, unknown | {"partial_rotary_factor": 1}, f"{name} in {where}")
    for key in sorted(NUMBERS & rope.keys()):
        is_number = type(value := rope[key]) in (int, float) and 0 <= value < math.inf
        least = {"rope_theta": 1, "factor": 0, FIRST_LENGTH: 0}.get(key, -1)
        if not (is_number and value > least):
            rule = f"a number above {least}" if least >= 0 else "a number from 0"
            raise InputError(f"{where} has {key}={value!r}, but it must be {rule}.")
    return kind, rope


def _linear(frequencies: np.ndarray, rope: Settings) -> np.ndarray:
    return np.zeros_like(frequencies)


def _llama3(frequencies: np.ndarray, rope: Settings) -> np.ndarray:
    turns = frequencies * rope[FIRST_LENGTH] / (2 * math.pi)
    return np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])


def _yarn(frequencies: np.ndarray, rope: Settings) -> np.ndarray:
    pairs = len(frequencies)

    def pair_with(turns: float) -> float:
        return pairs * math.log(rope[FIRST_LENGTH] / (2 * math.pi * turns), rope["rope_theta"])

    first, last = pair_with(rope.get("beta_fast") or 32), pair_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return 1 - np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)


def _yarn_gain(factor: float, rope: Settings) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    gain = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return rope.get("attention_factor", gain)
