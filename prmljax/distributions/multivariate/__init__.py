"""Families of vectors, matrices and pairs."""
