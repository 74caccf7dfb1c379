"""A model on the Hugging Face hub. What its cache holds is used without asking the network.

The hub's client takes longer to import than a cached model takes to load, so it is imported only
for a download, and the cache is read by its documented layout.
"""

import contextlib
from pathlib import Path

from huggingface_hub import constants

from popxl_models._settings import InputError

PATIENCE_SECONDS = 10


class HubModel:
    """The files of one commit of a model: the cached one if there is one, or else the latest."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._cache = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        self._has_asked = False
        self._outage: ConnectionError | None = None

    def find(self, file: str, is_optional: bool) -> Path | None:
        """Return a file, downloading it if need be, or None if the model has none of that name.

        That an optional file is absent is noted in the cache, and believed from then on.

        Raises:
            ConnectionError: If the hub is needed and cannot be reached.
        """
        if (path := self.cached(file)) or (is_optional and self._entry(".no_exist", file)):
            return path
        from huggingface_hub import hf_hub_download

        self._require_hub()
        try:
            return Path(hf_hub_download(self._name, file, revision=self._commit()))
        except Exception as error:  # The HTTP client's errors have no class in common.
            if _status(error) != 404:
                raise OSError(
                    f"The download of {file} of '{self._name}' failed: {_cause(error)}. Try "
                    "again: the files that are complete are kept."
                ) from None
        # The client makes this note too, unless a mirror leaves out the hub's headers.
        if is_optional and (commit := self._commit()):
            with contextlib.suppress(OSError):
                (notes := self._cache / ".no_exist" / commit).mkdir(parents=True, exist_ok=True)
                (notes / file).touch()
        return None

    def cached(self, file: str) -> Path | None:
        """Return a file if it has been downloaded."""
        return self._entry("snapshots", file)

    def _entry(self, kind: str, file: str) -> Path | None:
        commit = self._commit()
        return path if commit and (path := self._cache / kind / commit / file).is_file() else None

    def _commit(self) -> str | None:
        reference = self._cache / "refs" / "main"
        return reference.read_text().strip() or None if reference.is_file() else None

    def _require_hub(self) -> None:
        """Ask once, and briefly. Left to itself, the client retries each file for minutes."""
        if not self._has_asked:
            self._outage, self._has_asked = self._ask(), True
        if self._outage:
            raise self._outage

    def _ask(self) -> ConnectionError | None:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        try:
            url = hf_hub_url(self._name, "config.json")
            if not get_hf_file_metadata(url, timeout=PATIENCE_SECONDS).commit_hash:
                raise OSError("something else answers at that address")
        except errors.RemoteEntryNotFoundError:
            pass
        except errors.GatedRepoError:
            raise InputError(
                f"'{self._name}' is a gated model. Ask for access on its page at "
                f"{constants.ENDPOINT}, and log in with `hf auth login`."
            ) from None
        except Exception as error:
            if isinstance(error, errors.HFValidationError) or _status(error) in (401, 404):
                raise InputError(
                    f"'{self._name}' is neither a folder nor a model at {constants.ENDPOINT}. "
                    "Check the spelling. For a private model, log in with `hf auth login`."
                ) from None
            return ConnectionError(
                f"Cannot reach the hub at {constants.ENDPOINT} to download '{self._name}': "
                f"{_cause(error)}. Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or give the "
                "model's folder."
            )
        return None


def _status(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, if there was an answer."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or (_status(error.__cause__) if error.__cause__ else None)


def _cause(error: BaseException) -> str:
    if status := _status(error):
        return f"it answers with status {status}"
    return str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".") or repr(error)
