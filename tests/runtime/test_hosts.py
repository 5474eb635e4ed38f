"""Two real processes on 127.0.0.1, with two CPU devices each."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import chex
import numpy as np
import pytest

import prmljax as pj
from notebooks.multi_host import GROUPS, history, today

THE_EXAMPLE_AND_MORE = """
import runpy
globals().update(runpy.run_path("notebooks/multi_host.py", run_name="__main__"))
rows = today(args.rank)
rows["x"][5] = np.nan if args.rank == 1 else 0
try:
    model.update(**joined(rows, mesh, ("host", "device")))
except ValueError as error:
    print(error)

x = np.concatenate([today(rank)["x"] for rank in (0, 1)]).astype(float)
spread = joined(today(args.rank)["x"], mesh, ("host", "device"))
start = pj.Mixture([0.5, 0.5], pj.Normal([1005.0, 1015.0], 3.0))
for call in (
    pj.Normal.fit,
    lambda x: pj.em(start, x, steps=5, tol=0).value,
    lambda x: pj.Normal(x, 1.0).log_prob(1000.0).sum(),
):
    for a, b in zip(*(jax.tree.leaves(call(rows)) for rows in (spread, x))):
        np.testing.assert_allclose(a, b, rtol=2e-5)
print(repr(pj.Normal(spread, 1.0)))
try:
    pj.save(f"{args.save}{args.rank}", pj.Normal(spread, 1.0))
except ValueError as error:
    print(error)
from jax.experimental.multihost_utils import process_allgather
pj.save(f"{args.save}{args.rank}", process_allgather(pj.Normal(spread, 1.0), tiled=True))
np.testing.assert_array_equal(pj.load(f"{args.save}{args.rank}").loc, x)
"""


def run_hosts(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", THE_EXAMPLE_AND_MORE, *arguments]
    command += ["--coordinator", coordinator, "--hosts", "2", "--rank"]
    env = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    options = {"cwd": Path(__file__).parents[2], "env": env, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        hosts = [stack.enter_context(subprocess.Popen([*command, k], **options)) for k in "01"]
        for host in hosts:
            stack.callback(host.kill)
        outputs = [host.communicate(timeout=180)[0].decode() for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0]
    return outputs


@pytest.mark.logic
def test_two_processes_agree_with_one(tmp_path):
    outputs, got = run_hosts("--save", tmp_path / "model"), pj.load(tmp_path / "model")
    chunks = [chunk for rank in (0, 1) for chunk in (*history(rank), today(rank))]
    x, ids = (np.concatenate([chunk[name] for chunk in chunks]) for name in ("x", "groups"))
    one = pj.NormalModel.noninformative().update(x, groups=ids, num_groups=GROUPS)
    chex.assert_trees_all_close(got.posterior(), one.posterior(), rtol=1e-6)
    np.testing.assert_array_equal(got.count, np.bincount(ids))
    variances = [x[ids == group].var(dtype=float) for group in range(GROUPS)]
    np.testing.assert_allclose(got.mle().variance, variances, rtol=1e-6)
    for output in outputs:
        assert f"{len(x)} rows" in output
        assert "a row on one of the hosts is bad" in output
        assert "loc=<float32[8192] on several hosts>" in output
        assert "first gather them" in output
