"""Hierarchical posteriors on a dense grid, in float64, under the manual's hyperpriors."""

import numpy as np
from scipy import special, stats


class Grid:
    """Each member's posterior as a mixture over the grid's points that have any weight."""

    def __init__(self, log_density, family, *parameters):
        weights = special.softmax(log_density.ravel())
        kept = weights > 1e-9
        self.weights, self.family = weights[kept] / weights[kept].sum(), family
        shape = (*log_density.shape, np.shape(parameters[0])[-1])
        self.parameters = [
            np.broadcast_to(p, shape).reshape(len(kept), -1)[kept] for p in parameters
        ]

    def given(self, member):
        return self.family(*(p[:, member] for p in self.parameters))

    def moments(self, member):
        d = self.given(member)
        mean = self.weights @ d.mean()
        return mean, np.sqrt(self.weights @ (d.var() + (d.mean() - mean) ** 2))

    def assert_interval(self, member, ends, bound=0.05, levels=(0.025, 0.975)):
        """Each of `ends` is within `bound` standard deviations of the quantile at its level."""
        slack = bound * self.moments(member)[1] * np.array([[-1], [1]])
        low, high = self.given(member).cdf((np.asarray(ends) + slack)[..., None]) @ self.weights
        assert ((low < levels) & (levels < high)).all(), (ends, low, high)

    def draws(self, size=200_000):
        """(size, members), jointly."""
        rng = np.random.default_rng(0)
        points = rng.choice(len(self.weights), size, p=self.weights)
        return self.family(*(p[points] for p in self.parameters)).rvs(random_state=rng)


def _plane(centre, spread, strengths):
    """Centres that crowd about the overall estimate, as a strong prior's posterior does."""
    z = np.linspace(-1, 1, 201)
    reach = np.arcsinh(12 / spread)
    x = centre + spread * np.sinh(reach * z)
    log_step = np.log(np.cosh(reach * z))
    return x[:, None, None], log_step[:, None], np.linspace(*strengths, 140)[None, :, None]


def chances(k, n):
    k, n = np.broadcast_arrays(np.asarray(k, float), n)
    overall = (k.sum() + 0.5) / (n.sum() + 1)
    spread = (n.sum() * overall * (1 - overall)) ** -0.5
    x, log_step, t = _plane(special.logit(overall), spread, (-5, np.log(n.sum()) + 12))
    a, b = np.exp(t) * special.expit(x), np.exp(t) * special.expit(-x)
    evidence = (special.betaln(a + k, b + n - k) - special.betaln(a, b)).sum(-1)
    prior = np.log(a * b) - 2.5 * t - (0.05 * (a + b) / (a * b)) ** 2
    return Grid(evidence + prior[..., 0] + log_step, stats.beta, a + k, b + n - k)


def rates(k, exposure):
    k, exposure = np.broadcast_arrays(np.asarray(k, float), exposure)
    overall = (k.sum() + 1) / exposure.sum()
    x, log_step, t = _plane(np.log(overall), (k.sum() + 1) ** -0.5, (-5, np.log1p(k.sum()) + 12))
    a, b = np.exp(t) + 0 * x, np.exp(t - x)
    evidence = special.gammaln(a + k) - special.gammaln(a) - a * np.log1p(exposure / b)
    evidence = (evidence - k * np.log(b + exposure)).sum(-1)
    excess = np.log1p(np.exp(x) / (10 * overall))
    prior = x - excess - excess**2 / 2 - t / 2 - (0.05 / a) ** 2
    family = lambda shape, rate: stats.gamma(shape, scale=1 / rate)  # noqa: E731
    return Grid(evidence + prior[..., 0] + log_step, family, a + k, b + exposure)


def means(y, se):
    """Flat in μ and τ, with no taper."""
    y, se = np.broadcast_arrays(np.asarray(y, float), se)
    whole = np.sqrt(np.mean((y - y.mean()) ** 2 + se**2))
    z = np.linspace(-5, 5, 161)[:, None, None]
    tau = whole * np.geomspace(1e-5, 300, 200)[None, :, None]
    weights = 1 / (tau**2 + se**2)
    total = weights.sum(-1, keepdims=True)
    mu = (weights * y).sum(-1, keepdims=True) / total + z / np.sqrt(total)
    evidence = (
        stats.norm(mu, weights**-0.5).logpdf(y).sum(-1) + np.log(tau / np.sqrt(total))[..., 0]
    )
    variance = 1 / (1 / tau**2 + 1 / se**2)
    return Grid(evidence, stats.norm, variance * (mu / tau**2 + y / se**2), np.sqrt(variance))


def many_means(y, se, members):
    """As `means`, for only the first members. μ is integrated out in closed form."""
    whole, each = np.sqrt(np.var(y) + np.mean(se**2)), []
    for tau in whole * np.linspace(0.0005, 1, 1000):
        weights = 1 / (tau**2 + se**2)
        total, pull = weights.sum(), se[:members] ** 2 * weights[:members]
        gaps = y - (weights * y).sum() / total  # BLAS would start threads for each product
        log_density = (np.log(weights) - weights * gaps**2).sum() - np.log(total)
        std = np.sqrt(pull * tau**2 + pull**2 / total)
        each.append((log_density / 2, y[:members] - pull * gaps[:members], std))
    log_density, mean, std = map(np.array, zip(*each, strict=True))
    return Grid(log_density, stats.norm, mean, std)
