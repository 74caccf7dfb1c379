"""What `popdist` and `Ir("popdist")` make of each launcher's environment."""

import os

import pytest

import popdist
import popxl
from popxl import ops
from popxl._base.instance import this_instance
from popxl.runtime.distributed.gpus import own_gpus

OWN = {"POPXL_NUM_INSTANCES": "2", "POPXL_INSTANCE_INDEX": "1", "POPXL_COORDINATOR": "localhost:1"}
BATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "3"}
SLURM = BATCH | {"SLURM_STEP_NODELIST": "localhost"}
BARE_MPI = {"OMPI_COMM_WORLD_SIZE": "3", "OMPI_COMM_WORLD_RANK": "2"}
HEAD = BARE_MPI | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://head,other:1"}
MPI = BARE_MPI | {"POPXL_COORDINATOR": "localhost:1"}


@pytest.fixture
def launch(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "CUDA_")):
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
        (SLURM | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}, (False, 0, 1, 1, 1, 0)),
        (SLURM | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}, (True, 1, 2, 2, 1, 1)),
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
    offset = ir.options.globalReplicaOffset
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
        (BARE_MPI, "Set POPXL_COORDINATOR"),
    ],
)
def test_bad_settings_are_named(variables, message, launch):
    launch(variables)
    with pytest.raises(ValueError, match=message):
        popxl.Ir("popdist")


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        (SLURM | {"SLURM_STEP_NODELIST": "rack[2-3]n[07,09],login"}, "rack2n07:99"),
        (SLURM | {"SLURM_STEP_NODELIST": "a,b[1-2]"}, "a:99"),
        (SLURM | {"SLURM_STEP_NODELIST": "n[1-2]", "JAX_COORDINATOR_ADDRESS": "head:5"}, "head:5"),
        (SLURM | {"SLURM_STEP_NODELIST": "gpu-7"}, "127.0.0.1:99"),
        (SLURM | {"SLURM_STEP_NODELIST": "gpu-7", "POPXL_COORDINATOR": "gpu-7:5"}, "127.0.0.1:5"),
        (SLURM | {"SLURM_STEP_NODELIST": "a", "JAX_COORDINATOR_BIND_ADDRESS": "a:99"}, "a:99"),
        (HEAD | {"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, "127.0.0.1:99"),
        (HEAD | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "head:99"),
        (
            SLURM | {"JAX_COORDINATOR_PORT": "", "JAX_COORDINATOR_BIND_ADDRESS": "a:7"},
            "127.0.0.1:7",
        ),
        (HEAD, "head:99"),
        (BARE_MPI | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp6://[::1,::2]:1"}, "[::1]:99"),
        (BARE_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, "127.0.0.1:99"),
    ],
)
def test_the_launcher_says_where_to_meet(variables, address, launch):
    launch({"JAX_COORDINATOR_PORT": "99"} | variables)
    assert this_instance().coordinator == address


def test_the_secret_stays_out_of_the_name_that_lock_files_hold(launch):
    launch(SLURM | {"POPXL_JOB_SECRET": "hush"})
    assert this_instance().secret == "hush" and "hush" not in this_instance().job


def test_the_tasks_of_a_step_agree_on_a_port_and_two_steps_differ(launch):
    def address(step, rank):
        launch(SLURM | {"SLURM_STEP_ID": step, "SLURM_PROCID": rank})
        return this_instance().coordinator

    assert address("0", "0") == address("0", "1") != address("1", "0")


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        (SLURM | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, "3"),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "7"}, "0"),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "6,7", "SLURM_GPUS_PER_TASK": "2"}, None),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "JAX_LOCAL_DEVICE_IDS": "0, 2"}, "0,2"),
        (MPI | {"CUDA_VISIBLE_DEVICES": "0,1", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}, "1"),
        (OWN | {"JAX_LOCAL_DEVICE_IDS": "1"}, "1"),
        (SLURM | OWN, None),
    ],
)
def test_each_instance_takes_gpus_that_it_can_see(variables, gpus, launch):
    launch(variables)
    assert own_gpus(this_instance()) == gpus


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
    options = ir.options
    options.enableDistributedReplicatedGraphs, options.globalReplicationFactor = True, 4
    with pytest.raises(RuntimeError, match="2 of its 4 replicas .* `poprun`"):
        popxl.Session(ir)
