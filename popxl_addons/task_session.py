"""A Session that knows its streams and its variables by name, and keeps checkpoints."""

import importlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

import popxl
from popxl._base.atomic_file import replacing
from popxl._base.host_data import as_array
from popxl.session import h2dStreamBufferMaps
from popxl.streams import DeviceToHostStream, HostToDeviceStream
from popxl.tensor import Variable
from popxl_addons import _checkpoint_files as files
from popxl_addons import _checkpoint_folder as layout
from popxl_addons._instances import on_first_instance
from popxl_addons.named_tensors import NamedTensorData, NamedTensors
from popxl_addons.streams import InputStreams, OutputStreams
from popxl_addons.utils import timer

__all__ = ["TaskSession", "initialise_memmap_dir_from_checkpoint", "write_variables_pb"]

_Folder = str | os.PathLike[str]
_Report = Literal["none", "warn", "error"]

_WANDB, _ARTIFACT_TYPE = "wandb://", "checkpoints"

_log = logging.getLogger(__name__)


class TaskSession(popxl.Session):
    """A `popxl.Session` with named streams and variables, a count of steps, and checkpoints.

    Args:
        inputs: The input streams, as `InputStreams` or any iterable.
        outputs: The output streams, likewise.
        state: The variables that checkpoints hold. It can be assigned later.
        max_checkpoints: How many of the checkpoints that this session saves are kept.
        *args: Those of `popxl.Session`, like `**kwargs`.

    Attributes:
        session_state: What checkpoints hold besides variables. `run` counts its `"steps"`.
    """

    def __init__(
        self,
        inputs: InputStreams | Iterable[HostToDeviceStream],
        outputs: OutputStreams | Iterable[DeviceToHostStream],
        state: NamedTensors,
        max_checkpoints: int = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if max_checkpoints < 1:
            raise ValueError(f"`max_checkpoints` must be at least 1, but is {max_checkpoints}.")
        if not isinstance(inputs, InputStreams):
            inputs = InputStreams.from_streams(inputs)
        if not isinstance(outputs, OutputStreams):
            outputs = OutputStreams.from_streams(outputs)
        self.inputs, self.outputs = inputs, outputs
        self.state, self.max_checkpoints = state, max_checkpoints
        self.session_state: dict[str, Any] = {"steps": 0}
        self.__dataloader: Any = None
        self.__saved: dict[Path, layout.Written] = {}  # Oldest first.
        with timer("PopXL compilation"):
            super().__init__(*args, **kwargs)

    @property
    def dataloader(self) -> Any:
        """What checkpoints call `save(path)` and `resume(filename=path)` on. At first, None."""
        if self.__dataloader is None:
            _log.warning("No dataloader is set, so training cannot be resumed from a checkpoint.")
        return self.__dataloader

    @dataloader.setter
    def dataloader(self, dataloader: Any) -> None:
        if not (hasattr(dataloader, "save") and hasattr(dataloader, "resume")):
            raise ValueError(
                f"A dataloader must have the methods `save` and `resume`, but "
                f"{type(dataloader).__name__} does not."
            )
        self.__dataloader = dataloader

    def add_session_state_info(self, info: Mapping[str, Any]) -> None:
        """Update `session_state`."""
        self.session_state.update(info)

    def run(
        self,
        inputs: h2dStreamBufferMaps | None = None,
        downcast_inputs: bool = True,
        *,
        entry_point: str | None = None,
    ) -> dict[DeviceToHostStream, np.ndarray]:
        """Like `Session.run`. A run of the main graph that succeeds counts as a step."""
        outputs = super().run(inputs, downcast_inputs, entry_point=entry_point)
        if entry_point is None:
            self.session_state["steps"] = self.session_state.get("steps", 0) + 1
        return outputs

    def __variables(self) -> dict[str, Any]:
        return dict(self.state.to_dict())

    def get_named_tensors_data(self) -> NamedTensorData:
        """Return the data of `state`, under the same keys. See `Session.get_tensors_data`."""
        variables = self.__variables()
        data = self.get_tensors_data(variables.values())
        return NamedTensorData.from_dict({key: data[t] for key, t in variables.items()})

    def load_from_session(self, src: "TaskSession", report_missing: _Report = "none") -> None:
        """Copy the variables whose keys are in the `state` of both sessions.

        `report_missing` says whether other keys are ignored, logged or a ValueError.
        """
        ours, theirs = self.__variables(), src.state.to_dict()
        _compare_keys("variables", ours, "the source session", theirs, report_missing)
        sources = {ours[key]: theirs[key] for key in ours if key in theirs}
        data = src.get_tensors_data(sources.values())
        self.write_variables_data({t: data[source] for t, source in sources.items()})

    def save_checkpoint(self, checkpoint_dir: _Folder) -> None:
        """Save `state`, `session_state` and the dataloader, to a folder or to `wandb://<name>`.

        A checkpoint that is there is replaced whole, or not at all. Then those beyond
        `max_checkpoints` that this session saved are deleted. With several instances, all must call
        it, and the first writes.
        """
        artifact, variables = _artifact_name(checkpoint_dir), self.__variables_to_save()
        session_state = files.encode_session_state(self.session_state)
        with timer("Saving checkpoint"), self._saving(checkpoint_dir) as read:
            arrays = {key: read(t._weight) for key, t in variables.items()}

            def fill(folder: Path) -> None:
                (folder / layout.MODEL).mkdir()
                for key, data in arrays.items():
                    files.write_archive(folder / layout.MODEL / f"{key}.npz", data)
                if self.__dataloader is not None:
                    self.__dataloader.save(str(folder / layout.DATALOADER))
                (folder / layout.SESSION_INFO).write_text(session_state, encoding="ascii")

            on_first_instance(
                self.ir,
                "save a checkpoint",
                lambda: _upload(artifact, fill) if artifact else self.__save(checkpoint_dir, fill),
            )

    def __variables_to_save(self) -> dict[str, Variable]:
        variables = self.__variables()
        for key, t in variables.items():
            if os.sep in key:
                raise ValueError(f"The key {key!r} of `state` cannot be a file's name. Rename it.")
            if not isinstance(t, Variable):
                raise TypeError(f"`state` can hold only variables, but its '{key}' is {t!r}.")
            if t.ir is not self.ir:
                raise ValueError(f"'{key}' of `state` belongs to {t.ir}, not to {self.ir}.")
        return variables

    def __save(self, checkpoint_dir: _Folder, fill: Callable[[Path], None]) -> None:
        folder = _resolved(checkpoint_dir)
        memmaps = (t._memmap_arr for t in self.ir.main_graph.variables)
        in_use = {_resolved(m.filename) for m in memmaps if m is not None and m.filename}
        written = layout.replace(folder, fill, in_use)
        self.__saved.pop(folder, None)
        self.__saved[folder] = written
        for old in list(self.__saved)[: -self.max_checkpoints]:
            try:
                layout.remove(old, self.__saved.pop(old))
            except OSError as error:
                _log.warning(f"The old checkpoint {old} could not be deleted: {error}")

    def load_checkpoint(
        self, checkpoint_dir: _Folder, report_missing: _Report = "warn", skip_memmap: bool = False
    ) -> None:
        """Load what `save_checkpoint` saved. If anything is refused, nothing changes.

        Args:
            checkpoint_dir: A folder, or `wandb://<name>`.
            report_missing: Whether keys on one side only are ignored, logged or a ValueError.
            skip_memmap: Whether to leave out the variables that are backed by a `np.memmap`.
        """
        with timer("Loading checkpoint"), layout.reading(_local_copy(checkpoint_dir)) as folder:
            variables, paths = self.__variables(), layout.model_files(folder, ".npz")
            raw = layout.model_files(folder, ".npy")
            for key, t in list(variables.items()):
                if skip_memmap and t._memmap_arr is not None:
                    del variables[key]
                    paths.pop(key, None)
                elif t.name in raw:
                    paths.setdefault(key, raw[t.name])
            _compare_keys("variables", variables, checkpoint_dir, paths, report_missing)
            arrays = {
                t: files.read_variable(paths[k], t) for k, t in variables.items() if k in paths
            }
            state = files.read_session_state(folder / layout.SESSION_INFO)
            _compare_keys(
                "session state", self.session_state, checkpoint_dir, state, report_missing
            )
            if self.__dataloader is not None:
                self.__dataloader.resume(filename=str(folder / layout.DATALOADER))
            self.write_variables_data(arrays)
            self.session_state = state

    def wandb_histogram(self, name: str, step: int, data: Any) -> None:
        """Log a histogram of the finite values of `data` to `wandb`, and a count of the others."""
        wandb, array = importlib.import_module("wandb"), as_array(data).ravel()
        values = array.view(popxl.dtype.as_dtype(array.dtype)._native).astype(np.float32)
        finite = values[np.isfinite(values)]
        entries = {
            f"{name}:histogram": wandb.Histogram(finite),
            f"{name}:not_finite": values.size - finite.size,
        }
        wandb.log(entries, step=step)

    def wandb_variable_histograms(self, step: int = 0) -> None:
        """Call `wandb_histogram` for every variable of the Ir, under its name."""
        for t, data in self.get_tensors_data(self.ir.main_graph.variables).items():
            self.wandb_histogram(t.name, step, data)


def write_variables_pb(session: popxl.Session, weights: Mapping[Variable, Any]) -> None:
    """Do what `session.write_variables_data(weights)` does."""
    session.write_variables_data(weights)


def initialise_memmap_dir_from_checkpoint(checkpoint_dir: _Folder, memmap_dir: _Folder) -> None:
    """Copy the raw files of an old checkpoint into `memmap_dir`, before the variables are made."""
    target = _resolved(memmap_dir)
    with layout.reading(_local_copy(checkpoint_dir)) as folder:
        target.mkdir(parents=True, exist_ok=True)
        for path in layout.model_files(folder, ".npy").values():
            with replacing(target / path.name) as draft:
                shutil.copyfile(path, draft)


def _compare_keys(
    what: str, ours: Collection[str], source: object, theirs: Collection[str], report: _Report
) -> None:
    if report not in get_args(_Report):
        raise ValueError(f"`report_missing` is {report!r}, but must be one of {get_args(_Report)}.")
    absent, spare = [k for k in ours if k not in theirs], [k for k in theirs if k not in ours]
    if report == "none" or not (absent or spare):
        return
    message = (
        f"The keys of the {what} differ. Missing from {source}: {absent}. Missing from this "
        f"session: {spare}."
    )
    if report == "error":
        raise ValueError(message)
    _log.warning(message)


def _resolved(path: _Folder) -> Path:
    return Path(path).expanduser().resolve()


def _artifact_name(checkpoint_dir: _Folder) -> str | None:
    text = os.fspath(checkpoint_dir)
    if text == _WANDB:
        raise ValueError(f"{_WANDB} must be followed by the name of an artifact.")
    return text.removeprefix(_WANDB) if text.startswith(_WANDB) else None


def _upload(name: str, fill: Callable[[Path], None]) -> None:
    wandb = importlib.import_module("wandb")
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder))
        artifact = wandb.Artifact(name=name, type=_ARTIFACT_TYPE)
        artifact.add_dir(folder)
        wandb.log_artifact(artifact)


def _local_copy(checkpoint_dir: _Folder) -> Path:
    if name := _artifact_name(checkpoint_dir):
        artifact = importlib.import_module("wandb").use_artifact(name, type=_ARTIFACT_TYPE)
        return Path(artifact.download())
    return _resolved(checkpoint_dir)
