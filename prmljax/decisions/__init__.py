"""Comparisons of posteriors."""
