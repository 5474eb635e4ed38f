"""Sets for supports and parameters. Each has `contains(x)`, and `ndim`, the rank of a value."""

from prmljax.data.constraints import (
    Constraint,
    Interval,
    binary,
    count,
    nonnegative,
    positive,
    positive_definite,
    positive_vector,
    real,
    real_vector,
    simplex,
    unit_interval,
)

__all__ = [
    "Constraint",
    "Interval",
    "binary",
    "count",
    "nonnegative",
    "positive",
    "positive_definite",
    "positive_vector",
    "real",
    "real_vector",
    "simplex",
    "unit_interval",
]
