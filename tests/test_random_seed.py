import numpy as np
import pytest

import popxl
from popxl.random_seed import MAX_UINT64, two_uint32_to_uint64, uint64_to_two_uint32


def test_seeds_are_one_numpy_draw_with_the_high_word_first():
    draws = np.random.default_rng(47).integers(0, 2**64 - 1, 24, np.uint64, endpoint=True)
    expected = np.uint32([(int(n) >> 32, int(n) & 0xFFFFFFFF) for n in draws]).reshape(2, 3, 4, 2)
    np.testing.assert_array_equal(popxl.create_seeds(42, 5, 2, 3, 4), expected, strict=True)


def test_axes_of_size_one_are_removed():
    assert popxl.create_seeds(0).shape == (2,)
    assert popxl.create_seeds(0, batches_per_step=3, replicas=4).shape == (3, 4, 2)


@pytest.mark.parametrize(
    ("number", "words"), [(0, (0, 0)), (2**32 + 7, (1, 7)), (MAX_UINT64, (2**32 - 1, 2**32 - 1))]
)
def test_words_split_and_join(number, words):
    assert uint64_to_two_uint32(np.uint64(number)) == words
    assert two_uint32_to_uint64(*np.uint32(words)) == number


@pytest.mark.parametrize("word", [-1, 2**32])
def test_numbers_out_of_range_are_refused(word):
    with pytest.raises(ValueError):
        uint64_to_two_uint32(word * 2**32)
    with pytest.raises(ValueError):
        two_uint32_to_uint64(word, 0)
    with pytest.raises(ValueError):
        two_uint32_to_uint64(0, word)
