"""The manual's code runs, its table of conventions is true, and the notebooks are tidy."""

import json
import re

import jax
import numpy as np
import pytest
from scipy import stats

import prmljax as pj
from tests.manual import PROGRAMS, ROOT


@pytest.mark.logic
@pytest.mark.parametrize("page", PROGRAMS)
def test_code_blocks_run_and_give_numbers(page):
    names = {"__name__": __name__}
    code = PROGRAMS[page]
    for package in re.findall(r"^import (matplotlib|numpyro|pyarrow)", code, re.MULTILINE):
        pytest.importorskip(package)
    exec(code, names)
    results = [
        leaf for leaf in jax.tree.leaves(list(names.values())) if isinstance(leaf, jax.Array)
    ]
    assert results
    assert all(np.isfinite(leaf).all() for leaf in results)


TABLE = re.findall(
    r"^\| `([A-Z].*?)` \| `(.*?)` \| `?(.*?)`? ?\|$",
    (ROOT / "docs/interop.md").read_text("utf-8"),
    re.MULTILINE,
)


@pytest.mark.logic
@pytest.mark.parametrize(("ours", "scipy", "numpyro"), TABLE, ids=[row[0] for row in TABLE])
def test_the_table_of_conventions(ours, scipy, numpyro):
    factor = np.array([[1.5, 0], [0.5, 2]])
    names = {"n": 7, "p": 0.3, "a": 2.5, "b": 4.0, "m": 0.5, "s": 2.0, "df": 4.5, "L": factor}
    names |= {"S": factor @ factor.T, "loc": factor[1], "alpha": factor[1]}
    names |= {"probs": np.array([0.25, 0.75])}
    frozen = eval(f"stats.{scipy}", names | {"stats": stats})
    x = np.squeeze(frozen.rvs(random_state=0)) if hasattr(frozen, "rvs") else np.array([3, 4])
    wanted = frozen.logpdf(x) if hasattr(frozen, "logpdf") else frozen.logpmf(x)
    np.testing.assert_allclose(eval(f"pj.{ours}", names | {"pj": pj}).log_prob(x), wanted, 1e-5)
    if numpyro:
        with jax.numpy_dtype_promotion("standard"):
            theirs = pytest.importorskip("numpyro").distributions
            d = eval(f"theirs.{numpyro}", names | {"theirs": theirs})
            np.testing.assert_allclose(jax.jit(d.log_prob)(x), wanted, 1e-4)


@pytest.mark.logic
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_keeps_small_clean_outputs(path):
    cells = [c for c in json.loads(path.read_text("utf-8"))["cells"] if c["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    kinds = {o.get("name", o["output_type"]) for cell in cells for o in cell["outputs"]}
    assert "display_data" in kinds
    assert not kinds & {"error", "stderr"}
    assert path.stat().st_size < 500_000
