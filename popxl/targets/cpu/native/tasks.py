"""Cutting a kernel's work into tasks that keep every thread busy to the end."""

import math
import os

# With several tasks each, a thread that starts late or runs slowly holds nobody up for long.
_TASKS_PER_THREAD = 8


def threads() -> int:
    """Return how many may share a kernel. The cache key covers it."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def wanted(work: int, least: int) -> int:
    """Return how many tasks to make of some work, each of no less than `least`."""
    return max(min(work // least, _TASKS_PER_THREAD * threads()), 1)


def part(length: int, parts: float, multiple: int) -> int:
    """Return the length of each of about `parts` even pieces, as a multiple of `multiple`."""
    return math.ceil(length / math.ceil(parts) / multiple) * multiple
