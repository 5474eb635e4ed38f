"""Batches of small matrices."""
