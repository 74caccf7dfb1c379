"""Making seeds on the host for the random ops."""

import numpy as np

MAX_UINT64 = 2**64 - 1
_WORD = 2**32


def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> np.ndarray:
    """Return independent seeds, drawn from `seed + offset`, to feed to a uint32 stream.

    The shape is `(batches_per_step, gradient_accumulation_factor, replicas, 2)` without its
    size-1 axes.
    """
    shape = (batches_per_step, gradient_accumulation_factor, replicas)
    generator = np.random.default_rng(seed + offset)
    draws = generator.integers(0, MAX_UINT64, size=shape, dtype=np.uint64, endpoint=True)
    return np.stack(np.divmod(draws, np.uint64(_WORD)), axis=-1).astype(np.uint32).squeeze()


def uint64_to_two_uint32(num: int) -> tuple[int, int]:
    """Return the high and low words of `num`."""
    if not 0 <= num <= MAX_UINT64:
        raise ValueError(f"`num` is {num}, but must be between 0 and 2**64 - 1.")
    return divmod(int(num), _WORD)


def two_uint32_to_uint64(a: int, b: int) -> int:
    """Return the number whose high word is `a` and whose low word is `b`."""
    if not (0 <= a < _WORD and 0 <= b < _WORD):
        raise ValueError(f"The words are {a} and {b}, but each must be between 0 and 2**32 - 1.")
    return int(a) * _WORD + int(b)
