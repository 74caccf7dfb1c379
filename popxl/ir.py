"""The public handle of a whole program."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, Literal

from popxl._graph_function import GraphFunction
from popxl.core.builtins import HOST_LOAD, HOST_STORE
from popxl.core.ir import Program
from popxl.core.op import Op
from popxl.graph import Graph
from popxl.replica_grouping import ReplicaGrouping
from popxl.streams import DeviceToHostStream, HostToDeviceStream

MAX_REPLICAS = 1024

_ids = itertools.count()


class Ir:
    """A program: a main graph, the graphs it calls, and their variables, streams and buffers.

    Args:
        replication: The number of replicas, or `"popdist"` to take it from the launcher.
    """

    def __init__(self, replication: int | Literal["popdist"] = 1) -> None:
        self._id = next(_ids)
        self._program = Program(self)
        self.replication_factor = 1 if replication == "popdist" else replication

    @property
    def id(self) -> int:
        """A number that no other Ir of this process has."""
        return self._id

    @property
    def main_graph(self) -> Graph:
        """The graph that `Session.run` executes, once for each call."""
        return Graph._of(self._program.main)

    @property
    def num_host_transfers(self) -> int:
        """How many times a run may use each stream. It sizes the host arrays and adds no loop."""
        return self._program.transfers

    @num_host_transfers.setter
    def num_host_transfers(self, value: int) -> None:
        self._program.transfers = value

    @property
    def replication_factor(self) -> int:
        """The number of replicas over all processes. It can be set until a Session is made."""
        return self._program.replicas

    @replication_factor.setter
    def replication_factor(self, value: int) -> None:
        if self._program.has_session:
            raise RuntimeError(
                "The replication factor cannot change once the Ir has a Session. Build a new Ir."
            )
        if isinstance(value, str) or not 1 <= operator.index(value) <= MAX_REPLICAS:
            raise ValueError(
                f"The replication factor must be between 1 and {MAX_REPLICAS}, but got {value!r}."
            )
        options = self._program.options
        options.replicatedGraphCount, options.enableReplicatedGraphs = int(value), value > 1

    @property
    def instance_replication_factor(self) -> int:
        """The number of replicas in this process."""
        return self._program.local_replicas

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        """Call `fn` once, now, to build a new graph.

        Each Tensor or TensorSpec among the arguments, alone or in a list, becomes an input; by
        reference if its parameter is annotated `TensorByRef`. What `fn` returns becomes outputs.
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
        nodes = (node for body in self._program.bodies.values() for node in body.nodes)
        return {self._program.streams[node.attrs["stream"]] for node in nodes if node.op is op}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ir):
            raise TypeError(f"An Ir cannot be compared with {type(other).__name__}.")
        return self._id == other._id

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        return f"Ir[id={self._id}]"
