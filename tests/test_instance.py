"""What `popdist` and `Ir("popdist")` make of each launcher's environment."""

import os

import pytest

import popdist
import popxl
from popxl import ops

OWN = {"POPXL_NUM_INSTANCES": "2", "POPXL_INSTANCE_INDEX": "1", "POPXL_COORDINATOR": "localhost:1"}
BATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "3"}
SLURM = BATCH | {"SLURM_STEP_NODELIST": "localhost"}
MPI = {"OMPI_COMM_WORLD_SIZE": "3", "OMPI_COMM_WORLD_RANK": "2", "POPXL_COORDINATOR": "localhost:1"}


@pytest.fixture
def launch(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_")):
            monkeypatch.delenv(name)

    def launch(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return launch


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (False, 0, 1, 1, 1, 0)),
        (BATCH, (False, 0, 1, 1, 1, 0)),
        (SLURM | {"SLURM_NTASKS": "1", "SLURM_PROCID": "0"}, (False, 0, 1, 1, 1, 0)),
        ({"POPXL_NUM_REPLICAS": "4"}, (True, 0, 1, 4, 4, 0)),
        (OWN | {"POPXL_NUM_REPLICAS": "6"}, (True, 1, 2, 6, 3, 3)),
        (SLURM | {"POPXL_NUM_REPLICAS": "8"}, (True, 3, 4, 8, 2, 6)),
        (SLURM | MPI, (True, 2, 3, 3, 1, 2)),
        (SLURM | MPI | OWN, (True, 1, 2, 2, 1, 1)),
    ],
)
def test_the_settings_follow_the_innermost_launcher(variables, expected, launch):
    launch(variables)
    assert expected == (
        popdist.isPopdistEnvSet(),
        popdist.getInstanceIndex(),
        popdist.getNumInstances(),
        popdist.getNumTotalReplicas(),
        popdist.getNumLocalReplicas(),
        popdist.getReplicaIndexOffset(),
    )
    ir = popxl.Ir("popdist")
    offset = ir._pb_ir.getSessionOptions().globalReplicaOffset
    assert (ir.replication_factor, ir.instance_replication_factor, offset) == expected[3:]
    assert popxl.Ir(5).instance_replication_factor == 5


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (OWN | {"POPXL_NUM_REPLICAS": "3"}, "3 replicas cannot be shared equally by 2"),
        (OWN | {"POPXL_NUM_INSTANCES": "two"}, "POPXL_NUM_INSTANCES must be a whole number"),
        (OWN | {"POPXL_NUM_INSTANCES": "0"}, "POPXL_NUM_INSTANCES must be a whole number"),
        (OWN | {"POPXL_INSTANCE_INDEX": "2"}, "POPXL_INSTANCE_INDEX is 2"),
        (OWN | {"POPXL_COORDINATOR": "localhost"}, "POPXL_COORDINATOR is 'localhost'"),
        (MPI | {"POPXL_COORDINATOR": ""}, "Set POPXL_COORDINATOR"),
    ],
)
def test_bad_settings_are_named(variables, message, launch):
    launch(variables)
    with pytest.raises(ValueError, match=message):
        popxl.Ir("popdist")


def test_a_new_replication_factor_is_shared_among_the_instances(launch):
    launch(OWN)
    ir = popxl.Ir("popdist")
    ir.replication_factor = 8
    with pytest.raises(ValueError, match="shared equally"):
        ir.replication_factor = 3
    assert (ir.replication_factor, ir.instance_replication_factor) == (8, 4)


def test_a_single_instance_needs_no_coordinator(launch):
    launch({"POPXL_NUM_REPLICAS": "3"})
    popdist.init()
    ir = popxl.Ir("popdist")
    with ir.main_graph:
        total = popxl.variable(2)
        ops.collectives.replicated_all_reduce_(total)
    with popxl.Session(ir) as session:
        session.run()
    assert session.get_tensor_data(total) == 6


def test_a_distributed_ir_outside_a_job_is_refused(launch):
    ir = popxl.Ir(2)
    options = ir._pb_ir.getSessionOptions()
    options.enableDistributedReplicatedGraphs, options.globalReplicationFactor = True, 4
    with pytest.raises(RuntimeError, match="2 of its 4 replicas .* `poprun`"):
        popxl.Session(ir)
