"""Fitting by gradient and by stochastic approximation."""
