"""The prior that a key starts from: its segment's, or the one that all share."""

from dataclasses import dataclass
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np

from prmljax.conjugate.model import ConjugateModel
from prmljax.data.inputs import warn
from prmljax.fitting.empirical_bayes import empirical_bayes, segment_priors
from prmljax.mixtures.mixture import Mixture
from prmljax.tables.frames import Frame, to_frame
from prmljax.tables.keys import Keys, at_rows, first_rows
from prmljax.tables.members import flattened, take


@dataclass(frozen=True, eq=False)
class Priors:
    blanks: ConjugateModel
    """Members with no data: one under the pooled prior, and then one for each segment."""
    segments: Keys | None = None
    """Those that have a prior of their own."""

    def kinds(self, keys: Keys, backend: str) -> np.ndarray:
        """The blank for each of these keys."""
        if self.segments is None:
            return np.zeros(len(keys), np.int32)
        return self.segments.find(keys, backend) + 1

    def kinds_of_rows(self, frame: nw.DataFrame) -> np.ndarray:
        """The same for a frame's rows, whose segment counts even where another key is null."""
        if self.segments is None:
            return np.zeros(len(frame), np.int32)
        keys, present = Keys.read(frame, self.segments.names)
        return at_rows(self.segments.find(keys, frame.implementation.value), present) + 1

    def learned(
        self,
        model: ConjugateModel,
        segment_of: Keys | None,
        backend: str,
        num_components: int | None,
        min_keys: int,
    ) -> tuple[Self, ConjugateModel]:
        """The priors that the members favour, and the model under them."""
        seen, blank = np.asarray(model.count) > 0, self.blanks[:1]
        if seen.sum() < 2:
            raise ValueError(f"learning a prior needs two keys with data, but has {seen.sum()}")
        pooled = empirical_bayes(model, num_components=num_components).value
        if segment_of is None:
            return type(self)(blank.with_prior(pooled)), model.with_prior(pooled)

        ids = segment_of.factorize(backend)
        segments, sizes = segment_of.take(first_rows(ids)), np.bincount(ids, seen)
        own, priors = np.flatnonzero(sizes >= max(min_keys, 2)), [flattened(pooled)]
        if len(own):
            members = np.flatnonzero(seen & np.isin(ids, own))
            groups = np.searchsorted(own, ids[members])
            found = segment_priors(take(members, model), groups, len(own), num_components)
            good = np.asarray(found.converged)
            if not good.all():
                lost = segments.take(own[~good])
                warn(
                    f"learn_prior: the segments {lost.some()} get the pooled "
                    "prior, as their own collapses or is not determined: their keys may differ no "
                    "more than chance would make them"
                )
            own, priors = own[good], [*priors, take(np.flatnonzero(good), found.value)]
        kinds = np.zeros(len(sizes), np.int32)
        kinds[own] = np.arange(len(own)) + 1
        blanks = blank.with_prior(take(np.arange(len(own) + 1), *priors))
        return type(self)(blanks, segments.take(own)), model.with_prior(take(kinds[ids], *priors))

    def to_frame(self, keys: Keys, backend: str) -> Frame:
        """A row for each segment of these keys, or for each component of its mixture."""
        segments, kinds, columns = None, np.zeros(1, np.int32), {}
        if self.segments is not None:
            segments, _ = self.segments.take(kinds[:0]).union(keys, backend)
            kinds = self.kinds(segments, backend)
            columns["pooled"] = kinds == 0
        prior: Any = take(kinds, self.blanks.prior)
        rows = np.arange(len(kinds))
        if isinstance(prior, Mixture):
            rows, component = np.indices(prior.weights.shape).reshape(2, -1)
            columns = {name: x[rows] for name, x in columns.items()}
            columns |= {"component": component, "weight": np.asarray(prior.weights).ravel()}
            prior = flattened(prior.components)
        for name, x in prior._shown().items():
            for entry in np.ndindex(np.shape(x)[1:]):
                label = name + (str(list(entry)) if entry else "")
                columns[label] = np.asarray(x)[:, *entry]
        named = {} if segments is None else segments.take(rows).series(backend)
        own = {f"prior_{name}" if name in named else name: x for name, x in columns.items()}
        return to_frame(named | own, backend)
