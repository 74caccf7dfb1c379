"""The passes from a program to one pure function, in order.

| Function | Passes |
|---|---|
| `lower` | check, functionalise, plan storage, and a fold that finds the state's layout |
| `optimise` | keep recomputation, prune, inline, `target.early`, `target.fuse`, fold, |
| | hoist sums, order recomputation, one-way branches as loops, addresses, `target.late` |
| `expand.py` | from ops to primitives |
| `refine` | `target.layouts`, kernels, split the preparation off, required kernels, |
| | `target.memory`, fences |

`lower` finds the program's interface, which is all that an executable from the cache needs.
Each root is lowered on its own, and `share_state` then makes them agree on the state's layout.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from popxl._base.collector import collector_paused
from popxl.core.aliasing import Aliases
from popxl.core.call_graph import callees_first
from popxl.core.checks.ambiguity import check_ambiguity
from popxl.core.checks.validation import validate_body, validate_program
from popxl.core.ir import Body, Buffer, Kind, Node, Program, Slot, Value
from popxl.core.options import FloatMode
from popxl.core.verify import verify
from popxl.lowering import preparation
from popxl.lowering.addresses import by_address
from popxl.lowering.dumps import Dumps
from popxl.lowering.functionalise import sites
from popxl.lowering.functionalise.bodies import Functionaliser
from popxl.lowering.functionalise.faults import Bound, FaultSites
from popxl.lowering.functionalise.scope import COUNTER, Cursor, Key, Register, Scope, full
from popxl.lowering.functionalise.survey import Survey
from popxl.lowering.functionalise.tables import table_spec
from popxl.lowering.functionalise.watching import Watcher
from popxl.lowering.kernel import select_kernels
from popxl.lowering.one_way_branches import one_way_branches_as_loops
from popxl.lowering.recomputation import keep_recomputation, order_recomputation
from popxl.lowering.replicas.agreement import NEEDS_AGREEMENT, may_disagree
from popxl.lowering.replicas.collectives import groupings_of
from popxl.lowering.replicas.folding import fold_replicas
from popxl.lowering.replicas.placement import Placement
from popxl.lowering.replicas.sum_hoisting import hoist_sums
from popxl.lowering.storage_plan import fixed_variables, mapped_variables, patched_results
from popxl.lowering.target import Target
from popxl.ssa import verify as ssa_verify
from popxl.ssa.inline import inline_single_calls
from popxl.ssa.ir import Axes, Function, Pass, Temp, all_steps, varying_in
from popxl.ssa.prune import prune
from popxl.xla.fences import add_fences

Location = Value | Buffer | Register

_IEEE = FloatMode()


class State(NamedTuple):
    """An array that stays on the devices between runs: a variable, shard, buffer or counter."""

    location: Location
    temp: Temp


@dataclass(frozen=True)
class Lowered:
    """A root as the function `(*written, *read, *inputs) -> (*written, *outputs, *reports)`.

    Attributes:
        root: The main graph or an entry point.
        function: As it was functionalised, and so not yet folded.
        inputs, outputs: The streams, each as a table with a row for every transfer.
        reports: What else the host must know: the fault record, the token of the prints, and the
            cursors of the outputs whose number of rows depends on a branch.
        rows: How many rows of each output are always filled.
        stored: See `Survey`.
        fault_sites: What the fault record can refer to.
        compared: The nodes that check that the members of their group agree.
        certain_fault: A bound that every run would break, and the value that would break it.
        patched: The variables that `storage_plan.py` picks in any root with the same state.
        mapped: Likewise, those that are to stay in their files.
        fixed: The other variables that no root writes, for `preparation.py`.
    """

    root: Body
    function: Function
    placement: Placement
    transfers: int
    written: Sequence[State]
    read: Sequence[State]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    reports: Sequence[Key]
    rows: dict[Value, int]
    stored: Mapping[Buffer, Collection[int | None]]
    fault_sites: FaultSites
    floats: FloatMode
    compared: Collection[Node]
    certain_fault: tuple[Bound, int] | None
    patched: frozenset[Location]
    mapped: frozenset[Location] = frozenset()
    fixed: frozenset[Location] = frozenset()

    @property
    def state(self) -> list[State]:
        """All of it, in the order of the parameters."""
        return [*self.written, *self.read]


def lower_roots(
    program: Program, placement: Placement, floats: FloatMode = _IEEE
) -> dict[str | None, Lowered]:
    """Lower the main graph and each entry point. Beside entry points, the former may be empty."""
    roots, groupings = dict(program.roots), groupings_of(program)
    if len(roots) > 1 and not program.main.nodes:
        del roots[None]

    def lower_all(placement: Placement, floats: FloatMode, compared: set[Node]) -> list[Lowered]:
        placement = placement.split_for(groupings)
        return share_state([lower(root, placement, floats, compared) for root in roots.values()])

    compared: set[Node] = set()
    nodes = (node for body in program.bodies.values() for node in body.nodes)
    if program.replicas > 1 and any(node.op in NEEDS_AGREEMENT for node in nodes):
        # With all replicas on one device, folding proves which values they share.
        for folded in lower_all(Placement(program.replicas, 1), _IEEE, set()):
            compared |= _nodes_that_may_disagree(folded)
    return dict(zip(roots, lower_all(placement, floats, compared), strict=True))


def _nodes_that_may_disagree(lowered: Lowered) -> set[Node]:
    steps = all_steps(_folded(prune(lowered.function), lowered))
    return {
        step.node
        for step in steps
        if step.node and step.op in NEEDS_AGREEMENT and may_disagree(step, lowered.placement)
    }


def _folded(main: Function, lowered: Lowered) -> Function:
    state, placement = lowered.state, lowered.placement
    varying = varying_in(each.temp for each in state) + (placement.axes,) * len(lowered.inputs)
    return fold_replicas(main, varying, len(lowered.written), placement)


@collector_paused()
def lower(
    root: Body,
    placement: Placement,
    floats: FloatMode = _IEEE,
    compared: Collection[Node] = (),
    watchers: Mapping[Value, Watcher] | None = None,
) -> Lowered:
    """Check and lower `root`. Nothing is changed, and nothing traced."""
    program, bodies = root.program, callees_first(root)
    for body in bodies:
        verify(body)
    validate_program(program, bodies)
    aliases = {body: Aliases(body) for body in bodies}
    for body in bodies:
        validate_body(body, aliases[body])
        if program.options.enableInplaceAmbiguityChecking:
            check_ambiguity(body, aliases[body])

    survey = Survey(program, bodies, aliases)

    def functionalise(
        watchers: Mapping[Value, Watcher], checked: Collection[Node]
    ) -> Functionaliser:
        functionaliser = Functionaliser(survey, placement, watchers, checked, compared)
        for body in bodies:
            functionaliser.add(body, aliases[body])
        return functionaliser

    checked: set[Node] = set()
    if floats.is_checked:
        # Only what a run computes anyway is checked. A gradient that nothing uses may well be NaN.
        needed = prune(functionalise({}, ()).callees[root].function)
        checked = {step.node for step in all_steps(needed) if step.node}
    functionaliser = functionalise(watchers or {}, checked)
    main = functionaliser.callees[root]

    written = _locations(main.writes)
    locations = list(dict.fromkeys([*written, *_locations(main.reads)]))
    reports: list[Key] = [key for key in (Register.FAULT, Register.PRINTS) if key in main.writes]
    reports += [Cursor(s) for s in survey.outputs if survey.fewest[s] != survey.most[s]]
    function = _whole_run(main, survey, locations, len(written), reports)

    params = function.params
    if placement.fold > 1:
        # State that starts out equal on a device's replicas may still come to differ.
        uploaded = _varying_when_uploaded(program, placement)
        varying = tuple(uploaded[location] for location in locations) + (placement.axes,) * len(
            survey.inputs
        )
        params = fold_replicas(function, varying, len(written), placement).params

    state = [State(*pair) for pair in zip(locations, params, strict=False)]
    return Lowered(
        root,
        function,
        placement,
        int(root.transfers),
        state[: len(written)],
        state[len(written) :],
        list(survey.inputs),
        list(survey.outputs),
        reports,
        {stream: survey.fewest[stream] for stream in survey.outputs},
        survey.stored,
        functionaliser.fault_sites,
        floats,
        compared,
        survey.certain_fault(),
        frozenset(itertools.compress(written, patched_results(function, len(written)))),
    )


@collector_paused()
def share_state(roots: Sequence[Lowered]) -> list[Lowered]:
    """Return `roots` with one layout for each piece of state, so that all can run on one array.

    They may run in any order. So what one makes differ between replicas differs in all of them,
    where it may make more state differ in turn.
    """
    patched = frozenset[Any]().union(*(root.patched for root in roots))
    written = {location for root in roots for location, _ in root.written}
    mapped = mapped_variables(roots[0].root.program, written)
    fixed = fixed_variables(roots[0].root.program, written) - mapped
    roots = [replace(root, patched=patched, mapped=mapped, fixed=fixed) for root in roots]
    while True:
        joint: dict[Location, Axes] = {}
        for location, temp in (each for root in roots for each in root.state):
            joint[location] = joint.get(location, temp.varying) | temp.varying
        widened = [_widened(root, joint) for root in roots]
        if all(new is old for new, old in zip(widened, roots, strict=True)):
            return roots
        roots = widened


def _widened(lowered: Lowered, joint: Mapping[Location, Axes]) -> Lowered:
    """Return `lowered`, or a copy whose state varies at least as `joint` says."""
    state, written = lowered.state, len(lowered.written)
    varying = tuple(joint[location] for location, _ in state)
    if varying == varying_in(temp for _, temp in state):
        return lowered
    varying += (lowered.placement.axes,) * len(lowered.inputs)
    params = fold_replicas(lowered.function, varying, written, lowered.placement).params
    state = [State(each.location, temp) for each, temp in zip(state, params, strict=False)]
    return replace(lowered, written=state[:written], read=state[written:])


@collector_paused()
def optimise(
    lowered: Lowered,
    target: Target,
    dumps: Dumps | None = None,
    addressed: Collection[Location] = (),
) -> Function:
    """Return the program after all passes over ops, with tables for the `addressed` state."""
    placement, dumps = lowered.placement, dumps or Dumps()

    def fuse(main: Function) -> Function:
        return target.fuse(main, target.kernels, placement.fold)

    def fold(main: Function) -> Function:
        return _folded(main, lowered)

    def addresses(main: Function) -> Function:
        found = {
            i: isinstance(x, Buffer) for i, (x, _) in enumerate(lowered.state) if x in addressed
        }
        return by_address(main, found, len(lowered.written)) if found else main

    passes: list[Pass] = [keep_recomputation, prune, inline_single_calls]
    passes += [*target.early, fuse]
    if placement.replicas > 1:
        passes.append(fold)
    if placement.fold > 1:
        passes.append(hoist_sums)
    passes += [order_recomputation, one_way_branches_as_loops, addresses, *target.late]
    dumps.write("functionalise", lowered.function)
    ssa_verify.verify(lowered.function, "functionalise")
    return _run(passes, lowered.function, dumps)


@collector_paused()
def refine(
    expanded: Function,
    target: Target,
    dumps: Dumps | None = None,
    fixed: Collection[int] | None = None,
) -> tuple[Function, Function | None]:
    """Return the program after all passes over primitives. Run it under `tracing_settings`.

    Given the positions of its `fixed` parameters, the second result may be its preparation.
    """

    def kernels(main: Function) -> Function:
        found = None if fixed is None else preparation.fixed_temps(main, fixed)
        return select_kernels(main, target.kernels, are_required=False, fixed=found)

    def required_kernels(main: Function) -> Function:
        return select_kernels(main, target.kernels, are_required=True)

    dumps = dumps or Dumps()
    dumps.write("expand", expanded)
    ssa_verify.verify(expanded, "expand")
    selected = _run([*target.layouts, kernels], expanded, dumps)
    last = [required_kernels, *target.memory] + [add_fences] * target.is_fenced
    if fixed is None or not (halves := preparation.split(selected))[1].results:
        return _run(last, selected, dumps), None
    for function in halves:
        dumps.write("split", function)
        ssa_verify.verify(function, "split")
    return _run(last, halves[0], dumps), _run(last, halves[1], dumps)


def _run(passes: Sequence[Pass], function: Function, dumps: Dumps) -> Function:
    for run_pass in passes:
        before, function = function, run_pass(function)
        dumps.write(run_pass.__name__, function)
        if function is not before:
            ssa_verify.verify(function, run_pass.__name__)
    return function


def _locations(keys: Sequence[Key]) -> list[Location]:
    return [
        key
        for key in keys
        if key in (Register.ROUNDINGS, Register.STOP)
        or isinstance(key, Buffer)
        or (isinstance(key, Value) and key.kind is not Kind.STREAM)
    ]


def _whole_run(
    main: sites.Callee,
    survey: Survey,
    locations: Sequence[Location],
    written: int,
    reports: Sequence[Key],
) -> Function:
    """Wrap a root in a function that sets up all that does not outlive a run."""
    scope = Scope()
    types: dict[Key, Temp] = dict(zip(main.reads, main.function.params, strict=True))
    for stream in (*survey.inputs, *survey.outputs):
        # A stream that only a loop of no iterations uses is still part of the interface.
        table = table_spec(survey.root.transfers, stream.shape, stream.dtype)
        types[stream], types[Cursor(stream)] = Temp(*table[:2]), Temp(*COUNTER[:2])
    params = [scope.read(key, types[key]) for key in (*locations, *survey.inputs)]
    for key, typed in types.items():
        if key not in scope.current:
            scope.current[key] = full(scope, typed, key is Register.ACTIVE)
    sites.call(scope, main, ())
    results = [scope.current[key] for key in (*locations[:written], *survey.outputs, *reports)]
    return scope.finish("run", params, results)


def _varying_when_uploaded(program: Program, placement: Placement) -> dict[Location, Axes]:
    """Return the axes along which an upload fills each piece of state differently."""
    axes: dict[Location, Axes] = defaultdict(frozenset)
    varying = functools.cache(placement.varying)
    for weight in program.weights.values():
        location = weight.location.buffer if isinstance(weight.location, Slot) else weight.location
        for labels in filter(None, (weight.assignment, weight.pieces)):
            axes[location] |= varying(labels)
    return axes
