"""Finite mixtures, EM and its starts."""
