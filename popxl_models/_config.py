"""What config.json says about a decoder, read as `transformers` reads it."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

from popxl_models._files import ModelFiles
from popxl_models._rotary import Rotary
from popxl_models._settings import InputError, Settings, refuse_others

# What `transformers` assumes where config.json is silent. The widths have no such guess.
DEFAULTS: Settings = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False}
DEFAULTS |= {"attention_bias": False, "mlp_bias": False}
QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
QWEN |= {"use_sliding_window": False, "max_window_layers": 28}
FAMILIES: dict[str, Settings] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": QWEN,
    "qwen3": QWEN | {"head_dim": 128},
}

# The only value that is supported, for settings with which relatives of these models differ.
LIMITS = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"]),
    **dict.fromkeys(["dual_chunk_attention_config", "no_rope_layers", "attention_multiplier"]),
    **dict.fromkeys(["embedding_multiplier", "residual_multiplier", "logits_scaling"], 1),
    **dict.fromkeys(["num_experts", "num_local_experts"], 0),
}

QKV, ATTENTION = ("q_proj", "k_proj", "v_proj"), ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Config:
    """The shape of a decoder. The sizes have their names in config.json.

    Attributes:
        biased: The projections that add a bias, such as `"q_proj"`.
        norms_heads: Whether each head's queries and keys are normalised, as in Qwen3.
        windows: For each layer, how many positions a token sees, with its own, or None for all.
        rotary: The position encoding.
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    biased: tuple[str, ...]
    norms_heads: bool
    windows: tuple[int | None, ...]
    rotary: Rotary

    @classmethod
    def read(cls, files: ModelFiles) -> Self:
        """Return the configuration of `files`, or raise an InputError that names the obstacle."""
        stored, where = files.config(FAMILIES), f"config.json of '{files.source}'"
        refuse_others(stored, LIMITS, where, "Choose a model without it.")
        family = stored["model_type"]
        settings = _Checked(DEFAULTS | FAMILIES[family], stored, where)

        heads = settings.get("num_attention_heads", int)
        derived = {
            "num_key_value_heads": heads,
            "head_dim": settings.get("hidden_size", int) // heads,
        }
        simple = [field for field in fields(cls) if field.type in (int, float, bool)]
        values = {
            field.name: settings.get(field.name, field.type, derived.get(field.name))
            for field in simple
            if field.name != "norms_heads"
        }
        if heads % values["num_key_value_heads"] or values["head_dim"] % 2:
            raise InputError(
                f"In {where}, num_key_value_heads must divide num_attention_heads, and head_dim "
                "must be even."
            )
        rotary = Rotary.read(stored, values["head_dim"], values["max_position_embeddings"], where)
        return cls(
            family,
            **values,
            biased=_biased(family, settings),
            norms_heads=family == "qwen3",
            windows=_windows(family, settings, values["num_hidden_layers"]),
            rotary=rotary,
        )

    @property
    def positions(self) -> int:
        """The most tokens that a text can have."""
        return max(self.max_position_embeddings, self.rotary.positions)


@dataclass
class _Checked:
    """The settings of a file over their defaults."""

    defaults: Settings
    stored: Settings
    where: str

    def raw(self, key: str) -> Any:
        return self.stored.get(key, self.defaults.get(key))

    def get(self, key: str, kind: Any, if_null: Any = None, least: int = 1) -> Any:
        """Return a setting, which must be of type `kind`."""
        if (value := self.raw(key)) is None:
            value = self.defaults.get(key) if if_null is None else if_null
        if kind is bool:
            rule, holds = "true or false", type(value) in (bool, int)
        elif kind is int:
            rule, holds = f"a whole number from {least}", type(value) is int and value >= least
        else:
            rule, holds = "a number from 0", type(value) in (float, int) and 0 <= value < math.inf
        if not holds:
            raise InputError(f"{self.where} has {key}={value!r}, but it must be {rule}.")
        return kind(value)


def _biased(family: str, settings: _Checked) -> tuple[str, ...]:
    if family in ("mistral", "qwen2"):
        return QKV if family == "qwen2" else ()
    has_mlp_bias = family == "llama" and settings.get("mlp_bias", bool)
    return ATTENTION * settings.get("attention_bias", bool) + MLP * has_mlp_bias


def _windows(family: str, settings: _Checked, layers: int) -> tuple[int | None, ...]:
    is_qwen = family.startswith("qwen")
    is_off = family == "llama" or (is_qwen and not settings.get("use_sliding_window", bool))
    window = (
        None
        if is_off or settings.raw("sliding_window") is None
        else settings.get("sliding_window", int)
    )
    if (kinds := settings.raw("layer_types")) is None:
        first = settings.get("max_window_layers", int, least=0) if is_qwen and window else 0
        return tuple(window if layer >= first else None for layer in range(layers))
    known = ["full_attention", *["sliding_attention"] * bool(window or family == "llama")]
    if not isinstance(kinds, list) or len(kinds) != layers or any(x not in known for x in kinds):
        raise InputError(
            f"{settings.where} has layer_types={kinds!r}, but each of its {layers} layers must be "
            "'full_attention' or, with a sliding_window in use, 'sliding_attention'."
        )
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
