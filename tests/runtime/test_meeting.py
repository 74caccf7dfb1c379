"""How instances meet and talk. Here each is a thread, and there is no JAX."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from popxl._base.instance import Instance
from popxl.runtime.distributed import meeting, network
from popxl.runtime.distributed.links import JobError
from tests.runtime.jobs import free_port


class Job:
    def __init__(self, pool):
        self.pool, self.address, self.meetings = pool, ("127.0.0.1", free_port()), []

    def start(self, rank, instances=3, host="127.0.0.1", secret="ours", **fields):
        coordinator = f"{host}:{self.address[1]}"
        instance = Instance(rank, instances, coordinator=coordinator, secret=secret, **fields)
        if rank:
            return self.pool.submit(self._links, meeting.as_caller, instance, self.address)
        door = meeting.front_door(instance, is_second=False)
        return self.pool.submit(self._links, meeting.as_coordinator, instance, door)

    def _links(self, meet, *arguments):
        self.meetings.append(met := meet(*arguments))
        return met.links

    def links(self):
        return [started.result(20) for started in [self.start(rank) for rank in range(3)]]

    def exchange(self, links, message=None):
        return self.pool.submit(links.exchange, message, "talk")


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setenv("POPXL_JOIN_TIMEOUT", "20")
    job = Job(ThreadPoolExecutor(8))
    yield job
    for met in job.meetings:
        for each in (met.links, *met.tunnels):
            each.close()
    job.pool.shutdown(wait=False)


def all_raise(started, message):
    for each in started:
        with pytest.raises(JobError, match=message):
            each.result(20)


def test_strangers_neither_join_nor_disturb_a_job(job):
    started = [job.start(0)]
    with contextlib.ExitStack() as stack:
        for words in (b"", b"GET / HTTP/1.0\r\n\r\n", b"popxl-job-1 a\n\xff \xff\n", b"x" * 50000):
            stack.enter_context(socket.create_connection(job.address)).sendall(words)
        all_raise([job.start(1, secret="theirs")], "belongs to another job.*POPXL_JOB_SECRET")
        started += [job.start(1), job.start(2)]
        links = [each.result(10) for each in started]
    heard = [job.exchange(each, each.rank * 10) for each in links]
    assert [each.result(10) for each in heard] == [{1: 10, 2: 20}, {0: 0, 2: 20}, {0: 0, 1: 10}]


def test_a_server_that_cannot_show_the_secret_is_not_joined(job):
    with socket.create_server(job.address) as server:
        started = job.start(1)
        with server.accept()[0] as caller, caller.makefile("rb") as lines:
            caller.sendall(lines.readline())
            answer = lines.readline()
            caller.sendall(answer.split()[1] + b"\n")
            all_raise([started], "belongs to another job")
    assert b"ours" not in answer


def test_a_rank_is_given_out_once(job):
    first, twins = job.start(0), [job.start(1), job.start(1)]
    while not any(twin.done() for twin in twins):
        time.sleep(0.01)
    refused, admitted = sorted(twins, key=lambda twin: not twin.done())
    all_raise([refused, job.start(3, instances=4)], "has no place.*POPXL_INSTANCE_INDEX")
    assert [each.result(10).rank for each in (job.start(2), admitted, first)] == [2, 1, 0]


def test_instances_must_agree_on_their_number(job):
    all_raise([job.start(0), job.start(1), job.start(2, 4)], r"\[3, 3, 4\].*POPXL_NUM_INSTANCES")


def test_a_port_serves_one_job(job):
    first = job.start(0, 2)
    with pytest.raises(JobError, match="already in use.*Set POPXL_COORDINATOR"):
        job.start(0, 2, secret="theirs")
    assert [each.result(10).rank for each in (job.start(1, 2), first)] == [1, 0]


def test_a_job_of_several_hosts_cannot_meet_on_loopback(job):
    with pytest.raises(JobError, match="localhost.* is 127.0.0.1.*Set POPXL_COORDINATOR"):
        job.start(0, host="localhost", spans_hosts=True)


def test_an_instance_that_never_comes_is_named(job, monkeypatch):
    monkeypatch.setenv("POPXL_JOIN_TIMEOUT", "1")
    settings = ".*POPXL_COORDINATOR.*POPXL_JOIN_TIMEOUT"
    all_raise([job.start(1)], f"did not reach instance 0 .*refused{settings}")
    all_raise([job.start(0), job.start(2)], rf"the instances \[1\] did not join{settings}")


def test_an_interface_is_found_by_its_name(job, monkeypatch):
    assert "127.0.0.1" in map(network.interface_ips().get, ("lo", "lo0"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "none0")
    started = [job.start(rank, host="localhost") for rank in range(2)]
    time.sleep(0.5)  # One that comes late is told too.
    started.append(job.start(2, host="localhost"))
    all_raise(started, "GLOO_SOCKET_IFNAME is 'none0' in instance")


@pytest.mark.long
def test_long_messages_wait_for_a_slow_instance(job, monkeypatch):
    monkeypatch.setenv("POPXL_LINK_TIMEOUT", "1")
    links, messages = job.links(), ["é" * 100_000, "b" * 1_000_000, "\n"]
    heard = [job.exchange(links[rank], messages[rank]) for rank in (0, 1)]
    time.sleep(3)
    heard.append(job.exchange(links[2], messages[2]))
    for rank, each in enumerate(heard):
        is_whole = each.result(30) | {rank: messages[rank]} == dict(enumerate(messages))
        assert is_whole


@pytest.mark.parametrize("has_spoken", [False, True])
def test_a_wait_for_a_slow_instance_ends_when_another_does(has_spoken, job, monkeypatch):
    monkeypatch.setenv("POPXL_LINK_TIMEOUT", "1")
    slow, waiting, ending = job.links()
    if has_spoken:
        ending._send(".null")
    ending.close()
    all_raise([job.exchange(waiting)], "instance 2 has ended")
    all_raise([job.exchange(slow), job.exchange(waiting)], "instance 2 has ended")


def test_an_instance_may_leave_while_the_last_round_is_still_on_its_way(job):
    late, waiting, ending = job.links()
    late.channels[2].send(".0")
    heard = job.exchange(waiting, 1)
    assert job.exchange(ending, 2).result(10) == {0: 0, 1: 1}
    ending.close()
    time.sleep(0.2)
    late.channels[1].send(".0")
    assert heard.result(10) == {0: 0, 2: 2}


def test_an_interruption_reaches_those_that_rely_on_the_instance(job):
    first, *others = job.links()
    with pytest.raises(KeyboardInterrupt), first.guarded():
        raise KeyboardInterrupt
    all_raise(map(job.exchange, [*others, first]), "instance 0 was stopped by KeyboardInterrupt")
