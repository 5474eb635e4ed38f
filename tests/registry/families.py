"""All the families."""

import pytest

from tests.registry.arrays import ARRAYS
from tests.registry.derived import DERIVED
from tests.registry.scalars import SCALARS

FAMILIES = SCALARS + ARRAYS + DERIVED
BY_CLASS = {case.cls: case for case in reversed(FAMILIES)}


def each(cases, keep=lambda case: True):
    """Parametrise on `case`. A row's tests share a worker, and so their compiled code."""

    def marked(case):
        group = pytest.mark.xdist_group(getattr(case, "group", case.name))
        return pytest.param(case, id=case.name, marks=group)

    return pytest.mark.parametrize("case", [marked(x) for x in cases if keep(x)], indirect=True)
