"""One rank of a job of the stress test: `python -m stress.rank SEED`."""

from __future__ import annotations

import faulthandler
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial

import hvdcpp.numpy as hvd
from hvdcpp._core.session import session
from stress.calls import Request, Shift, WrongResultError
from stress.scenario import LONG_PAUSE, Call, Phase, Scenario, scenario_for
from support import faults

SECONDS_TO_STACK_DUMP = 40


def in_parallel(jobs: list[Callable[[], None]]) -> None:
    """Runs the first on this thread. Raises the first error."""
    errors = []

    def guard(job):
        try:
            job()
        except Exception as error:
            report(error)
            errors.append(error)

    threads = [threading.Thread(target=guard, args=[job]) for job in jobs[1:]]
    for thread in threads:
        thread.start()
    jobs[0]()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def report(error: Exception) -> None:
    """Says it on stdout and at once, since a job that is being ended may never print its traceback."""
    os.write(1, f"error: {type(error).__name__}: {error}\n".encode())


class Rank:
    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.scenario = scenario
        self.seed = seed
        # A rank that polls is not waiting, so it would hide a deadlock.
        self.may_poll = scenario.fault is None or scenario.fault.kind != "deadlock"
        self.start()
        self.dice = random.Random(f"{seed}.{self.rank}")

    def start(self) -> None:
        hvd.init()
        self.rank = hvd.rank()
        self.sets = {tuple(range(hvd.size())): hvd.global_process_set}

    def own(self, calls: Iterable[Call]) -> list[Call]:
        return [call for call in calls if self.rank in call.members]

    def request(self, call: Call, blocking: bool, present: tuple[int, ...] = ()) -> Request | Shift:
        if call.kind == "shift":
            return Shift(call, self.sets[call.members], blocking)
        return Request(call, self.sets[call.members], blocking, present)

    def thread_dice(self) -> random.Random:
        return random.Random(self.dice.random())

    @staticmethod
    def dawdle(dice: random.Random) -> None:
        """Long enough, now and then, for the others to stop spinning and fall asleep."""
        if dice.random() < 0.1:
            time.sleep(min(0.07, dice.expovariate(400)))

    def run_lanes(self, phase: Phase) -> None:
        def run(calls, dice):
            for call in self.own(calls):
                self.dawdle(dice)
                if call.kind == "barrier":
                    hvd.barrier(self.sets[call.members])
                else:
                    self.request(call, blocking=dice.random() < 0.7).finish()

        lanes = phase.calls if self.dice.random() < 0.8 else [sum(phase.calls, ())]
        in_parallel([partial(run, lane, self.thread_dice()) for lane in lanes])

    def run_burst(self, phase: Phase) -> None:
        def run(calls, dice):
            requests = []
            for call in calls:
                self.dawdle(dice)
                requests.append(self.request(call, blocking=False))
            dice.shuffle(requests)
            for request in requests:
                # Polling alone must make progress too.
                polls = dice.random() < 0.1 and self.may_poll
                while polls and not request.poll():
                    time.sleep(0.001)
                request.finish()

        calls = self.own(phase.calls[0])
        self.dice.shuffle(calls)
        count = self.dice.randint(1, self.scenario.most_threads)
        in_parallel([partial(run, calls[start::count], self.thread_dice()) for start in range(count)])

    def run_join(self, phase: Phase) -> None:
        (calls,) = phase.calls
        shared_dice = random.Random(calls[0].number + self.seed if calls else 0)
        batches = [shared_dice.randint(0, len(calls)) for _ in range(hvd.size())]
        for index, call in enumerate(calls[: batches[self.rank]]):
            present = tuple(rank for rank, count in enumerate(batches) if count > index)
            self.request(call, blocking=True, present=present).finish()
        last = hvd.join()
        if batches[last] < max(batches):
            raise WrongResultError(f"join() returned {last}, and the ranks made {batches} calls")

    def run_add(self, phase: Phase) -> None:
        self.sets[phase.ranks] = hvd.add_process_set(phase.ranks)

    def run_remove(self, phase: Phase) -> None:
        hvd.remove_process_set(self.sets.pop(phase.ranks))

    def run_pause(self, phase: Phase) -> None:
        if self.rank in phase.ranks:
            time.sleep(LONG_PAUSE)
        hvd.barrier()

    def run_restart(self, _phase: Phase) -> None:
        hvd.barrier()
        hvd.shutdown()
        self.start()

    def cause_fault(self) -> None:
        fault = self.scenario.fault
        if fault.kind == "deadlock":
            faults.note_fault()
            session().agree("a call that no other rank makes", [], 0)
        elif fault.delay is None:
            faults.commit(fault.kind)
        else:
            threading.Timer(fault.delay, faults.commit, [fault.kind]).start()

    def run(self) -> None:
        fault = self.scenario.fault
        is_culprit = fault is not None and fault.rank == self.rank
        for number, phase in enumerate(self.scenario.phases):
            if is_culprit and fault.phase == number:
                self.cause_fault()
            getattr(self, f"run_{phase.kind}")(phase)
        if is_culprit:
            threading.Event().wait()  # The job must not end before its fault has come.
        hvd.barrier()
        print("finished")


def main() -> None:
    faulthandler.dump_traceback_later(SECONDS_TO_STACK_DUMP)
    seed = int(sys.argv[1])
    try:
        Rank(scenario_for(seed), seed).run()
    except Exception as error:
        report(error)
        raise


if __name__ == "__main__":
    main()
