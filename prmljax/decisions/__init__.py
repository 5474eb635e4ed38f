"""Comparisons of independent continuous variables, by deterministic quadrature.

Each result has two kernels. The quick one replaces the cdfs by Chebyshev series (`series`), and
checks its own answer. The exact one integrates the true cdfs (`curves`). `fallback` takes the
second only for the members that fail the first.
"""
