"""Distributions that are made from another."""
