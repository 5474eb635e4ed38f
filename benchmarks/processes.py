"""Whole jobs, each in a new process: from its imports to its answer.

Ours runs cold, with nothing compiled, and cached, after a run on a table of another size.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

PROGRAM = """
import sys
import numpy as np
table = np.load(sys.argv[1] + "/x.npy"), np.load(sys.argv[1] + "/ids.npy")
{script}
np.save(sys.argv[1] + "/answer.npy", answer(*table, int(table[1].max()) + 1))
"""
OURS = """
import prmljax as pj
if sys.argv[2:]:
    pj.enable_cache(sys.argv[2])
"""


class Job(NamedTuple):
    work: str
    table: Callable
    rows: int
    groups: int
    peer: str
    theirs: str
    ours: str
    targets: str


def clicks(rng, rows, groups):
    ids = rng.integers(groups, size=rows, dtype=np.int32)
    return rng.random(rows, np.float32) < rng.beta(2, 18, groups).astype(np.float32)[ids], ids


def delays(rng, rows, groups):
    x = 100 + 2 * rng.standard_normal(rows, np.float32)
    return x, rng.integers(groups, size=rows, dtype=np.int32)


def blobs(rng, rows, groups):
    ids = rng.integers(groups, size=rows)
    return rng.standard_normal((rows, groups), np.float32) + 4 * np.eye(groups, dtype="f4")[
        ids
    ], ids


RATES = (
    "SciPy",
    """
from scipy import optimize, special
def answer(x, ids, groups):
    hits = np.bincount(ids, x, groups)
    counts = np.stack([hits, np.bincount(ids, minlength=groups) - hits])
    def loss(logs):
        prior = np.exp(logs)
        after = prior[:, None] + counts
        shared = special.digamma(prior.sum()) - special.digamma(after.sum(0)).mean()
        slopes = special.digamma(after).mean(1) - special.digamma(prior) + shared
        return special.betaln(*prior) - special.betaln(*after).mean(), -prior * slopes
    start, stop = np.log([10 * x.mean(), 10]), {"gtol": 1e-7, "ftol": 0}
    best = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=stop)
    return special.betaincinv(*(np.exp(best.x)[:, None] + counts), [[0.025], [0.975]])
""",
    """
def answer(x, ids, groups):
    model = pj.BernoulliModel(pj.Beta(1.0, 1.0)).update(x, groups=ids, num_groups=groups)
    return model.with_prior(pj.empirical_bayes(model).value).posterior().interval(0.95)
""",
)
MEANS = (
    "NumPy with SciPy",
    """
from scipy import special
def answer(x, ids, groups):
    x, ids = x.astype(float), ids.astype(np.intp)
    count, total, squares = (np.bincount(ids, term, groups) for term in (None, x, x * x))
    mean = total / count
    reach = special.stdtrit(count - 1, 0.975) * np.sqrt((squares / count - mean**2) / (count - 1))
    return mean - reach, mean + reach
""",
    """
def answer(x, ids, groups):
    model = pj.NormalModel.noninformative().update(x, groups=ids, num_groups=groups)
    return model.posterior().mean_marginal().interval(0.95)
""",
)
CLUSTERS = (
    "scikit-learn",
    """
from sklearn.mixture import GaussianMixture
def answer(x, ids, groups):
    options = {"n_init": 4, "tol": 1e-5, "max_iter": 500, "random_state": 0}
    return [GaussianMixture(k, **options).fit(x).score(x) for k in range(2, 7)][2:]
""",
    """
import jax
def answer(x, ids, groups):
    options = {"family": pj.MultivariateNormal, "key": jax.random.key(0), "tol": 1e-5}
    fits = (pj.Mixture.fit(x, num_components=k, **options) for k in range(2, 7))
    return [np.mean(np.asarray(fit.log_prob(x))) for fit in fits][2:]
""",
)
JOBS = {
    "whole_rates": Job(
        "Click rates: 1e6 rows, 1e5 groups", clicks, 10**6, 10**5, *RATES, "0.35×, 0.6×"
    ),
    "whole_rates_large": Job(
        "The same, 5e7 rows, 1e6 groups", clicks, 5 * 10**7, 10**6, *RATES, "1.3×, 1.7×"
    ),
    "whole_means_large": Job(
        "t intervals, 1e8 rows, 1e6 groups", delays, 10**8, 10**6, *MEANS, "1.2×, 1.5×"
    ),
    "whole_clusters": Job(
        "Mixtures of 2 to 6 Gaussians, 1e5 rows, D = 4", blobs, 10**5, 4, *CLUSTERS, "1.5×, 3×"
    ),
}


def run(program, folder, *arguments):
    """The seconds that it takes, and what it prints. Bytecode is cached, as for a real install."""
    unset = ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")
    variables = {k: v for k, v in os.environ.items() if k not in unset}
    variables["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    command = [sys.executable, "-c", program, folder, *arguments]
    start = time.perf_counter()
    done = subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE)
    return time.perf_counter() - start, done.stdout


def _timed(script, folder, *cache):
    seconds, _ = run(PROGRAM.format(script=script), folder, *cache)
    return seconds, np.load(folder / "answer.npy")


def report(job, runs=3):
    """Print a job's row, of median times, and return whether its answers agree."""
    rng, times, agree = np.random.default_rng(0), [], True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for day in range(runs + 1):  # the first fills the caches
            grown = 1 + day / 400
            x, ids = job.table(rng, int(job.rows * grown), int(job.groups * grown))
            np.save(folder / "x.npy", x), np.save(folder / "ids.npy", ids)
            sides = [_timed(job.theirs, folder), _timed(OURS + job.ours, folder, folder / "cache")]
            if day:
                sides.append(_timed(OURS + job.ours, folder))
                times.append([seconds for seconds, _ in sides])
            agree &= all(np.allclose(got, sides[0][1], 2e-3, 0) for _, got in sides)
    peer, cached, cold = map(statistics.median, zip(*times, strict=True))
    ours = " | ".join(f"{seconds:.1f}, **{peer / seconds:.2f}×**" for seconds in (cold, cached))
    print(f"| {job.work} | {job.peer} {peer:.1f} | {ours} | {job.targets} |", flush=True)
    return agree
