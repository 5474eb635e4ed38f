"""Priors for which the rounding of the evidence is larger than what decides."""

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import prmljax as pj


def test_a_faint_spread_among_a_million_members_is_found():
    """The evidence gains one nat over a point, which is less than the rounding of its sum."""
    x = special.ndtri((np.arange(10**6) + 0.5) / 10**6)[None]
    model = pj.NormalMeanModel.noninformative(1.0)
    found = pj.empirical_bayes(model.update(x * 1.002**0.5))
    assert found.converged
    np.testing.assert_allclose(found.value.scale, 0.044706, rtol=2e-3)
    with pytest.warns(UserWarning, match=r"the prior narrows.*`pj.partial_pool`"):
        assert not pj.empirical_bayes(model.update(x * 0.998**0.5)).converged


@pytest.mark.parametrize("family", [pj.Beta, pj.Gamma])
def test_very_narrow_components_keep_the_digits_of_their_weights(family):
    """Both lie a few standard errors from 1e7 rows. Every input is exact in float32."""
    a, b, n = np.array([30_000_000, 30_012_000]), np.array([70_000_000, 69_988_000]), 10**7
    k = np.arange(2_996_001, 3_006_000, 1111)
    if family is pj.Beta:
        model = pj.BinomialModel(pj.Mixture([0.3, 0.7], pj.Beta(a, b)))
        model = model.broadcast_to(len(k)).update(k[None], total_count=n)
    else:
        model = pj.PoissonModel(pj.Mixture([0.3, 0.7], pj.Gamma(a, a + b)))
        model = model.broadcast_to(len(k)).update(k[None], exposure=n)

    def evidence(k, a, b):
        k, a, b = (mp.mpf(int(x)) for x in (k, a, b))
        if family is pj.Beta:
            return mp.beta(a + k, b + n - k) / mp.beta(a, b)
        return mp.rf(a, k) * (a + b) ** a / (a + b + n) ** (a + k)

    with mp.workdps(40):
        odds = [float(evidence(own, a[0], b[0]) / evidence(own, a[1], b[1])) * 3 / 7 for own in k]
    weights = np.asarray(model.posterior().weights)
    np.testing.assert_allclose(weights[:, 0] / weights[:, 1], odds, rtol=1e-5)
