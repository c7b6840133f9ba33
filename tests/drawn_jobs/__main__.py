"""`python tests/drawn_jobs FIRST COUNT` runs each job plainly and compiled, and prints those that hang or differ.

After every tenth it prints the most open files, threads and memory that a rank's process has.
"""

import argparse
import logging
import sys
import time
from pathlib import Path

sys.path[0] = str(Path(__file__).parent.parent)

if __name__ == "__main__":
    from drawn_jobs.plans import drawn
    from drawn_jobs.pool import Pool

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--log", action="store_true", help="show each job's plan, and onerank's log")
    options, failed = parser.parse_args(), []
    with Pool(logging.INFO if options.log else logging.CRITICAL) as pool:
        for done, seed in enumerate(range(options.first, options.first + options.count), 1):
            plan, started = drawn(seed), time.monotonic()
            if options.log:
                print(repr(plan), flush=True)
            problem = pool.problem_with(plan)
            print(f"seed {seed} ({time.monotonic() - started:.0f} s): {plan}: {problem or 'ok'}", flush=True)
            failed += [seed] * bool(problem)
            if done % 10 == 0:
                print(f"after {done} jobs: {pool.usage()}", flush=True)
    print(f"{options.count - len(failed)} of {options.count} jobs match plain PyTorch. Failed: {failed}")
    sys.exit(bool(failed))
