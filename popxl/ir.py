"""The public handle of a whole program."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable
from typing import Any, Literal

from popxl._base.amounts import counted, with_prefix
from popxl._base.instance import Instance, this_instance
from popxl._build.graph_function import GraphFunction
from popxl._build.stand_ins import PbIr
from popxl.context import get_current_context
from popxl.core import edit
from popxl.core.builtins import HOST_LOAD, HOST_STORE
from popxl.core.call_graph import callees_first
from popxl.core.display import dot
from popxl.core.display.listing import list_program
from popxl.core.ir import Program
from popxl.core.op import Op
from popxl.core.options import SessionOptions
from popxl.graph import Graph
from popxl.replica_grouping import ReplicaGrouping
from popxl.streams import DeviceToHostStream, HostToDeviceStream

_ids = itertools.count()


class Ir:
    """A program: a main graph, any entry points, the graphs they call, and their state.

    Args:
        replication: The number of replicas, or `"popdist"` to take it from the launcher.
    """

    def __init__(self, replication: int | Literal["popdist"] = 1) -> None:
        self._id = next(_ids)
        self._program = program = Program(self)
        self._pb_ir = PbIr(program, Graph._of)
        program.options._fix_replicas_when(lambda: program.has_session)
        if replication == "popdist":
            self._instance = this_instance()
            self.replication_factor = self._instance.replicas
        else:
            self._instance = Instance()
            self.replication_factor = replication

    @property
    def id(self) -> int:
        """A number that no other Ir of this process has."""
        return self._id

    @property
    def options(self) -> SessionOptions:
        """The session options, under PopART's names. A Session reads them when it is made."""
        return self._program.options

    @property
    def main_graph(self) -> Graph:
        """The graph that `Session.run` executes, once for each call."""
        return Graph._of(self._program.main)

    def entry_point(
        self,
        name: str,
        num_host_transfers: int | None = None,
        *,
        replace: bool = False,
        lazy: bool | None = None,
    ) -> Graph:
        """Return an empty graph that `session.run(inputs, entry_point=name)` executes.

        Inside `with ir.entry_point(name):`, the Ir's variables, remote buffers and graphs are used
        as in the main graph. A Session keeps one device copy of that state for all its entry
        points, and compiles each on its own. To add ops later, enter the returned graph again.

        Args:
            name: What `Session.run` knows it by.
            num_host_transfers: How many times one of its runs may use each stream. At first, 1.
            replace: Whether to discard an earlier entry point of this name. The variables that
                were made in it stay, and existing Sessions still run it.
            lazy: Whether a Session compiles it at its first use, and not when it is made.

        Raises:
            ValueError: If the entry point has ops already, and `replace` is false.
        """
        if not isinstance(name, str):
            raise TypeError(f"The name of an entry point must be a string, not {name!r}.")
        if not name:
            raise ValueError(
                "An entry point needs a name. The graph without one is `ir.main_graph`."
            )
        roots = self._program.roots
        if name in roots and replace:
            edit.erase_body(roots[name])
        elif name in roots and roots[name].nodes:
            raise ValueError(
                f"The entry point {name!r} has ops already, the first from "
                f"{roots[name].nodes[0].origin}. Pass `replace=True` to define it anew. To add to "
                "it, enter the graph that the first call returned."
            )
        if name not in roots or replace:
            roots[name] = self._program.add_body(name)
            roots[name].is_root = True
        if num_host_transfers is not None:
            roots[name].transfers = num_host_transfers
        if lazy is not None:
            roots[name].is_lazy = bool(lazy)
        return Graph._of(roots[name])

    @property
    def num_host_transfers(self) -> int:
        """How many times a run may use each stream. It sizes the host arrays and adds no loop.

        Inside `with ir.entry_point(name):` it is that entry point's, and else the main graph's.
        """
        return get_current_context()._root(self._program).transfers

    @num_host_transfers.setter
    def num_host_transfers(self, value: int) -> None:
        get_current_context()._root(self._program).transfers = value

    @property
    def replication_factor(self) -> int:
        """The number of replicas over all processes. It can be set until a Session is made."""
        return self._program.replicas

    @replication_factor.setter
    def replication_factor(self, value: int) -> None:
        options, instance = self._program.options, self._instance
        if instance.instances > 1:
            instance = instance.with_replicas(value)
            options.globalReplicationFactor, value = value, instance.local_replicas
            options.globalReplicaOffset = instance.first_replica
            options.enableDistributedReplicatedGraphs = True
        options.replicatedGraphCount, options.enableReplicatedGraphs = value, value != 1

    @property
    def instance_replication_factor(self) -> int:
        """The number of replicas in this process."""
        return self._program.local_replicas

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        """Call `fn` once, now, to build a new graph.

        Each Tensor or TensorSpec among the arguments, alone or in a nest of dicts, lists and tuples
        that holds nothing else, becomes an input; by reference if its parameter is annotated
        `TensorByRef`. What `fn` returns becomes outputs.
        """
        function = GraphFunction(fn, args, kwargs)
        with self.create_empty_graph(function.name) as graph:
            function.build()
        return graph

    def create_empty_graph(self, name: str | None = None) -> Graph:
        """Return a new graph, to be filled inside `with graph:`."""
        number = next(self._program.subgraph_numbers)
        return Graph._of(self._program.add_body(f"{name or 'graph'}_subgraph({number})"))

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        """Return groups of `group_size` replicas that are `stride` apart. By default, one group."""
        return ReplicaGrouping._strided(self, self.replication_factor, stride, group_size)

    def replica_grouping_from_assignments(self, assignment: Iterable[int]) -> ReplicaGrouping:
        """Return the grouping that puts replica `r` into group `assignment[r]`."""
        return ReplicaGrouping._assigned(self, self.replication_factor, assignment)

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        """Return the streams that some `ops.host_load` reads."""
        return self._streams_of(HOST_LOAD)

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        """Return the streams that some `ops.host_store` writes."""
        return self._streams_of(HOST_STORE)

    def _streams_of(self, op: Op) -> set[Any]:
        program = self._program
        # A Session drops the graphs that neither the main graph nor an entry point reaches.
        roots = program.roots.values()
        bodies = callees_first(*roots) if program.has_session else program.bodies.values()
        nodes = (node for body in bodies for node in body.nodes)
        return {program.streams[node.attrs["stream"]] for node in nodes if node.op is op}

    def listing(self) -> str:
        """Return every graph as text: each op with its tensors' names and types, and its line."""
        return list_program(self._program)

    def dot_checkpoint(self, check: str, save_dir: str | os.PathLike[str] | None = None) -> None:
        """Write a Graphviz file `<check>_<graph number>.dot` for each graph that has ops.

        If `POPART_DOT_CHECKS` (colon-separated) or the session option `dotChecks` names some
        checkpoints, only those are written. Making a Session is one more checkpoint, `Final`.

        Args:
            check: The name of this checkpoint.
            save_dir: The folder for this and later checkpoints. At first, the working directory.
        """
        options = self._program.options
        if save_dir is not None:
            os.makedirs(save_dir or os.curdir, exist_ok=True)
            options.logDir = os.fspath(save_dir)
        if dot.CHECKS_VARIABLE not in os.environ and not options.dotChecks:
            options.dotChecks = {"ALL"}
        dot.checkpoint(self._program, check)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ir):
            raise TypeError(f"An Ir cannot be compared with {type(other).__name__}.")
        return self._id == other._id

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        program = self._program
        nodes = sum(len(body.nodes) for body in program.bodies.values())
        size = with_prefix(sum(weight.host.nbytes for weight in program.weights.values()), "B")
        names = [name for name in program.roots if name is not None]
        facts = [
            counted(program.replicas, "replica") * (program.replicas > 1),
            f"{counted(len(program.weights), 'variable')} of {size}" * bool(program.weights),
            counted(nodes, "op") * bool(nodes),
            f"entry points {names}" * bool(names),
        ]
        contents = ", ".join(filter(None, facts))
        return f"{program} with {contents}" if contents else str(program)
