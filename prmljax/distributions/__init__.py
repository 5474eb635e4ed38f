"""The distributions, one family a file."""
