"""In one dimension the family is `NormalGamma`, whose estimator shares no step with its own."""

import numpy as np
import pytest

import prmljax as pj

pytestmark = pytest.mark.logic


@pytest.mark.parametrize("loc", [None, 999.5])
def test_a_fit_with_groups_and_gaps_is_that_of_normal_gamma(loc):
    rng = np.random.default_rng(0)
    precision = rng.gamma(3, 1, 60)
    mean = 1000 + rng.normal(size=60) / np.sqrt(2 * precision)
    mean[3] = precision[8] = np.nan
    options = {"groups": np.arange(60) % 2, "num_groups": 2, "missing": "omit"}
    options["weights"] = rng.integers(3, size=60)
    want = pj.NormalGamma.fit((mean, precision), loc=loc, **options)
    got = pj.MultivariateNormalGamma.fit((mean[:, None], precision), loc=loc and [loc], **options)
    np.testing.assert_allclose(got.loc[:, 0], want.loc, 2e-7, equal_nan=False)
    np.testing.assert_allclose(
        [got.precision[:, 0, 0], got.concentration, got.rate, got.mode[1]],
        [want.count, want.concentration, want.rate, want.mode[1]],
        1e-5,
        equal_nan=False,
    )
