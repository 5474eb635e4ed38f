"""Sums and sweeps over rows, in blocks, on padded sizes and over shards."""
