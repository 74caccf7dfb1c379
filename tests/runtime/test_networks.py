"""Jobs on 3 hosts, each a network namespace that the test makes. They reach only each other.

Host `i` is `node{i}`, at 10.0.0.{i+1} on `eth0` and at 10.0.1.{i+1} on `eth1`. As on Debian, its
own name resolves to a loopback address.
"""

import contextlib
import subprocess
import uuid

import pytest

from tests.runtime.jobs import PATIENCE, TRAINING, assert_all_raise, read_until, started

pytestmark = pytest.mark.long
RANKS = range(3)


class Cluster:
    def __init__(self, stack, folder):
        self._stack, self._folder, self._prefix = stack, folder, f"popxl-{uuid.uuid4().hex[:8]}-"

    def build(self):
        for name in ("switch", *RANKS):
            subprocess.run(["ip", "netns", "add", self._name(name)], check=True)
            self._stack.callback(subprocess.run, ["ip", "netns", "delete", self._name(name)])
        for net in (0, 1):
            self._ip("switch", f"link add net{net} up type bridge")
            for i in RANKS:
                peer = f"peer name eth{net} netns {self._name(i)}"
                self._ip("switch", f"link add port{net}{i} up master net{net} type veth {peer}")
                self._ip(i, f"address add 10.0.{net}.{i + 1}/24 dev eth{net}")
                self._ip(i, f"link set eth{net} up")
        for i in RANKS:
            self._ip(i, "link set lo up")
            names = [f"{'127.0.1.1' if j == i else f'10.0.0.{j + 1}'} node{j}\n" for j in RANKS]
            (self._folder / f"hosts{i}").write_text("".join(names))
        subprocess.run([*self._on(0), "true"], check=True)

    def start(self, act, coordinator="10.0.0.1:5000", ranks=RANKS, **variables):
        variables = {"POPXL_LINK_TIMEOUT": "3", "POPXL_COORDINATOR": coordinator} | variables
        return [
            self._stack.enter_context(
                started(
                    [*self._on(i), *TRAINING, act],
                    POPXL_NUM_INSTANCES="3",
                    POPXL_INSTANCE_INDEX=str(i),
                    **variables,
                )
            )
            for i in ranks
        ]

    def cut(self, i, j, net=0):
        """Make the packets between two hosts vanish, with no error to either."""
        for here, there in ((i, j), (j, i)):
            nobody = f"lladdr 02:00:00:00:00:01 nud permanent dev eth{net}"
            self._ip(here, f"neighbour replace 10.0.{net}.{there + 1} {nobody}")

    def unplug(self, i):
        self._ip("switch", f"link set port0{i} down")

    def listeners(self, i):
        table = subprocess.check_output([*self._on(i), "ss", "-Hltn"], text=True)
        return [
            row.split()[3].replace("[::ffff:", "").replace("]", "") for row in table.splitlines()
        ]

    def _on(self, i):
        setup = f'mount --bind "$0" /etc/hosts && hostname node{i} && exec "$@"'
        private = ["unshare", "--mount", "--uts", "sh", "-c", setup, self._folder / f"hosts{i}"]
        return ["ip", "netns", "exec", self._name(i), *private]

    def _ip(self, name, command):
        subprocess.run(["ip", "-n", self._name(name), *command.split()], check=True)

    def _name(self, name):
        return f"{self._prefix}{name}"


@pytest.fixture
def cluster(tmp_path):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, tmp_path)
        try:
            cluster.build()
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"Network namespaces cannot be made here: {error}")
        yield cluster


def running(instances):
    for instance in instances:
        assert read_until("running", instance).split()[1] == "222"
    return instances


def test_hosts_add_up_and_listen_only_where_they_must(cluster):
    (first,) = cluster.start("finish", ranks=[0])
    while not cluster.listeners(0):
        assert first.poll() is None, first.stderr.read()
    assert cluster.listeners(0) == ["10.0.0.1:5000"]
    for instance in [first, *cluster.start("finish", "node0:5000", ranks=[1, 2])]:
        stdout, stderr = instance.communicate(timeout=PATIENCE)
        assert instance.returncode == 0 and "total 333" in stdout, stderr


def test_a_cut_between_two_workers_raises_in_all(cluster):
    instances = running(cluster.start("nothing", GLOO_SOCKET_IFNAME="eth1"))
    for i, allowed in enumerate([{"10.0.1.1", "127.0.0.1"}, {"10.0.1.2"}, {"10.0.1.3"}]):
        assert {address.split(":")[0] for address in cluster.listeners(i)} == allowed
    cluster.cut(1, 2, net=1)
    assert_all_raise(instances, "between instances 1 and 2 is lost.*POPXL_LINK_TIMEOUT.*IFNAME")


def test_a_cut_during_a_collective_raises_in_all(cluster):
    first, *others = running(cluster.start("stall in a run"))
    read_until("acting", first)
    cluster.cut(1, 2)
    assert_all_raise([first, *others], "between instances 1 and 2 is lost", stalled=first)


def test_the_loss_of_the_coordinators_host_raises_in_all(cluster):
    instances = running(cluster.start("nothing"))
    cluster.unplug(0)
    assert_all_raise(instances, "between instances 0 and . is lost")


def test_the_loss_of_the_coordinators_network_alone_raises_in_all(cluster):
    instances = running(cluster.start("nothing", GLOO_SOCKET_IFNAME="eth1"))
    cluster.cut(0, 2)
    assert_all_raise(instances, "instance 2 has lost its connection.*POPXL_COORDINATOR")


@pytest.mark.parametrize(("act", "victim"), [("stall in a run", 0), ("nothing", 1)])
def test_a_killed_instance_raises_in_the_others(act, victim, cluster):
    instances = running(cluster.start(act))
    if act == "stall in a run":
        read_until("acting", instances[0])
    instances.pop(victim).kill()
    assert_all_raise(instances, f"instance {victim} has ended")


def test_workers_that_cannot_reach_each_other_say_so_at_the_start(cluster):
    cluster.cut(1, 2)
    message = "instance 2 cannot reach instance 1 at 10.0.0.2.*Set GLOO_SOCKET_IFNAME"
    assert_all_raise(cluster.start("nothing"), message, seconds=PATIENCE)


def test_a_coordinator_whose_name_resolves_to_loopback_names_the_setting(cluster):
    instances = cluster.start("nothing", "node0:5000", ranks=[0, 1], POPXL_JOIN_TIMEOUT="2")
    assert_all_raise(instances[:1], "127.0.1.1:5000.*Set POPXL_COORDINATOR", seconds=PATIENCE)
    assert_all_raise(instances[1:], "node0:5000.*refused.*Set POPXL_COORDINATOR", seconds=PATIENCE)


def test_such_a_coordinator_works_if_it_is_told_where_to_listen(cluster):
    running(cluster.start("finish", "node0:5000", JAX_COORDINATOR_BIND_ADDRESS="0.0.0.0:5000"))
