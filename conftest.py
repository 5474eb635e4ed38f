"""Settings for the tests and for the examples in docstrings."""

import jax
import pytest
from hypothesis import HealthCheck, settings

import prmljax

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 2)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(pj=prmljax, jax=jax, jnp=jax.numpy)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Run a test in both precisions."""
    with jax.enable_x64(request.param == "float64"):
        yield jax.numpy.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Each compiled program holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()
