"""Quantising a model's matrices as it loads, and keeping the result on disk for the next time."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import popxl
from popxl_models._console import stage
from popxl_models._files import ModelFiles, StoredTensor
from popxl_models._folders import cache_folder
from popxl_models._layers import Packed
from popxl_models._settings import InputError
from popxl_models._sharding import INPUTS, OUTPUTS

GROUP_SIZE = 32
BLOCK_COLUMNS = 256  # What one thread reads and quantises at a time. Whole panels of 16.
MOST_THREADS = 4


class Plan(NamedTuple):
    """How to fill `packed`: from these stored matrices, cut into `parts` along `axis`."""

    packed: Packed
    sources: list[str]
    bits: int
    axis: int | None
    parts: int


def padding(inputs: int) -> int:
    """Return how many rows of zeros complete the last group."""
    return -inputs % GROUP_SIZE


def specs(inputs: int, outputs: int, bits: int) -> dict[str, tuple[tuple[int, ...], popxl.dtype]]:
    """Return the shapes and dtypes that `popxl.quantize` gives."""
    rows = inputs + padding(inputs)
    codes = (-(-outputs // 16), rows * bits // 32, 16, 4), popxl.int8 if bits == 8 else popxl.uint8
    return {"codes": codes, "scales": ((rows // GROUP_SIZE, outputs), popxl.bfloat16)}


def load(session: popxl.Session, files: ModelFiles, plans: Sequence[Plan], progress: bool) -> None:
    """Fill the variables of `plans`, from the cache if it has them."""
    variables: list[Any] = [t for plan in plans for t in (plan.packed.codes, plan.packed.scales)]
    path = _cached_path(files, plans)
    with contextlib.suppress(OSError, ValueError):  # An absent or damaged file is made again.
        if path and not session.load_variables(path, strict=False, mmap=True).unused:
            return

    threads = min(os.cpu_count() or 1, MOST_THREADS)
    with stage("Quantising", progress, len(plans)) as advance, ThreadPoolExecutor(threads) as pool:
        for plan in plans:
            parts = [_quantize(files, plan, part, pool) for part in range(plan.parts)]
            arrays = parts[0] if plan.parts == 1 else map(np.stack, zip(*parts, strict=True))
            session.write_variables_data(dict(zip(plan.packed[:2], arrays, strict=True)))
            advance()
    if path:
        _save(session, path, variables)


def _quantize(
    files: ModelFiles, plan: Plan, part: int, pool: ThreadPoolExecutor
) -> tuple[np.ndarray, np.ndarray]:
    sources = [files.tensors[name] for name in plan.sources]

    def quantize_block(first: int) -> tuple[np.ndarray, np.ndarray]:
        rows = np.concatenate([*_pieces(sources, plan, part, first)], dtype=np.float32)
        try:
            padded = np.pad(rows, [(0, 0), (0, plan.packed.padding)])
            return popxl.quantize(padded.T, plan.bits, GROUP_SIZE)
        except ValueError as error:
            names = " or ".join(plan.sources)
            raise InputError(f"Cannot quantise {names} of '{files.source}': {error}") from None

    blocks = pool.map(quantize_block, range(0, sum(plan.packed.widths), BLOCK_COLUMNS))
    codes, scales = zip(*blocks, strict=True)
    return np.concatenate(codes), np.concatenate(scales, axis=1)


def _pieces(
    sources: Sequence[StoredTensor], plan: Plan, part: int, first: int
) -> Iterator[np.ndarray]:
    """Yield what each source gives to one block of the outputs of one replica."""
    inputs = sources[0].shape[INPUTS] // plan.parts
    columns = slice(part * inputs, (part + 1) * inputs) if plan.axis == INPUTS else slice(None)
    for source, width in zip(sources, plan.packed.widths, strict=True):
        start, stop = max(first, 0), min(first + BLOCK_COLUMNS, width)
        offset = part * width if plan.axis == OUTPUTS else 0
        if start < stop:
            yield source[offset + start : offset + stop, columns]
        first -= width


def _cached_path(files: ModelFiles, plans: Sequence[Plan]) -> Path | None:
    """Return a name in two parts: what is quantised and how, and which version of it."""
    shards = sorted({tensor.path.absolute() for tensor in files.tensors.values()})
    layout = [(plan.packed.codes.name, *plan[1:]) for plan in plans]
    states = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, shards)]
    keys = (shards, layout), (states, popxl.__version__)
    name = "-".join(hashlib.sha256(repr(key).encode()).hexdigest()[:16] for key in keys)
    folder = cache_folder()
    return folder and folder / "quantized" / f"{name}.safetensors"


def _save(session: popxl.Session, path: Path, variables: list[Any]) -> None:
    try:
        # With a generous umask, the cache of executables would refuse this folder.
        path.parent.parent.mkdir(0o755, parents=True, exist_ok=True)
        for outdated in path.parent.glob(f"{path.name.partition('-')[0]}-*"):
            outdated.unlink(missing_ok=True)
        session.save_variables(path, variables)
    except OSError as error:
        warnings.warn(
            f"The quantised weights cannot be kept for next time: {error}. Set POPXL_CACHE_DIR to "
            "a folder that you can write.",
            stacklevel=1,
        )
