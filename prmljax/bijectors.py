"""Invertible maps for `pj.Transformed`. Each acts on every number alone."""

from prmljax.distributions.wrappers.bijectors import Affine, Chain, Exp, Sigmoid, Softplus, Tanh

__all__ = ["Affine", "Chain", "Exp", "Sigmoid", "Softplus", "Tanh"]
