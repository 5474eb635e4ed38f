"""SciPy's von Mises, with a cdf that starts again in each turn. This imports `scipy.stats`."""

from typing import Any

import numpy as np
from scipy import stats


class _Periodic(type(stats.vonmises)):  # type: ignore[misc]
    def _cdf(self, x: Any, kappa: Any) -> Any:
        turns = np.where(abs(x) <= np.pi * (1 + 1e-12), 0, np.round(x / (2 * np.pi)))
        return stats.vonmises.cdf(x - 2 * np.pi * turns, kappa)

    def _ppf(self, p: Any, kappa: Any) -> Any:
        return stats.vonmises.ppf(p, kappa)


periodic_von_mises = _Periodic(name="vonmises")
