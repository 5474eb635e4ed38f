"""Decisions in float64, by SciPy's adaptive quadrature over quantiles."""

import warnings

import numpy as np
from scipy import integrate, optimize, special

SCORES = np.linspace(-7.5, 7.5, 31)


class Blend:
    """A mixture of SciPy's distributions."""

    def __init__(self, weights, *parts):
        self.weights, self.parts = weights, parts

    def __getattr__(self, name):
        pairs = list(zip(self.weights, self.parts, strict=True))
        return lambda x: sum(w * getattr(part, name)(x) for w, part in pairs)


def parts_of(d):
    return zip(d.weights, d.parts, strict=True) if isinstance(d, Blend) else [(1, d)]


def at_score(d, z):
    return np.piecewise(special.ndtr(-abs(z)), [z < 0], [d.ppf, d.isf])


def expect(d, f, corners=()):
    """E[f(x)], for an `f` that is smooth between the corners."""
    nodes, weights, total = *np.polynomial.legendre.leggauss(12), 0
    for weight, part in parts_of(d):
        breaks = special.ndtri(part.cdf(np.asarray(corners, float))).clip(-7.5, 7.5)
        ends = np.unique(np.r_[SCORES, breaks])
        half = np.diff(ends)[:, None] / 2
        z = ends[:-1, None] + half * (1 + nodes)
        total += weight * (half * weights * np.exp(-z * z / 2) * f(at_score(part, z))).sum()
    return total / np.sqrt(2 * np.pi)


def landmarks(d):
    return np.concatenate([at_score(part, SCORES) for _, part in parts_of(d)])


def contrast_cdf(x, y, amount, relative):
    marks = landmarks(x)
    if not relative:
        return expect(y, lambda t: x.cdf(t + amount), marks - amount)
    with np.errstate(all="ignore"):
        corners = np.nan_to_num(np.r_[0, marks / (1 + amount), marks / (1 - amount)])
    return expect(y, lambda t: x.cdf(t + amount * abs(t)), corners)


def loss(members, k, best="max"):
    """The integral over x of the chance that member k is worse than x, and a rival better."""
    worse, better = ("cdf", "sf") if best == "max" else ("sf", "cdf")

    def chance(x):
        with np.errstate(divide="ignore"):
            none = sum(np.log1p(-getattr(d, better)(x)) for d in members if d is not members[k])
        return -np.expm1(none) * getattr(members[k], worse)(x)

    ends = np.unique(np.concatenate([landmarks(d) for d in members]))
    nodes, weights = np.polynomial.legendre.leggauss(40)
    half = np.diff(ends)[:, None] / 2
    return (half * weights * chance(ends[:-1, None] + half * (1 + nodes))).sum()


def student_loss(df):
    """Of either of two standard t's: ∫ F (1 − F), with x = sinh u out to where it has ended."""

    def chance(u):
        tail = special.stdtr(df, -np.sinh(u))
        return 2 * tail * (1 - tail) * np.cosh(u)

    with warnings.catch_warnings(action="ignore"):
        return integrate.quad(chance, 0, 300, points=[1, 3, 10, 30, 100], epsabs=0)[0]


def shortest(d, mass):
    """The interval whose ends have one density, for a `d` whose peak is inside its support."""

    def ends(u):
        return d.ppf((1 - mass) * special.expit(u)), d.isf((1 - mass) * special.expit(-u))

    return ends(optimize.brentq(lambda u: np.log(np.divide(*d.pdf(ends(u)))), -25, 25, xtol=1e-13))
