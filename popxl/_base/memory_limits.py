"""How much memory this process may use: the host's, less what a container or `ulimit` denies it."""

import contextlib
import math
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The files of a control group's limit and use, in either version.
_GROUP_FILES = {
    "": ("", "memory.max", "anon"),
    "memory": ("memory", "memory.limit_in_bytes", "total_rss"),
}


class Limit(NamedTuple):
    """In bytes. Pages of files do not count as used, since the system can take them back.

    Attributes:
        counts_untouched: Whether memory counts as soon as it is mapped.
    """

    name: str
    total: float
    used: float
    counts_untouched: bool = False


def limits() -> list[Limit]:
    """Return all that are known. Outside Linux, none may be."""
    found = []
    with contextlib.suppress(OSError, LookupError, ValueError):
        for limit in _limits():
            found.append(limit)
    return found


def free_bytes() -> float:
    """Return how much more this process can take without swapping."""
    swap = _numbers(Path("/proc/meminfo")).get("SwapTotal", 0) if limits() else 0
    return min(
        (each.total - each.used - swap * (not each.counts_untouched) for each in limits()),
        default=math.inf,
    )


def _limits() -> Iterator[Limit]:
    host, own = (_numbers(Path("/proc", name)) for name in ("meminfo", "self/status"))
    swap = host["SwapTotal"]
    yield Limit(
        "the host's memory", host["MemTotal"] + swap, host["MemTotal"] - host["MemAvailable"]
    )
    for name, kind, used in (
        ("-d", resource.RLIMIT_DATA, "VmData"),
        ("-v", resource.RLIMIT_AS, "VmSize"),
    ):
        if (total := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield Limit(f"`ulimit {name}`", total, own[used], counts_untouched=True)
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in _GROUP_FILES:
            root, limit, used = _GROUP_FILES[controller]
            for group in Path(path), *Path(path).parents:
                folder = Path("/sys/fs/cgroup", root, *group.parts[1:])
                if (folder / limit).exists() and (text := (folder / limit).read_text()) != "max\n":
                    taken = _numbers(folder / "memory.stat")[used]
                    yield Limit("its control group", int(text) + swap, taken)


def _numbers(path: Path) -> dict[str, int]:
    lines = (line.replace(":", " ").split() for line in path.read_text().splitlines())
    return {
        w[0]: int(w[1]) * (1024 if w[2:] == ["kB"] else 1)
        for w in lines
        if w[1:] and w[1].isdigit()
    }
