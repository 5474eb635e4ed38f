"""The code blocks of the README and of each page run, in order."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
BLOCKS = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.logic
@pytest.mark.parametrize("page", BLOCKS)
def test_code_blocks_run_and_give_numbers(page):
    names = {"__name__": __name__}
    exec("\n".join(BLOCKS[page]), names)
    results = [
        leaf for leaf in jax.tree.leaves(list(names.values())) if isinstance(leaf, jax.Array)
    ]
    assert results
    assert all(np.isfinite(leaf).all() for leaf in results)
