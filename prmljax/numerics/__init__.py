"""Stable building blocks: arrays in, arrays out. Nothing here is public."""
