"""Choose which members of a batch to draw."""

from typing import Any

import numpy as np

from prmljax.core.batched import Batched
from prmljax.kernels import jit, require_concrete


def require_drawable(d: Any) -> None:
    """Refuse anything but a concrete batch of densities."""
    if not (isinstance(d, Batched) and hasattr(d, "log_prob")):
        hint = "; pass its `posterior()`" if hasattr(d, "posterior") else ""
        raise TypeError(f"this plot needs a distribution, not a {type(d).__name__}{hint}")
    require_concrete("plot", d)


def valid_members(d: Any, most: int) -> np.ndarray:
    """Return the flat indices of up to `most` evenly spaced members whose parameters are valid."""
    valid = np.flatnonzero(jit(type(d)._valid)(d))
    if not len(valid):
        raise ValueError(f"no member of this {type(d).__name__} has valid parameters to draw")
    return valid[np.linspace(0, len(valid) - 1, min(len(valid), most)).round().astype(int)]


def select_members(d: Any, indices: np.ndarray) -> Any:
    """Return the members at these flat indices, as a batch of one axis."""
    return d[np.unravel_index(indices, d.batch_shape)] if d.batch_shape else d.broadcast_to(1)
