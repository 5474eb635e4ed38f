"""Roots, fixed points, maxima and integrals, with implicit derivatives."""
