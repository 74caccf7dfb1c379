import pytest

from popxl._base import fallback


@pytest.fixture(autouse=True)
def no_rewrite_fails_unnoticed():
    """A rewrite that fails only warns and leaves the values right, so no other check sees it."""
    yield
    failed = sorted(fallback.switched_off)
    fallback.switched_off.clear()
    assert failed == []
