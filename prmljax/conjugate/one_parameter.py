"""The base of the models whose unknown is one number."""

import abc

from jax import Array

from prmljax.conjugate.mixed import is_mixed
from prmljax.conjugate.model import ConjugateModel
from prmljax.conjugate.state import P, S
from prmljax.core.batched import astype, dtype_of, each_member
from prmljax.data.constraints import nonnegative
from prmljax.data.inputs import Numbers, common_shape, parameters
from prmljax.kernels import jit
from prmljax.numerics.elementary import divide, nan_unless


class OneParameterModel(ConjugateModel[P, S]):
    """A model whose variance after further rows has a closed form."""

    def expected_posterior_variance(self, n: Numbers) -> Array:
        """Return the parameter's variance after `n` more observations, averaged over them.

        This is the first term of PRML 2.24. For `BinomialModel`, `n` counts trials, and for
        `PoissonModel` it is an exposure.
        """
        if is_mixed(self):
            raise NotImplementedError("the expected variance has no closed form under a Mixture")
        (more,) = parameters(dtype_of(self), n=(n, nonnegative))
        common_shape(model=self.batch_shape, n=more.shape)
        given = more, more.shape
        return each_member(astype(self, more.dtype), _expected_variance, given, light=True)

    @abc.abstractmethod
    def _halving_count(self, posterior: P) -> Array:
        """Return the number of further observations that halve the variance, on average."""


@jit
def _expected_variance(model: OneParameterModel, more: Array) -> Array:
    posterior = model.posterior()
    half = model._halving_count(posterior)
    return nan_unless(more >= 0, posterior.variance * divide(half, half + more))
