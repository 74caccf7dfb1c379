"""Checks many seeds, in a process of their own, so that a crash or a hang is one more finding."""

import collections
import itertools
import multiprocessing
import time

from popxl._base import fallback
from tests.random_programs.arithmetic.checking import Verdict, check
from tests.random_programs.arithmetic.generator import generate
from tests.random_programs.arithmetic.program import walk
from tests.random_programs.arithmetic.shrinking import report

_PATIENCE = 300  # Seconds.
# JAX keeps what it has compiled, so a process is replaced before it grows large.
_PROGRAMS_PER_PROCESS = 300


def _serve(connection, check):
    while program := connection.recv():
        start, skipped = time.process_time(), []
        fallback.skip = lambda name, *why, skipped=skipped: skipped.append(name)
        verdict = check(program)
        if skipped:
            verdict = Verdict("failed rewrite", ", ".join(skipped))
        connection.send((verdict, time.process_time() - start))


class Worker:
    """Applies `check` in a child process. `seconds` is the CPU time that this has taken."""

    def __init__(self, check=check):
        self.seconds, self._check, self._process, self._served = 0.0, check, None, 0

    def check(self, program):
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._check), daemon=True)
            self._process.start()
            theirs.close()
        start = time.monotonic()
        try:
            self._connection.send(program)
            if self._connection.poll(_PATIENCE):
                verdict, seconds = self._connection.recv()
                self.seconds, self._served = self.seconds + seconds, self._served + 1
                if self._served % _PROGRAMS_PER_PROCESS == 0:
                    self.stop()
                return verdict
            verdict = Verdict("hang")
        except (EOFError, ConnectionError):
            self._process.join()
            verdict = Verdict("crash", f"The exit code was {self._process.exitcode}.")
        self.seconds += time.monotonic() - start  # Its CPU time is lost with it.
        self.stop()
        return verdict

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None


def campaign(first_seed, minutes, focus=None, check=check):
    """Try seeds for `minutes` of CPU time, shrinking included. Return whether all passed."""
    worker, counts, failed = Worker(check), collections.Counter(), []
    for seed in itertools.count(first_seed):
        program = generate(seed, focus)
        verdict = worker.check(program)
        counts.update(verdict.counts, programs=1, statements=len(list(walk(program.statements))))
        if verdict.failure:
            failed.append(seed)
            print(report(seed, program, worker.check), flush=True)
        if worker.seconds >= 60 * minutes:
            break
    worker.stop()
    print(f"Seeds {first_seed} to {seed} took {worker.seconds / 60:.1f} CPU minutes.")
    print(", ".join(f"{count:,} {what}" for what, count in counts.items()))
    print(f"{len(failed)} failed: {failed}")
    return not failed
