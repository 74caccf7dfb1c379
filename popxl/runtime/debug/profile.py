"""Where the time and the temporary memory of a run go, in the user's names."""

import itertools
import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from popxl._base.amounts import with_prefix
from popxl.runtime.debug.attribution import Attribution, Numbering, Source
from popxl.runtime.debug.hlo import Instruction
from popxl.runtime.debug.timeline import Event

_ROWS_SHOWN = 25
_CONTROL_FLOW = ("call", "while", "conditional")


class Cost(NamedTuple):
    """A row of a profile, as a total over this process's devices.

    Attributes:
        seconds: The time of the row's kernels. One that fuses several ops is split among them.
        temporary_bytes: How much temporary memory holds one of the row's results at some time.
            Rows take turns with the same memory, so they do not add up.
    """

    seconds: float
    temporary_bytes: int


class _Kernel(NamedTuple):
    """An event, and the share of each op in it, the largest first."""

    event: Event
    shares: dict[Source, float]


class Profile:
    """The result of `Session.profile`. It shows as a table of the dearest scopes and lines.

    Attributes:
        seconds: The time that the run took.
        by_scope: The `Cost` of each name scope, like `"block/attention"`, with the scopes and the
            calls inside it. `""` is the whole run. The dearest comes first.
        by_line: The same for each source line, like `"/home/me/train.py:12"`.
    """

    def __init__(
        self,
        instructions: list[Instruction],
        numbering: Numbering,
        events: Sequence[Event],
        seconds: float,
        devices: int,
    ) -> None:
        attribution = Attribution(instructions, numbering)
        seen = {event.instruction for event in events}
        shares = {
            each.name: attribution.shares(each)
            for each in instructions
            if each.name in seen and not _only_runs_others(each, seen)
        }
        self._kernels = [
            _Kernel(e, shares[e.instruction]) for e in events if e.instruction in shares
        ]

        nanoseconds = Counter[str]()
        for event, _ in self._kernels:
            nanoseconds[event.instruction] += event.end - event.start
        self._times: dict[Source, float] = defaultdict(float)
        for name, total in nanoseconds.items():
            for source, share in shares[name].items():
                self._times[source] += share * total * 1e-9
        self._addresses: dict[Source, list[range]] = defaultdict(list)
        for each in instructions:
            if each.name in shares:
                self._addresses[attribution.owner(each)] += each.temporaries

        self.seconds = seconds
        self.by_scope = self._costs(_scopes_around, devices)
        self.by_line = self._costs(lambda source: [source.line], devices)

    def _costs(self, rows_of: Callable[[Source], list[str]], devices: int) -> dict[str, Cost]:
        members = defaultdict(list)
        for source in dict.fromkeys([*self._times, *self._addresses]):
            for row in rows_of(source):
                members[row].append(source)
        costs = {
            row: Cost(
                sum(self._times.get(source, 0.0) for source in sources),
                devices
                * _covered(r for source in sources for r in self._addresses.get(source, ())),
            )
            for row, sources in members.items()
        }
        return dict(sorted(costs.items(), key=lambda item: -item[1].seconds))

    def __repr__(self) -> str:
        ops = defaultdict(list)
        for source in sorted(self._times, key=self._times.__getitem__, reverse=True):
            ops[source.line].append(source.op)
        scopes = {scope or "(all)": cost for scope, cost in self.by_scope.items()}
        lines = {
            f"{_shortened(line)}  {', '.join(dict.fromkeys(ops[line]))}".rstrip(): cost
            for line, cost in self.by_line.items()
        }
        tables = [self._table("Scope", scopes), self._table("Line", lines)]
        return "\n\n".join([f"One run took {self.seconds * 1e3:.3f} ms.", *tables])

    def _table(self, title: str, costs: dict[str, Cost]) -> str:
        whole = sum(self._times.values()) or 1
        # A row that takes much memory is shown however fast it is.
        largest = sorted(costs, key=lambda name: -costs[name].temporary_bytes)[: _ROWS_SHOWN // 5]
        shown = dict.fromkeys([*list(costs)[:_ROWS_SHOWN], *largest])
        rows = [f"{'Time (ms)':>10} {'Share':>6} {'Temporaries':>12}  {title}"]
        for name in shown:
            seconds, size = costs[name]
            memory = with_prefix(size, "B")
            rows.append(f"{seconds * 1e3:10.3f} {seconds / whole:6.1%} {memory:>12}  {name}")
        if len(costs) > len(shown):
            rows.append(f"{'':32}and {len(costs) - len(shown)} more")
        return "\n".join(rows)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the run's timeline as a JSON file that Perfetto opens."""
        trace: list[dict[str, Any]] = []
        for (device, lane), kernels in _lanes(self._kernels).items():
            track = {"pid": device + 1, "tid": 1000 * (device + 1) + lane}
            for kind, name in (("process", f"Device {device}"), ("thread", f"Lane {lane}")):
                trace.append({"ph": "M", "name": f"{kind}_name", "args": {"name": name}, **track})
            trace += [{"ph": "X", **each, **track} for each in _slices(kernels, 0)]
        Path(path).expanduser().write_text(json.dumps({"traceEvents": trace}), encoding="utf-8")


def _only_runs_others(instruction: Instruction, seen: set[str]) -> bool:
    """Whether this is control flow around kernels. XLA makes a single kernel of a small loop."""
    return instruction.opcode in _CONTROL_FLOW and any(p.name in seen for p in instruction.callees)


def _scopes_around(source: Source) -> list[str]:
    return ["/".join(source.scope[:depth]) for depth in range(len(source.scope) + 1)]


def _covered(ranges: Iterable[range]) -> int:
    """Return the size of the union of `ranges`."""
    size = end = 0
    for each in sorted(ranges, key=lambda each: each.start):
        size += max(0, each.stop - max(each.start, end))
        end = max(end, each.stop)
    return size


def _shortened(line: str) -> str:
    return line.removeprefix(os.path.join(os.getcwd(), ""))


def _lanes(kernels: Sequence[_Kernel]) -> dict[tuple[int, int], list[_Kernel]]:
    """Deal each device's kernels into lanes, so that those of one lane never overlap."""
    lanes: dict[tuple[int, int], list[_Kernel]] = defaultdict(list)
    for kernel in kernels:
        event, lane = kernel.event, 0
        while (taken := lanes[event.device, lane]) and taken[-1].event.end > event.start:
            lane += 1
        taken.append(kernel)
    return lanes


def _slices(kernels: Sequence[_Kernel], depth: int) -> Iterator[dict[str, Any]]:
    """Yield a slice for each kernel, inside one for each of its scopes from `depth` on."""

    def scope_of(kernel: _Kernel) -> tuple[str, ...]:
        return next(iter(kernel.shares)).scope[depth : depth + 1]

    for scope, group in itertools.groupby(kernels, scope_of):
        run = list(group)
        if scope:
            yield {"name": scope[0], "cat": "scope", **_span(run[0].event.start, run[-1].event.end)}
            yield from _slices(run, depth + 1)
            continue
        for event, shares in run:
            names = [_label(source) for source in shares]
            details = {"line": next(iter(shares)).line, "ops": names}
            yield {"name": names[0], "cat": "op", "args": details, **_span(event.start, event.end)}


def _label(source: Source) -> str:
    return f"{'/'.join([*source.scope, source.op])} ({os.path.basename(source.line)})"


def _span(start: int, end: int) -> dict[str, float]:
    return {"ts": start / 1e3, "dur": (end - start) / 1e3}
