"""mest_jax against its peers: whole public calls, with the answers compared. Linux only.

Each job runs in a new process, so its first call is cold. A peer's loop over replicates is timed
on its first few, and scaled up. It is handed its resamples, while our time includes drawing them.
"""

import argparse
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

from benchmarks.cases import (
    censored,
    columns,
    core,
    diagnostics,
    inference,
    models,
    resampling,
    small,
    solvers,
    stacks,
    studies,
    tables,
)
from benchmarks.harness import report

JOBS = core.JOBS | models.JOBS | inference.JOBS | studies.JOBS | small.JOBS
JOBS |= diagnostics.JOBS | resampling.JOBS | solvers.JOBS
JOBS |= censored.JOBS | columns.JOBS | stacks.JOBS | tables.JOBS


def run(name):
    warnings.simplefilter("ignore")
    return list(JOBS[name]())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; by default all")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rows = [row for rows in pool.map(run, parser.parse_args().jobs or JOBS) for row in rows]
    peers = "statsmodels", "scikit-learn", "glum", "delicatessen", "scipy", "optimistix"
    report("speed", sorted(rows, key=lambda row: row["Ratio"]), peers)


if __name__ == "__main__":
    main()
