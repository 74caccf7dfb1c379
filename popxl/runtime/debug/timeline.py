"""Recording when XLA's kernels run."""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax


class Event(NamedTuple):
    """One execution of an instruction. Times are in nanoseconds."""

    instruction: str
    device: int
    start: int
    end: int


def record(run: Callable[[], object], module: str) -> tuple[list[Event], float]:
    """Call `run`. Return the events of the XLA module of that name, and the seconds taken."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory(prefix="popxl-profile-") as folder:
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError as error:
            raise RuntimeError(
                f"JAX's profiler could not be started ({error}). If it is running already, call "
                "`profile` outside `jax.profiler.trace`."
            ) from None
        try:
            start = time.perf_counter()
            run()
            seconds = time.perf_counter() - start
        finally:
            jax.profiler.stop_trace()
        (path,) = Path(folder).rglob("*.xplane.pb")
        with warnings.catch_warnings():
            # jaxlib's own iterator types set this off.
            warnings.filterwarnings("ignore", "builtin type .* has no __module__")
            events = _events(jax.profiler.ProfileData.from_file(str(path)), module)
            return sorted(events, key=lambda event: event.start), seconds


def _events(data: jax.profiler.ProfileData, module: str) -> Iterator[Event]:
    # A kernel that goes on in other threads has a second event where it ends, with the same id.
    started: list[tuple[Event, object]] = []
    ends: dict[object, int] = {}
    for plane in data.planes:
        for event in (event for line in plane.lines for event in line.events):
            stats, start = dict(event.stats), int(event.start_ns)
            if "_c" in stats and event.name.startswith("end: "):
                ends[stats["_c"]] = start
            elif "hlo_op" in stats and stats.get("hlo_module") == module:
                device = stats.get("device_ordinal", _number_of(plane.name))
                found = Event(stats["hlo_op"], device, start, start + int(event.duration_ns))
                started.append((found, stats.get("_p")))
    for found, identity in started:
        yield found._replace(end=ends.get(identity, found.end))


def _number_of(plane: str) -> int:
    number = plane.rpartition(":")[2]
    return int(number) if number.isdigit() else 0
