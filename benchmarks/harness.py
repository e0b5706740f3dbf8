"""Timing two routes to one answer side by side, and recording the result."""

import json
import os
import platform
import statistics
import time
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
from threadpoolctl import threadpool_limits

RESULTS = Path(__file__).parent / "results"


def timed(run, repeats=5):
    """The answer, the seconds of the first call, and the median seconds once warm."""
    seconds = []
    for _ in range(repeats + 1):
        answer = None  # Frees the last answer's memory, as a caller's loop would.
        began = time.perf_counter()
        answer = run()
        seconds.append(time.perf_counter() - began)
    return answer, seconds[0], statistics.median(seconds[1:])


def memory(field):
    """One of Linux's counts of this process's memory, in MB."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6


def measured(run, repeats=5):
    """`timed`, followed by the most memory that the calls added."""
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the process's record of its peak.
    before = memory("VmRSS")
    return *timed(run, repeats), memory("VmHWM") - before


def row(work, peer, target, ours, peer_seconds, difference):
    _, cold, warm, added = ours
    return {
        "Work": work,
        "Peer": peer,
        "First call, s": cold,
        "Warm, s": warm,
        "Peak, MB": round(added),
        "Peer, s": peer_seconds,
        "Ratio": peer_seconds / warm,
        "Target": target or (2 if peer_seconds > 0.05 else ""),
        "Difference, SE": float(difference),
    }


def versus(work, peer, ours, theirs, gap):
    """A row for two calls. `gap` compares their answers."""
    ours, (answer, seconds) = measured(ours, 3), timed_peer(theirs, 1)
    return row(work, peer, "", ours, seconds, np.max(np.abs(gap(ours[0], answer))))


def timed_peer(run, repeats=3):
    """The answer and warm seconds of a peer, with whichever BLAS threading suits it best."""
    results = []
    for threads in (1, None):
        with threadpool_limits(threads):
            results.append(timed(run, repeats))
    answer, _, seconds = min(results, key=lambda result: result[2])
    return answer, seconds


def machine(packages):
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "cores": os.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        **{package: version(package) for package in ("jax", "numpy", *packages)},
    }


def report(name, rows, packages=(), directory=None):
    """Print `rows`, a list of dicts, as a Markdown table, and write them as JSON."""
    facts = machine(packages)
    print(", ".join(f"{key} {value}" for key, value in facts.items()), end="\n\n")
    print("|", " | ".join(rows[0]), "|")
    print("|", " | ".join("---" for _ in rows[0]), "|")
    for row in rows:
        cells = (f"{v:.3g}" if isinstance(v, float) else str(v) for v in row.values())
        print("|", " | ".join(cells), "|")
    path = Path(directory or RESULTS) / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": facts, "rows": rows}, indent=2) + "\n")
