"""The base of every family: a density that can be fitted."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array, lax

from prmljax.core.censoring import (
    Events,
    censored_schema,
    censored_start,
    estimate_censored,
    maximize_censored,
)
from prmljax.core.density import Density, parts_of, value_ranks
from prmljax.core.estimation import Estimate, collapse_bounds, schema_of, table_for, template_for
from prmljax.core.fit import fit_table
from prmljax.core.likelihood import (
    first_guess,
    initial_size,
    maximize_likelihood,
    scaled_to_rows,
    shape_penalty,
)
from prmljax.data.constraints import Constraint, finite_arrays
from prmljax.data.inputs import Frozen, Numbers
from prmljax.data.pytree import fields_of, replace
from prmljax.data.rows import Rows, Schema
from prmljax.numerics.elementary import epsilon, mask_invalid


class Distribution(Density):
    """A batch of distributions of one family. Values are (*sample, *batch, *event).

    A family whose value is a pair, such as (mean, precision), has a pair of supports and a pair
    of event shapes. To define a family, give its `extend.parameter` fields, a `support`,
    `_log_prob` and `_sample`.

    The manual's page "Distributions" lists the members, and the rules that all keep.

    >>> d = pj.Normal([0.0, 1.0, 2.0], 1.0)
    >>> isinstance(d, pj.Distribution), d.batch_shape, d.sample(jax.random.key(0), 5).shape
    (True, (3,), (5, 3))
    """

    _limits: ClassVar[tuple[str, ...]] = ()
    """The warnings for fits that end at a limit of the family. `Estimate.limit` counts from 1."""
    _strengths: ClassVar[tuple[dict[str, float], ...]] = ()
    """Each way to concentrate the family about its centre, as the power of t for each field.

    Multiplying the fields so divides the variance by about t. For a Beta it is t × alpha and t ×
    beta, and for a Gaussian t^−½ × scale.
    """
    _vague: ClassVar[dict[str, float]] = {}
    """The parameters, perhaps improper, at which the family is a vague prior."""
    _scaled_by: ClassVar[tuple[str, int] | None] = None
    """The field, besides a location, that has the unit of the values; and its power, 1 or −1."""
    _initial: ClassVar[Any] = None
    """A class method of (x, weights) that gives the start of `fit` for one member's rows."""

    def _estimate(self, rows: Rows, frozen: Frozen) -> Estimate:
        """Return the estimate for each member. `self` supplies the shapes and frozen fields."""
        return self._start(rows, frozen)._search(rows, frozen)

    def _start(self, rows: Rows, frozen: Frozen) -> Self:
        """Return the point from which to `_search`."""
        start = first_guess(self, rows, frozen)
        return start if self._initial else scaled_to_rows(start, rows, frozen)

    def _search(self, rows: Rows, frozen: Frozen) -> Estimate:
        """Return the estimate that Newton's method reaches from `self`."""
        return maximize_likelihood(self, rows, frozen, penalty=shape_penalty(self, frozen))

    @property
    def _is_searched(self) -> bool:
        """Whether the family has no estimator of its own, so that `fit` takes Newton's steps."""
        return type(self)._estimate is Distribution._estimate

    @property
    def _censorable(self) -> bool:
        """Whether `fit` takes `censored`."""
        return hasattr(self, "log_sf") and not (self.support.integer or self._circular)

    def _estimate_censored(self, rows: Rows, frozen: Frozen, events: Events) -> Estimate:
        """Return `_estimate` for rows whose second column is 1 where they are censored."""
        return maximize_censored(censored_start(self, rows, frozen), rows, frozen, events)

    @property
    def _schema(self) -> Schema:
        """The columns that `fit` reads. It cannot check a support that depends on parameters."""
        if isinstance(getattr(type(self), "support", None), Constraint | tuple):
            return schema_of(self.support)
        return schema_of(finite_arrays(self.support.ndim))

    def _refit(self, rows: Rows, frozen: Frozen, floor: Array, warm: Array) -> tuple[Self, Array]:
        """Return the M step of EM, and which components have collapsed onto a point.

        A location family keeps its scale above `floor`. `warm` says that `self` is a good start.
        """
        nowhere = jnp.zeros(self.batch_shape, bool)
        if self._is_searched:
            start = lax.cond(warm, lambda: self, lambda: self._start(rows, frozen))
            return start._search(rows, frozen).value, nowhere
        new = self._estimate(rows, frozen).value
        if self._scale_of_loc is not None and "scale" in fields_of(self):
            least, held = collapse_bounds(floor, new.loc, self._scale_of_loc)
            point = ~(new.scale >= least) & ("scale" not in frozen)
            return replace(new, scale=jnp.where(point, held, new.scale)), point
        if parts_of(self, self.support)[0].integer:
            return new, nowhere
        std, mean = parts_of(self, new.std)[-1], parts_of(self, new.mean)[-1]
        point = (std < 64 * epsilon(std) * abs(mean)).reshape(*self.batch_shape, -1).any(-1)
        return mask_invalid(~point, new), point

    @classmethod
    def _vector_length(cls, x: Any, fixed: dict[str, Numbers]) -> int | None:
        """Return the length of the parameters' vectors. It may pop a keyword from `fixed`."""
        return x.shape[-1] if value_ranks(cls)[0] else initial_size(cls)

    @classmethod
    def fit(
        cls,
        x: Numbers,
        *,
        weights: Numbers = None,
        groups: Numbers = None,
        num_groups: int | None = None,
        missing: str = "raise",
        censored: Numbers = None,
        **fixed: Numbers,
    ) -> Self:
        """The distribution of greatest likelihood, differentiable in the data and the weights.

        A member whose likelihood has no maximum, as with constant data, is NaN, with a warning.

        Args:
            x: `(N, *batch, *event)`, or with `groups` a long table `(N, *event)`.
            weights: Non-negative frequencies. A row of weight 0 has no effect, whatever it holds.
                With `x` of `(N, *event)` and weights of `(N, *batch)`, every member sees every row.
            groups: Each row's integer id, in any order. The batch is then `(num_groups,)`.
            num_groups: The number of ids.
            missing: `"omit"` skips rows that hold a NaN or the id −1. `"raise"` refuses them.
            censored: True where a value is only known to exceed `x`. The positive continuous
                scalars and `Normal` take it.
            **fixed: Parameters to hold, by the constructor's keywords.

        Returns:
            A distribution of this family, with a member for each group or column.
        """
        template, frozen = template_for(cls, x, fixed)
        options = {"groups": groups, "num_groups": num_groups, "missing": missing}
        if censored is None:
            table = table_for(template, parts_of(template, x), weights=weights, **options)
            return fit_table(template, table, frozen)
        if not template._censorable:
            raise TypeError(
                f"{cls.__name__}.fit takes no censored rows; the positive continuous scalars do, "
                "and Normal, and your own continuous `extend.Univariate`"
            )
        schema = censored_schema(template._schema, template._is_searched)
        table = table_for(template, (x, censored), schema, weights=weights, **options)
        return fit_table(template, table, frozen, estimate_censored)
