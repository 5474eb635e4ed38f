"""All the families."""

import pytest

from tests.registry.arrays import ARRAYS
from tests.registry.derived import DERIVED
from tests.registry.scalars import SCALARS

FAMILIES = SCALARS + ARRAYS + DERIVED
BY_CLASS = {case.cls: case for case in reversed(FAMILIES)}


def each(cases, keep=lambda case: True):
    """Parametrise on `case`. A row's tests share a worker, and so their compiled code."""
    marked = [
        pytest.param(case, id=case.name, marks=pytest.mark.xdist_group(case.name))
        for case in cases
        if keep(case)
    ]
    return pytest.mark.parametrize("case", marked, indirect=True)
