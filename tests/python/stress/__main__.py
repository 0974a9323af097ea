"""The long form of the stress test: PYTHONPATH=tests/python python -m stress --jobs 1000

A seed fixes the ranks, the calls, their orders and the fault. The machine's timing is not repeated, so a
race may need --repeat to show again.
"""

import argparse
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from stress.judge import run_seed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="the first seed (0)")
    parser.add_argument("--jobs", type=int, default=1000, help="how many seeds to run (1000)")
    parser.add_argument("--repeat", type=int, default=1, help="how often to run each (1)")
    parser.add_argument("--parallel", type=int, default=1, help="jobs at a time (1)")
    options = parser.parse_args()

    seeds = [*range(options.seed, options.seed + options.jobs)] * options.repeat
    failed, places, endings, slowest = [], Counter(), Counter(), (0.0, None)
    with ThreadPoolExecutor(options.parallel) as pool:
        for verdict in pool.map(run_seed, seeds):
            fault = verdict.scenario.fault
            places[verdict.scenario.place] += 1
            endings[fault.kind if fault else "no fault"] += 1
            if seconds := verdict.outcome.seconds_since_fault():
                slowest = max(slowest, (seconds, verdict.seed))
            if verdict.complaints:
                failed.append(verdict.seed)
                print(verdict, end="\n\n", flush=True)
    print(f"{len(seeds)} jobs: {dict(places)}\n{dict(endings)}")
    print("The longest time from a fault to the job's end was {:.2f} s, with seed {}.".format(*slowest))
    print(f"These seeds failed: {failed}" if failed else "None failed.")
    return bool(failed)


sys.exit(main())
