import pytest

import popxl_models
from tests.models.tiny import save_model


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    """Keep the tests out of the user's own cache, and let them share their executables."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POPXL_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "models_cache"))
        yield


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def model(plain, cache):
    with popxl_models.load(plain, "float32") as loaded:
        yield loaded
