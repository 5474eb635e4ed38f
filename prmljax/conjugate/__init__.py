"""Conjugate models: a prior, and the statistics of the data so far."""
