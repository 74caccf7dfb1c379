"""A Session that knows its streams and its variables by name, and keeps checkpoints."""

import functools
import importlib
import logging
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

import popxl
from popxl._base.host_data import as_array
from popxl.session import h2dStreamBufferMaps
from popxl.streams import DeviceToHostStream, HostToDeviceStream
from popxl.tensor import Variable
from popxl_addons import _checkpoint_files as files
from popxl_addons import _checkpoint_folder as layout
from popxl_addons import _memmap_resume as resume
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
        max_checkpoints: How many checkpoints of each series this session keeps. A series is the
            folders that share a parent, and whose names differ only in digits.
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
        self.__saved: dict[tuple[Path, str], dict[Path, layout.Written]] = {}  # Oldest first.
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
        on_success = self.__count_step if entry_point is None else None
        return self._run(inputs, downcast_inputs, entry_point, on_success)

    def __count_step(self) -> None:
        self.session_state["steps"] = self.session_state.get("steps", 0) + 1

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
        self._load({t: data[source] for t, source in sources.items()})

    def save_checkpoint(self, checkpoint_dir: _Folder) -> None:
        """Save `state`, `session_state` and the dataloader, to a folder or to `wandb://<name>`.

        A checkpoint that is there is replaced in one step. Then those beyond `max_checkpoints`
        that this session saved are deleted. With several instances, all must call it, and the first
        writes. It refuses what `Session.save_variables` does.
        """
        artifact, variables = _artifact_name(checkpoint_dir), self.__variables_to_save()
        target, weights = _resolved(checkpoint_dir), [t._weight for t in variables.values()]

        def is_taken() -> bool:
            return not artifact and layout.holds_checkpoint(target)

        saving = self._saving(weights, checkpoint_dir, is_taken)
        with timer("Saving checkpoint"), saving as (read, is_suspect):
            session_state = files.encode_session_state(self.session_state)
            arrays = {key: read(t._weight) for key, t in variables.items()}

            def fill(folder: Path) -> None:
                (folder / layout.MODEL).mkdir()
                for key, data in arrays.items():
                    file, path = (
                        resume.file_of(variables[key]),
                        folder / layout.MODEL / f"{key}.npz",
                    )
                    files.write_archive(path, data, file.name if file else "")
                if self.__dataloader is not None:
                    self.__dataloader.save(str(folder / layout.DATALOADER))
                (folder / layout.SESSION_INFO).write_text(session_state, encoding="ascii")

            def save() -> None:
                if artifact:
                    _upload(artifact, fill)
                    return
                mapped = filter(None, map(resume.file_of, self.ir.main_graph.variables))
                written = layout.replace(target, fill, set(map(_resolved, mapped)))
                if not is_suspect:  # A good checkpoint must not make room for it.
                    self.__rotate(target, written)

            on_first_instance(self.ir, "save a checkpoint", save)

    def __variables_to_save(self) -> dict[str, Variable]:
        variables = self.__variables()
        for key, t in variables.items():
            if os.sep in key:
                raise ValueError(f"The key {key!r} of `state` cannot be a file's name. Rename it.")
            if not isinstance(t, Variable):
                raise TypeError(f"`state` can hold only variables, but its '{key}' is {t!r}.")
            if t.ir is not self.ir:
                raise ValueError(f"'{key}' of `state` belongs to another Ir, {t.ir}.")
        return variables

    def __rotate(self, newest: Path, written: layout.Written) -> None:
        series = self.__saved.setdefault((newest.parent, re.sub(r"\d", "", newest.name)), {})
        series.pop(newest, None)
        series[newest] = written
        for old in list(series)[: -self.max_checkpoints]:
            try:
                layout.remove(old, series.pop(old))
            except OSError as error:
                _log.warning(f"The old checkpoint {old} could not be deleted: {error}")

    def load_checkpoint(
        self, checkpoint_dir: _Folder, report_missing: _Report = "warn", skip_memmap: bool = False
    ) -> None:
        """Load what `save_checkpoint` saved. If anything is refused, nothing changes.

        Args:
            checkpoint_dir: A folder, or `wandb://<name>`.
            report_missing: Whether keys on one side only are ignored, logged or a ValueError.
                `"warn"` too refuses a checkpoint that matches no key, or that is just incomplete.
            skip_memmap: Whether to leave out the variables that are backed by a `np.memmap`.
        """
        source, variables = _local_copy(checkpoint_dir), self.__variables()
        with timer("Loading checkpoint"), self._turn(), layout.reading(source) as folder:
            paths, raw = layout.model_files(folder, ".npz"), layout.model_files(folder, ".npy")
            notes = resume.notes_beside(variables)
            not_restored = {key for keys in notes.values() for key in keys}
            for key, t in list(variables.items()):
                if skip_memmap and t._memmap_arr is not None and key not in not_restored:
                    del variables[key]
                    paths.pop(key, None)
                elif t.name in raw:
                    paths.setdefault(key, raw[t.name])
            if report_missing == "warn":
                _refuse_misfit(variables, checkpoint_dir, paths)
            _compare_keys("variables", variables, checkpoint_dir, paths, report_missing)
            arrays = {t: _checked_data(paths[k], t) for k, t in variables.items() if k in paths}
            state = self.__session_state_in(folder, checkpoint_dir, report_missing)
            if self.__dataloader is not None:
                self.__dataloader.resume(filename=str(folder / layout.DATALOADER))
            self._load(arrays)
            self.session_state = state
            for note in notes:
                note.unlink(missing_ok=True)

    def __session_state_in(self, folder: Path, source: object, report: _Report) -> dict[str, Any]:
        if not (folder / layout.SESSION_INFO).exists():
            _log.warning(f"{source} has no {layout.SESSION_INFO}, so the steps count from 0.")
            return {"steps": 0}
        state = files.read_session_state(folder / layout.SESSION_INFO)
        _compare_keys("session state", self.session_state, source, state, report)
        return state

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
    """Fill `memmap_dir` from a checkpoint, before the variables are made.

    `load_checkpoint(..., skip_memmap=True)` then loads only what this could not restore.
    """
    with layout.reading(_local_copy(checkpoint_dir)) as folder:
        resume.restore(folder, _resolved(memmap_dir))


def _checked_data(path: Path, variable: Variable) -> Any:
    """Return the data, or what reads it again if it is for a file. Those may exceed the memory."""
    data = files.read_variable(path, variable)
    if variable._memmap_arr is None or path.suffix != ".npz":
        return data
    return functools.partial(files.read_variable, path, variable)


def _refuse_misfit(ours: Collection[str], source: object, theirs: Collection[str]) -> None:
    absent = [key for key in ours if key not in theirs]
    if absent and (len(absent) == len(ours) or all(key in ours for key in theirs)):
        raise ValueError(
            f"{source} is incomplete, or of another model: it lacks {absent}. To load the rest, "
            'pass `report_missing="none"`.'
        )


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
