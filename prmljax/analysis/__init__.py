"""Checks and comparisons that work on any distribution."""
