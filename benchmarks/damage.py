"""Damage checkpoints at random, and count what `load` and a resumed job make of them."""

import argparse
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import mest_jax as mx
from benchmarks.harness import report

STORED = Path(__file__).parents[1] / "tests" / "stored"
REPS = 1500
# The stored jobs are of these rows, which hold floats, truth values and an index.
STEPS = np.arange(40)
ROWS = {"y": (STEPS * 37 % 101) / 16, "treated": STEPS % 3 == 0, "site": STEPS % 2}


def loss(params, row):
    return (row["y"] - params["site"][row["site"]] - params["effect"] * row["treated"]) ** 2


def fit(**design):
    return mx.fit(loss, {"site": np.zeros(2), "effect": 0.0}, ROWS, **design)


def least_squares(weights):
    """The estimates under each row of weights, from the normal equations."""
    X = np.c_[np.eye(2)[ROWS["site"]], ROWS["treated"]]
    weighted = weights[:, None] * X.T
    return np.linalg.solve(weighted @ X, weighted @ ROWS["y"][:, None])[..., 0]


def damaged(data, kind, rng):
    """A run of 1 to 8,192 bytes is hit; in a third of the cases, within the first 2,048."""
    length = int(2 ** rng.uniform(0, 13))
    start = int(rng.integers(2048 if rng.random() < 1 / 3 else len(data)))
    before, run, after = data[:start], data[start : start + length], data[start + length :]
    harmed = {
        "truncated": data[: -length if rng.random() < 0.5 else start],
        "zeroed": before + bytes(len(run)) + after,
        "overwritten": before + rng.bytes(len(run)) + after,
        "one bit": before + bytes([data[start] ^ 1 << rng.integers(8)]) + data[start + 1 :],
        "removed": before + after,
        "repeated": before + run + run + after,
    }[kind]
    return harmed if harmed != data else damaged(data, kind, rng)


KINDS = ("truncated", "zeroed", "overwritten", "one bit", "removed", "repeated")


def trial(res, truth, data, path):
    """What `load` and then the job's own call do with a file that holds `data`."""

    def verdict(call):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                boot = call()
            except mx.InputError:
                return "refused"
        # A replicate is promised to 1e-5 standard errors.
        gaps = np.abs(boot.replicates - truth[np.clip(boot.numbers, 0, len(truth) - 1)])
        is_right = (gaps <= 1e-5 * truth.std(0)).all() and np.allclose(boot.estimate, res.estimate)
        is_told = any("damaged" in str(warning.message) for warning in caught)
        return "wrong" if not is_right else "reported" if is_told else "right"

    path.write_bytes(data)
    loaded = verdict(lambda: mx.load(path))
    resumed = verdict(lambda: res.bootstrap(len(truth), checkpoint=path, progress=False))
    if resumed == "refused":
        assert path.read_bytes() == data
    else:
        assert verdict(lambda: mx.load(path)) == "right"
        assert len(mx.load(path).ok) == len(truth)
    return loaded, resumed


def trials(count, folder, seed=0):
    """For each format and kind of damage, `count` pairs of verdicts."""
    res, rng, path = fit(), np.random.default_rng(seed), Path(folder) / "job.mest"
    for reps in (REPS // 3, REPS):
        boot = res.bootstrap(reps, checkpoint=path, progress=False)
    truth = least_squares(np.array([boot.weights(b) for b in range(REPS)]))
    files = {2: path.read_bytes(), 1: (STORED / "format-1-long.mest").read_bytes()}
    return {
        (version, kind): [trial(res, truth, damaged(data, kind, rng), path) for _ in range(count)]
        for version, data in files.items()
        for kind in KINDS
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200, help="for each format and kind")
    with tempfile.TemporaryDirectory() as folder:
        found = trials(parser.parse_args().trials, folder)
    rows = []
    for (version, kind), pairs in found.items():
        loads, resumes = map(Counter, zip(*pairs, strict=True))
        row = {f"Load {word}": loads[word] for word in ("reported", "refused", "right", "wrong")}
        row |= {f"Resume {word}": resumes[word] for word in ("refused", "wrong")}
        rows.append({"Format": version, "Damage": kind, **row})
    report("damage", rows)
    if any(row["Resume wrong"] or (row["Format"] == 2 and row["Load wrong"]) for row in rows):
        raise SystemExit("A damaged checkpoint gave wrong replicates.")


if __name__ == "__main__":
    main()
