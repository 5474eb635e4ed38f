"""Distributions inside a user's own compiled program, against the same program on NumPyro.

The first call, which traces and compiles, counts here as much as the warm one.
"""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special

import prmljax as pj
from benchmarks.contest import OURS, Contest, contest, largest_error

TARGET, FIRST_CALL_TARGET = 0.9, 0.8


def against_numpyro(work, ours, theirs, arguments, error, tolerance):
    """NumPyro checks arguments and values by default. Its expert would also try it without."""
    from numpyro import validation_enabled

    def checking(checks):
        def run(*arguments):
            with validation_enabled(checks):
                return theirs(*arguments)

        return run

    programs = {OURS: ours, "NumPyro": checking(True), "NumPyro, unchecked": checking(False)}
    arguments = jax.device_put(arguments)
    sides = {name: partial(jax.jit(f), *arguments) for name, f in programs.items()}
    return Contest(work, TARGET, sides, error, tolerance, first_call_target=FIRST_CALL_TARGET)


def layers(rng, *widths):
    return [
        (rng.normal(0, m**-0.5, (m, n)).astype(np.float32), np.zeros(n, np.float32))
        for m, n in itertools.pairwise(widths)
    ]


def network(params, x):
    for weights, bias in params[:-1]:
        x = jnp.tanh(x @ weights + bias)
    return x @ params[-1][0] + params[-1][1]


def training(work, ours, theirs, params, *data):
    """One step of Adam. The reference is the loss and its gradient from NumPyro in float64."""
    optimizer = optax.adam(1e-3)
    with jax.enable_x64():
        wide = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, (params, data))
        value, slopes = jax.jit(jax.value_and_grad(theirs))(wide[0], *wide[1])
        error = largest_error(jax.device_get((value[None], slopes)))

    def side(loss):
        def step(params, state, data):
            value, slopes = jax.value_and_grad(loss)(params, *data)
            updates, state = optimizer.update(slopes, state)
            return (value[None], slopes), optax.apply_updates(params, updates), state

        return step

    arguments = params, optimizer.init(params), data
    return against_numpyro(work, side(ours), side(theirs), arguments, lambda r: error(r[0]), 1e-4)


@contest
def mixture_density_step():
    from numpyro import distributions as dist

    rng, count = np.random.default_rng(0), 5
    x, y = rng.standard_normal((2, 1024), np.float32)
    size, make = pj.output_head(pj.Mixture(None, pj.Normal(np.zeros(count), 1), logits=[0] * count))

    def ours(params, x, y):
        return -make(network(params, x)).log_prob(y).mean()

    def theirs(params, x, y):
        loc, log_scale, logits = jnp.split(network(params, x), 3, -1)
        components = dist.Normal(loc, jnp.exp(log_scale))
        return (
            -dist.MixtureSameFamily(dist.Categorical(logits=logits), components).log_prob(y).mean()
        )

    work = "A mixture density network's step: 1,024 rows, 2 × 64 units, 5 components"
    return training(work, ours, theirs, layers(rng, 1, 64, 64, size), x[:, None], y)


@contest
def autoencoder_step():
    from numpyro import distributions as dist

    rng, key = np.random.default_rng(0), jax.random.key(0)
    x = (rng.random((128, 784)) < 0.2).astype(np.float32)

    def bound(library, draw):
        def loss(params, x):
            loc, log_scale = jnp.split(network(params[0], x), 2, -1)
            q = library.Normal(loc, jnp.exp(log_scale))
            pixels = library.Independent(library.Bernoulli(logits=network(params[1], draw(q))), 1)
            divergence = library.kl_divergence(q, library.Normal(0.0, 1.0)).sum(-1)
            return (divergence - pixels.log_prob(x)).mean()

        return loss

    def single(q):
        """The reference needs the draws of float32."""
        if q.loc.dtype == np.float32:
            return q.sample(key)
        return q.loc + q.scale * jax.random.normal(key, q.batch_shape, np.float32)

    work = "A VAE's step: 128 images of 784 pixels, 128 units"
    params = layers(rng, 784, 128, 32), layers(rng, 16, 128, 784)
    return training(work, bound(pj, single), bound(dist, single), params, x)


@contest
def masked_categorical_step():
    from numpyro import distributions as dist

    rng, rows, classes = np.random.default_rng(0), 1024, 256
    x, y = rng.standard_normal((rows, 32), np.float32), rng.integers(classes, size=rows, dtype="i4")
    allowed = (rng.random((rows, classes)) < 0.7) | (np.arange(classes) == y[:, None])

    def cross_entropy(library):
        def loss(params, x, allowed, y):
            logits = jnp.where(allowed, network(params, x), -jnp.inf)
            return -library.Categorical(logits=logits).log_prob(y).mean()

        return loss

    work = "A masked categorical loss's step: 1,024 rows, 64 units, 256 classes"
    params = layers(rng, 32, 64, classes)
    return training(work, cross_entropy(pj), cross_entropy(dist), params, x, allowed, y)


@contest
def beta_hessian():
    from numpyro import distributions as dist

    x = np.random.default_rng(0).beta(2, 5, 100_000).astype(np.float32)
    shapes = np.array([2.5, 4.5], np.float32)
    exact = special.polygamma(1, 7.0) - np.diag(special.polygamma(1, [2.5, 4.5]))

    def side(library):
        return jax.hessian(lambda s, x: library.Beta(s[0], s[1]).log_prob(x).mean())

    work = "The Hessian of a Beta likelihood, 1e5 rows"
    return against_numpyro(work, side(pj), side(dist), (shapes, x), largest_error(exact), 1e-4)


@contest
def nuts():
    import numpyro
    from numpyro import distributions as dist

    rng = np.random.default_rng(0)
    x = rng.standard_normal((1000, 5), np.float32)
    y = (x @ np.arange(5) + rng.standard_normal(1000)).astype(np.float32)

    def side(library, wrap):
        def model(x, y):
            w = numpyro.sample("w", wrap(library.Normal(jnp.zeros(5), 10.0)))
            scale = numpyro.sample("scale", wrap(library.Gamma(2.0, 1.0)))
            numpyro.sample("y", wrap(library.Normal(x @ w, scale)), obs=y)

        def run(key, x, y):
            chain = numpyro.infer.MCMC(
                numpyro.infer.NUTS(model), num_warmup=500, num_samples=1000, progress_bar=False
            )
            chain.run(key, x, y)
            return chain.get_samples()["w"].mean(0)

        return run

    ours, theirs = side(pj, pj.interop.to_numpyro), side(dist, lambda d: d)
    work = "NUTS through `to_numpyro`: a regression on 1,000 rows, 1,500 steps"
    error = largest_error(np.linalg.lstsq(x, y)[0])
    return against_numpyro(work, ours, theirs, (jax.random.key(0), x, y), error, 1e-2)
