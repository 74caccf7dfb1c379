"""The `poprun` command, which runs a script as several instances on this host."""

import argparse
import contextlib
import importlib.util
import os
import re
import secrets
import shlex
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from popxl._base import instance, jax_internals
from popxl._base.instance import BIND_ADDRESS, LOOPBACK
from popxl.core.options import MAX_REPLICAS
from popxl.runtime.distributed.gpus import visible_gpus
from popxl.runtime.distributed.meeting import exit_marker
from popxl.runtime.distributed.mpi_hook import mpi4py as mpi_hook
from popxl.runtime.distributed.supervisor import Supervisor, note

# Options of Graphcore's launcher that concern IPUs, their management service or other hosts.
_IGNORED_SWITCHES = """
    distribute-ssh-keys numa-aware offline-mode print-topology remove-partition reset-partition
    synchronise-python-venv synchronise-sdk update-partition
""".split()  # noqa: SIM905
_IGNORED_SETTINGS = """
    autoreport-dir host-subnet ipus-per-replica num-ilds process-placement sync-type
    vipu-allocation vipu-cluster vipu-partition vipu-server-host vipu-server-port
    vipu-server-timeout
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
        epilog="Options that concern only IPUs are accepted and ignored.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--num-instances", type=_count, default=1, metavar="N", help="processes (default: 1)")
    add("--num-replicas", type=_count, metavar="N", help="in all (default: one per instance)")
    add("--executable-cache-path", metavar="DIR", help="sets POPXL_CACHE_DIR")
    add("--only-output-from-instance", type=int, metavar="I", help="hide the others' stdout")
    for option in ("--mpi-global-args", "--mpi-local-args"):
        add(option, action="append", default=[], metavar="ARGS", help="-x NAME=value sets NAME")
    add("--instance-mpi-local-args", action="append", default=[], metavar="I:ARGS", help="for one")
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
        note(f"ignoring {', '.join(ignored)}: only IPUs need that")
    try:
        args.exports = _exports(args)
    except ValueError as error:
        parser.error(str(error))
    return args


def _exports(args: argparse.Namespace) -> list[dict[str, str]]:
    """Return, for each instance, the variables that the arguments meant for `mpirun` set."""
    common = _variables_in("--mpi-global-args", " ".join(args.mpi_global_args))
    common |= _variables_in("--mpi-local-args", " ".join(args.mpi_local_args))
    exports = [dict(common) for _ in range(args.num_instances)]
    for text in args.instance_mpi_local_args:
        rank, _, arguments = text.partition(":")
        if not rank.isdecimal() or int(rank) >= args.num_instances:
            raise ValueError(f"{text!r} does not start with an instance, as in '0:-x NAME=value'")
        exports[int(rank)] |= _variables_in("--instance-mpi-local-args", arguments)
    return exports


def _variables_in(option: str, arguments: str) -> dict[str, str]:
    """Return the variables that have the effect of `mpirun`'s `arguments`, and note the others."""
    variables, ignored = {}, []
    words = iter(shlex.split(arguments))
    for word in words:
        if word == "-x":
            name, has_value, value = next(words, "").partition("=")
            if not name:
                raise ValueError(f"-x in {option} needs a variable, as in '-x NAME=value'")
            if has_value:  # A bare name passes a variable on, and instances inherit them all.
                variables[name] = value
        elif word == "--allow-run-as-root":
            variables |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        else:
            ignored.append(word)
    if ignored:
        note(f"ignoring {shlex.join(ignored)} in {option}")
    return variables


@contextlib.contextmanager
def _coordinator_address() -> Iterator[str]:
    """Yield the address at which the others call instance 0."""
    if address := os.environ.get(BIND_ADDRESS):
        host, port = instance.split_address(BIND_ADDRESS, address)
        yield f"{LOOPBACK if host in ('0.0.0.0', '[::]') else host}:{port}"
        return
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((LOOPBACK, 0))
        address = "{}:{}".format(*reservation.getsockname())
        if sys.platform != "linux":  # Only there can instance 0 listen on a port that we hold.
            reservation.close()
        yield address


def _gpu_shares(instances: int) -> list[dict[str, str]]:
    """Return the variables that give each instance its own GPUs."""
    gpus = visible_gpus()
    if share := len(gpus) // instances:
        runs = (gpus[rank * share :][:share] for rank in range(instances))
        return [{"CUDA_VISIBLE_DEVICES": ",".join(run)} for run in runs]
    if gpus:
        note(f"{instances} instances cannot share {len(gpus)} GPUs, so they run on the CPU")
    return [{"JAX_PLATFORMS": "cpu"} if gpus else {}] * instances


def _settings(args: argparse.Namespace, coordinator: str, folder: str) -> list[dict[str, str]]:
    """Return the variables to set for each instance."""
    common = {
        instance.COUNT: str(args.num_instances),
        instance.REPLICAS: str(args.num_replicas),
        instance.COORDINATOR: coordinator,
        instance.POPRUN_JOB: folder,
        "NCCL_SOCKET_IFNAME": "lo",
        "PYTHONUNBUFFERED": "1",
    }
    if args.executable_cache_path:
        common["POPXL_CACHE_DIR"] = args.executable_cache_path
    settings = [
        common | gpus | args.exports[rank] | {instance.INDEX: str(rank)}
        for rank, gpus in enumerate(_gpu_shares(args.num_instances))
    ]
    if args.num_instances > 1 and importlib.util.find_spec("mpi4py"):
        for variables in settings:
            path = [mpi_hook.FOLDER, (os.environ | variables).get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    return settings


@contextlib.contextmanager
def _job_folder() -> Iterator[str]:
    """Yield a private folder that lasts as long as the job. Its name identifies the job too."""
    prefix = f"poprun-{os.getpid()}-"
    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as folder:
        keep_alive = Path(folder, mpi_hook.KEEP_ALIVE)
        os.mkfifo(keep_alive)
        with keep_alive.open("r+b", buffering=0):
            yield folder


def main(argv: Sequence[str] | None = None) -> int:
    """Run the job, and return 0 only if every instance does."""
    args = _parse(argv)
    with contextlib.ExitStack() as stack:
        try:
            address, patience = stack.enter_context(_coordinator_address()), instance.link_seconds()
            jax_internals.tls_credentials(os.environ | args.exports[0], settings={})
        except (RuntimeError, ValueError) as error:
            note(str(error))
            return 2
        folder, supervisor = stack.enter_context(_job_folder()), stack.enter_context(Supervisor())
        secret = {instance.SECRET: secrets.token_hex(32)}  # It is kept out of what `-v` prints.
        for rank, variables in enumerate(_settings(args, address, folder)):
            if args.verbose:
                note(f"instance {rank}: {' '.join(map('='.join, variables.items()))}")
            quiet = args.only_output_from_instance not in (None, rank)
            try:
                supervisor.start(args.command, os.environ | variables | secret, quiet)
            except OSError as error:
                note(f"cannot run {args.command[0]!r}: {error.strerror}")
                return 127
        return supervisor.wait(patience, on_exit=lambda rank: exit_marker(folder, rank).touch())


if __name__ == "__main__":
    sys.exit(main())
