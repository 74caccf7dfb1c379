"""The arrays that a program starts from, which the attributes of its sources describe."""

import ml_dtypes
import numpy as np

from tests.random_programs.arithmetic.bounds import FLOATS, native


def _floats(rng, kind, shape, info):
    if kind == "whole":
        return rng.integers(-4, 5, shape)
    if kind == "positive":
        return rng.uniform(0.01, 4, shape)
    if kind == "close":
        return 1 + rng.integers(-8, 9, shape) * float(info.eps)
    scale = 2 ** rng.uniform(info.minexp, info.maxexp - 2, shape) if kind == "wide" else 1
    return rng.standard_normal(shape) * scale


def _pattern(rng, shape, attrs):
    """Return a mask of attention, `(..., queries, keys)`, or a few spots of `(..., tokens, n)`."""
    if attrs["pattern"] == "causal":
        return np.broadcast_to(np.tri(*shape[-2:], dtype=bool), shape)
    if attrs["pattern"] == "spots":
        spots = np.zeros(shape, bool)
        tail = spots[..., attrs["start"] :, :]
        tail.flat[rng.integers(tail.size, size=3)] = True
        return spots
    keys, rows, filled = np.arange(shape[-1]), (*shape[:-1], 1), attrs["filled"]
    if attrs["pattern"] == "prefixes":
        visible = keys < rng.integers((filled + 1) // 2, filled + 1, rows)
    else:
        visible = (keys < filled) & (rng.random(shape) < 0.7)
    return visible & (rng.random(rows) >= attrs["empty_rows"])


def data_of(source, replicas):
    """Return the arrays of a source: one for each replica, for each group, or for all."""
    attrs, dtype = source.attrs, native(source.dtype)
    count = replicas if source.op == "input" else max(attrs.get("group", [0])) + 1
    shape = (count, *source.shape)
    if "value" in attrs:
        return np.full(shape, attrs["value"]).astype(dtype)
    rng = np.random.default_rng(attrs["seed"])
    if "among" in attrs:
        return rng.choice(attrs["among"], shape).astype(dtype)
    if "pattern" in attrs:
        mask = _pattern(rng, shape, attrs)
        if "hidden" not in attrs:
            return mask.astype(dtype)
        bias = rng.uniform(-1, 1, shape) * attrs["bias"] if attrs.get("bias") else 0
        return np.where(mask, bias, attrs["hidden"]).astype(dtype)
    if source.dtype in ("float64", "int64"):  # They hold only what was cast to them.
        narrow = source._replace(dtype=source.dtype.replace("64", "32"))
        return data_of(narrow, replicas).astype(dtype)
    if source.dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        data = _floats(rng, attrs["kind"], shape, info).astype(float) + attrs.get("offset", 0)
        extremes = [0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
        extremes = np.outer([1, -1], np.array(extremes, float)).ravel()
    elif source.dtype == "bool":
        return rng.random(shape) < 0.5
    else:
        info = np.iinfo(dtype)
        limits = (info.min, info.max) if attrs["kind"] in ("wide", "normal") else (-4, 9)
        data, extremes = rng.integers(*limits, shape), [0, -1, info.min, info.max]
    places = rng.integers(data.size, size=min(attrs["extremes"], -(-data.size // 4)))
    data.flat[places] = rng.choice(extremes, len(places))
    return data.astype(dtype)
