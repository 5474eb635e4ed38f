"""The base classes of distributions, with what they all get: checks, fits and saved names."""
