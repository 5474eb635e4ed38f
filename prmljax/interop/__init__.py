"""Bridges to NumPyro and SciPy, which are imported on use."""

from typing import Any

from prmljax.core.distribution import Distribution
from prmljax.core.extras import extra
from prmljax.interop.scipy import from_scipy, to_scipy

__all__ = ["from_scipy", "to_numpyro", "to_scipy"]


def to_numpyro(d: Distribution) -> Any:
    """`d` as a NumPyro distribution, for `numpyro.sample`. It needs the extra `numpyro`.

    Densities and draws stay this library's, with their accuracy and their derivatives. A family
    of your own works too. A (mean, precision) pair does not, as a site holds one array.
    """
    extra("numpyro", "numpyro")
    from prmljax.interop.numpyro import Wrapped

    return Wrapped(d)
