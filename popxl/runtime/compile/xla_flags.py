"""The user's `XLA_FLAGS`, and merging a target's options with them.

An option of one compilation overrides the flag of the same name. So where the user has set a flag,
our option is left out, except that the lists of disabled passes are joined.
"""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from popxl._base.jax_internals import flags_in_force
from popxl._base.log import Logger

_DISABLED, _ONLY = "xla_disable_hlo_passes", "xla_enable_hlo_passes_only"

# What goes wrong when one of these flags is switched on.
_HAZARDS = {
    "xla_allow_excess_precision": "a cast to a narrower type and back may be dropped",
    "xla_cpu_enable_fast_math": "arithmetic may be regrouped",
    "xla_cpu_experimental_ynn_fusion_type": "reductions may drop casts and NaN, or sum wrongly",
    "xla_gpu_enable_fast_min_max": "minima and maxima may drop NaN",
    "xla_gpu_shard_autotuning": "an instance may wait forever for one that hit the cache",
}

_log = Logger("session")


def user_flags() -> list[tuple[str, str]]:
    """Return the names and values, sorted, without the flags that only write debugging files."""
    text = os.environ.get("XLA_FLAGS", "").strip()
    if os.path.isfile(text):  # XLA takes the name of a file of flags too.
        text = os.fsdecode(Path(text).read_bytes())
    words = re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", text)
    parts = (word.removeprefix("--").partition("=") for word in words)
    flags = [(name, value.strip("'\"") if equals else "true") for name, equals, value in parts]
    # Repeats of one flag keep their order, because the last one wins.
    return sorted((f for f in flags if not f[0].startswith("xla_dump_")), key=lambda f: f[0])


def merged(ours: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options under which both `ours` and the user's flags apply."""
    given, theirs = dict(user_flags()), flags_in_force()
    options = {name: value for name, value in ours.items() if name not in (*given, _DISABLED)}
    disabled = ours.get(_DISABLED, "").split(",")
    only = ",".join(name for name in theirs.only_passes.split(",") if name not in disabled)
    joined = ",".join(filter(None, [theirs.disabled_passes, *disabled]))
    return options | {_ONLY: only, _DISABLED: "" if only else joined}  # XLA aborts if it has both.


def warn_of_hazards() -> None:
    """Warn, once in a process, of each flag that switches off one of popxl's guarantees."""
    for name, value in dict(user_flags()).items():
        if name in _HAZARDS and value.lower() not in ("false", "0", ""):
            _warn_once(name)


@functools.cache
def _warn_once(name: str) -> None:
    _log.warn(f"XLA_FLAGS has --{name}, so {_HAZARDS[name]}. Remove it to rule that out.")
