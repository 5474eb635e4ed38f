"""Histograms, kernel densities and nearest neighbours (PRML 2.5)."""
