"""The `poprun` command, which runs a script as several instances on this host."""

import argparse
import os
import re
import socket
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path

from popxl._base import instance
from popxl._base.jax_internals import start_coordinator
from popxl.core.options import MAX_REPLICAS
from popxl.runtime.distributed.job import LOOPBACK
from popxl.runtime.distributed.supervisor import Supervisor, note

# Options of Graphcore's launcher that concern IPUs, their management service or MPI.
_IGNORED_SWITCHES = """
    distribute-ssh-keys numa-aware offline-mode print-topology remove-partition reset-partition
    synchronise-python-venv synchronise-sdk update-partition
""".split()  # noqa: SIM905
_IGNORED_SETTINGS = """
    autoreport-dir host-subnet instance-mpi-local-args ipus-per-replica mpi-global-args
    mpi-local-args num-ilds process-placement sync-type vipu-allocation vipu-cluster
    vipu-partition vipu-server-host vipu-server-port vipu-server-timeout
""".split()  # noqa: SIM905
_IGNORED = [f"--{name}" for name in sorted(_IGNORED_SWITCHES + _IGNORED_SETTINGS)]
_SWITCH_VALUES = ("yes", "no", "true", "false", "on", "off", "1", "0")


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_REPLICAS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {MAX_REPLICAS}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "poprun",
        description="Run a command as several instances of one PopXL job, on this host.",
        epilog="Options that concern only IPUs or MPI are accepted and ignored.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--num-instances", type=_count, default=1, metavar="N", help="processes (default: 1)")
    add("--num-replicas", type=_count, metavar="N", help="in all (default: one per instance)")
    add("--executable-cache-path", metavar="DIR", help="sets POPXL_CACHE_DIR")
    add("--only-output-from-instance", type=int, metavar="I", help="hide the others' stdout")
    add("-v", "--verbose", action="count", help="print the settings of each instance")
    add("-H", "--host", help=argparse.SUPPRESS)
    for option in _IGNORED:
        add(option, dest=option, help=argparse.SUPPRESS)
    add("command", nargs=argparse.REMAINDER, help="for example: python train.py")
    return parser


def _with_values_attached(argv: Sequence[str]) -> list[str]:
    """Spell each option before the command as `--name=value`.

    argparse would take the command for a switch's value, and refuse a value like `--tag-output`.
    """
    options, rest = [], list(argv)
    while len(rest) > 1 and rest[0].startswith("-") and rest[0] != "--":
        option = rest.pop(0)
        if option[2:] in _IGNORED_SWITCHES and rest[0].lower() not in _SWITCH_VALUES:
            option += "=yes"
        elif re.fullmatch(r"-H|--(?!verbose$|help$)[^=]+", option):
            option += f"={rest.pop(0)}"
        options.append(option)
    return options + rest


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_args(_with_values_attached(sys.argv[1:] if argv is None else argv))
    args.command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not args.command:
        parser.error("give a command to run, as in: poprun --num-instances 2 python train.py")
    args.num_replicas = args.num_replicas or args.num_instances
    try:
        instance.Instance(instances=args.num_instances).with_replicas(args.num_replicas)
    except ValueError as error:
        parser.error(str(error))
    if args.only_output_from_instance not in (None, *range(args.num_instances)):
        parser.error(f"there is no instance {args.only_output_from_instance} to show the output of")
    this_host = {"localhost", LOOPBACK, socket.gethostname()}
    if args.host and not this_host.issuperset(args.host.split(",")):
        parser.error(f"cannot start instances on {args.host}. For other hosts, use srun or mpirun")
    if ignored := [option for option in _IGNORED if getattr(args, option) is not None]:
        note(f"ignoring {', '.join(ignored)}: only IPUs and MPI need that")
    return args


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def _gpu_shares(instances: int) -> list[dict[str, str]]:
    """Return the variables that give each instance its own GPUs. NCCL cannot share one."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        present = [path for path in Path("/dev").glob("nvidia*") if path.name[6:].isdecimal()]
        gpus = [str(number) for number in range(len(present))]
    else:
        gpus = re.findall(r"[^,\s]+", visible)
    if share := len(gpus) // instances:
        runs = (gpus[rank * share :][:share] for rank in range(instances))
        return [{"CUDA_VISIBLE_DEVICES": ",".join(run)} for run in runs]
    if gpus:
        note(f"{instances} instances cannot share {len(gpus)} GPUs, so they run on the CPU")
    return [{"JAX_PLATFORMS": "cpu"} if gpus else {}] * instances


def _settings(args: argparse.Namespace, coordinator: str) -> list[dict[str, str]]:
    """Return the variables to set for each instance."""
    unproxied = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
    common = {
        instance.COUNT: str(args.num_instances),
        instance.REPLICAS: str(args.num_replicas),
        instance.COORDINATOR: coordinator,
        instance.POPRUN_JOB: uuid.uuid4().hex,
        "NCCL_SOCKET_IFNAME": "lo",
        "no_grpc_proxy": ",".join(filter(None, [LOOPBACK, unproxied])),
        "PYTHONUNBUFFERED": "1",
    }
    if args.executable_cache_path:
        common["POPXL_CACHE_DIR"] = args.executable_cache_path
    shares = _gpu_shares(args.num_instances)
    return [{**common, **gpus, instance.INDEX: str(rank)} for rank, gpus in enumerate(shares)]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the job, and return 0 only if every instance does."""
    args = _parse(argv)
    address = f"{LOOPBACK}:{_free_port()}"
    with Supervisor() as supervisor:
        for rank, variables in enumerate(_settings(args, address)):
            if args.verbose:
                note(f"instance {rank}: {' '.join(map('='.join, variables.items()))}")
            quiet = args.only_output_from_instance not in (None, rank)
            try:
                supervisor.start(args.command, os.environ | variables, quiet)
            except OSError as error:
                note(f"cannot run {args.command[0]!r}: {error.strerror}")
                return 127
        # After the instances, because forking is safe only while there are no threads.
        coordinator = start_coordinator(address, args.num_instances)
        status = supervisor.wait()
    coordinator.shutdown()
    return status


if __name__ == "__main__":
    sys.exit(main())
