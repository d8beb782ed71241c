"""Try many random graphs: `python -m tests.fuzz [--graphs N] [--first SEED]`."""

import argparse
import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.fuzz.trials import try_seeds

_GRAPHS_A_PROCESS = 1_000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    seeds, cores = range(options.first, options.first + options.graphs), os.cpu_count()
    size = min(-(-len(seeds) // cores), _GRAPHS_A_PROCESS)
    shares = [seeds[start : start + size] for start in range(0, len(seeds), size)]
    counts, context = Counter(), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(cores, context, max_tasks_per_child=1) as pool:
        for more, faults in pool.map(try_seeds, shares):
            counts.update(more, faults=len(faults))
            for seed, fault in faults.items():
                print(f"seed {seed}: {fault}")
            print(f"{counts['graphs']:,} of {len(seeds):,} tried", flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:8,} {name}")
    sys.exit(bool(counts["faults"]))


if __name__ == "__main__":
    main()
