"""The posterior of one unknown of a table, arranged as the rows of a result."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from prmljax.conjugate.model import ConjugateModel
from prmljax.core.batched import each_member
from prmljax.distributions.wrappers.integrated import with_summaries
from prmljax.kernels import jit
from prmljax.tables.batches import flatten_batch, on_device, take_members
from prmljax.tables.frames import quoted_list
from prmljax.tables.keys.column import KeyColumn
from prmljax.tables.keys.keys import Keys
from prmljax.tables.readouts.posteriors import Posteriors

SUMMARY_COLUMNS = "mean", "std", "median", "low", "high"
LIFT_COLUMNS = "prob_greater", "median", "low", "high", "prob_equivalent"
COMPARE_COLUMNS = *LIFT_COLUMNS, "prob_best", "expected_loss"
RESULT_COLUMNS = {"term", "count", *SUMMARY_COLUMNS, *COMPARE_COLUMNS}
TermNames = Callable[[int], Sequence[str]]
"""A function from the length of a vector unknown to the names of its entries."""


@jit
def _marginals(model: ConjugateModel) -> OrderedDict:
    return OrderedDict(model.marginals())  # JAX would sort a plain dict


def marginal_of(model: ConjugateModel, parameter: str | None) -> tuple[str, Any]:
    """Return the name and the posterior of one unknown, by default the first, from one kernel."""
    marginals = each_member(model, _marginals)
    name = next(iter(marginals)) if parameter is None else parameter
    if name not in marginals:
        raise ValueError(f"parameter must be one of {quoted_list([*marginals])}, but is {name!r}")
    return name, marginals[name]


class ConditionalPosteriors(NamedTuple):
    """Each row's posterior given each of K quadrature nodes for the prior's parameters.

    The rows are independent under any one node.
    """

    posteriors: Posteriors
    members: np.ndarray
    """Each row's member of `posteriors` under each node, of shape (rows, K)."""
    weights: np.ndarray
    """The probability of each node, of shape (K,)."""


@dataclass(frozen=True, eq=False)
class Readout:
    """A scalar distribution for each key of a table, or for each entry of a key's vector."""

    name: str
    keys: Keys
    """The key of each row, with a column `term` if the unknown is a vector."""
    source: np.ndarray
    """For each row, the index of its key in the table."""
    index: np.ndarray
    """For each row, its member of `posteriors`. Rows with equal statistics share one."""
    posteriors: Posteriors
    conditional: Callable[[np.ndarray, np.ndarray], ConditionalPosteriors] | None = None
    """None, unless the rows share an uncertain prior, and so are not independent. Its arguments
    are each row's baseline row, and the id of each row's experiment."""

    @classmethod
    def of(
        cls,
        name: str,
        d: Any,
        in_float64: bool,
        keys: Keys,
        index: np.ndarray,
        term_names: TermNames,
    ) -> Self:
        """Arrange `d`, of batch (members,) or (members, terms), given each key's member."""
        source = np.arange(len(keys))
        if len(d.batch_shape) > 1:
            source, term = np.indices((len(keys), d.batch_shape[1])).reshape(2, -1)
            labels = KeyColumn("term", "strings", list(term_names(d.batch_shape[1])))
            keys = Keys((*keys.take(source).columns, labels.take(term)))
            index = index[source] * d.batch_shape[1] + term
        posteriors = Posteriors.of(with_summaries(flatten_batch(d)), in_float64)
        return cls(name, keys, source, index, posteriors)

    @property
    def posterior(self) -> Any:
        """The distribution of every row, in JAX's precision."""
        return on_device(take_members(self.index, self.posteriors.batch))

    def require_quantiles(self, **numbers: Any) -> None:
        """Raise unless the family has quantiles, and each option given is one number."""
        if not hasattr(self.posteriors.batch, "quantile"):
            kind = type(self.posteriors.batch).__name__
            raise TypeError(f"the distribution of {self.name} is a {kind}, which has no quantiles")
        for name, x in numbers.items():
            if np.ndim(x):
                raise ValueError(f"{name} must be one number, but has shape {np.shape(x)}")

    def summary(self, mass: float, hdi: bool = False) -> dict[str, np.ndarray]:
        """Return the `SUMMARY_COLUMNS` of each row."""
        self.require_quantiles(mass=mass)
        moments = self.posteriors.moments
        found = moments.mean, moments.std, *self.posteriors.quantiles(mass, hdi)
        pairs = zip(SUMMARY_COLUMNS, found, strict=True)
        return {name: np.asarray(x, float).take(self.index) for name, x in pairs}
