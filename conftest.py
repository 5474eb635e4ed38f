"""Settings for the tests and for the examples in docstrings."""

import contextlib
import copy
import functools
import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings
from jax.experimental.compilation_cache import compilation_cache

import prmljax
from prmljax.kernels import platforms
from prmljax.kernels.store import folder
from tests.tracing import FORCED, QUICK_OPTIONS, compilations

# Test workers share a GPU, of which each would otherwise claim three quarters.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The workers, which inherit this, fill the cores. Idle threads of BLAS would spin on them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 4)
# Tracing makes millions of objects, and under pytest each operation has a deep traceback.
gc.set_threshold(200_000, 50, 1000)
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_include_full_tracebacks_in_locations", False)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compile",
        action="store_true",
        help="compile without optimising, which suits the tests marked `logic`",
    )
    parser.addoption(
        "--store",
        help="a folder for the store of kernels; by default it has none, and keeps nothing",
    )
    parser.addoption(
        "--strategy", choices=FORCED, help="force an accelerator's strategies on, in small blocks"
    )


def pytest_configure(config):
    # The workers already fill the cores, and splitting a program up only adds work.
    flags = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
    if quick := config.getoption("--quick-compile"):
        flags += [f"--{name}={str(value).lower()}" for name, value in QUICK_OPTIONS.items()]
    os.environ["XLA_FLAGS"] = " ".join(flags).strip()
    # On optimised code, eager calls take the store's path as a user's do, but keep no entries.
    os.environ["PRMLJAX_CACHE"] = config.getoption("--store") or ("off" if quick else os.devnull)
    # Workers share the programs that take long to compile, and so do later runs.
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(config.rootpath / "build" / "kernels"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.25)


def in_a_large_frame(f):
    """Call `f` with a megabyte of Python's stack to spare.

    CPython maps its stack in pieces of 16 kB, and unmaps each as soon as it is empty. Tracing is
    deep, and crosses their borders so often that this takes a tenth of its time.
    """
    return f()


in_a_large_frame.__code__ = in_a_large_frame.__code__.replace(co_stacksize=2**17)


def pytest_collection_finish():
    gc.freeze()  # so that no later collection visits the imported modules


def pytest_itemcollected(item):
    item.runtest = functools.partial(in_a_large_frame, item.runtest)
    if isinstance(item, pytest.DoctestItem):
        item.add_marker("logic")
    # Each worker compiles for itself, so it gets a whole folder. The docstrings share programs with
    # the manual, whose test lies directly in `tests`.
    if not item.get_closest_marker("xdist_group"):
        inside = item.path.parent.parent == item.config.rootpath / "tests"
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name if inside else "manual"))


@pytest.fixture
def case(request):
    """A row of the registry. It is a copy, as JAX remembers an array's precision across tests.

    Its tests also show that no call needs a silent change of rank.
    """
    with jax.numpy_rank_promotion("raise"):
        yield copy.deepcopy(request.param)


@pytest.fixture(autouse=True, scope="session")
def _names_for_examples(doctest_namespace):
    """With a `__name__` of its own, a class in an example counts as a user's."""
    doctest_namespace.update(pj=prmljax, jax=jax, jnp=jax.numpy, __name__="example")


@pytest.fixture(autouse=True)
def _own_cache():
    """The example of `enable_cache` points JAX to a folder that it then deletes."""
    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = {name: getattr(jax.config, name) for name in names}
    yield
    folder.named_root = None
    if jax.config.jax_compilation_cache_dir != before[names[0]]:
        compilation_cache.reset_cache()
        for name, value in before.items():
            jax.config.update(name, value)


@pytest.fixture(params=["float32", pytest.param("float64", marks=pytest.mark.logic)])
def dtype(request):
    """Run a test in both precisions."""
    with jax.enable_x64(request.param == "float64"):
        yield jax.numpy.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def _forced_strategy(request):
    name = request.config.getoption("--strategy")
    with platforms.using(FORCED[name]) if name else contextlib.nullcontext():
        yield


@pytest.fixture
def resize(monkeypatch):
    """Change the sizes of the blocks that are cut from concrete arrays, on any device."""

    def change(**sizes):
        for name in "CPU", "GPU", "TPU":
            monkeypatch.setattr(platforms, name, getattr(platforms, name)._replace(**sizes))

    return change


@pytest.fixture(autouse=True, scope="session")
def _compiled():
    with compilations() as seen:
        yield seen


def pytest_runtest_teardown(item, nextitem):
    """Drop the compiled programs, between two groups if possible.

    Each holds about 3 MB, and a dozen of the 65,000 memory maps that a process may have.
    """
    seen = item.funcargs.get("_compiled", [])
    groups = [each.get_closest_marker("xdist_group") for each in (item, nextitem or item)]
    if len(seen) > (2000 if groups[0] == groups[1] else 800):
        seen.clear()
        jax.clear_caches()
        gc.collect()
