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

THE_EXAMPLE_AND_THEN_A_BAD_ROW = """
import runpy
globals().update(runpy.run_path("notebooks/multi_host.py", run_name="__main__"))
rows = today(args.rank)
rows["x"][5] = np.nan if args.rank == 1 else 0
try:
    model.update(**joined(rows, mesh, ("host", "device")))
except ValueError as error:
    print(error)
"""


def run_hosts(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", THE_EXAMPLE_AND_THEN_A_BAD_ROW, *arguments]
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
