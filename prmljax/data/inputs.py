"""Turn what users hold into arrays, and name what is wrong with it.

Concrete values are checked with NumPy, so that a check also works inside someone's trace.
"""

import inspect
import itertools
import numbers
import traceback
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prmljax.data.columns import to_numpy
from prmljax.data.constraints import Constraint
from prmljax.kernels import copied, device_array, device_arrays, evaluate, jit
from prmljax.kernels.tracing import is_traced, spans_hosts

Numbers = Any
"""A number, list, NumPy or JAX array, or a pandas or Polars column or frame."""

Frozen = frozenset[str]
"""The stored fields that an estimator leaves as they are."""

Arrays = tuple[Array, ...]
Shape = tuple[int, ...]
OMIT_HINT = "; pass missing='omit' to skip such rows"


def as_array(name: str, x: Numbers) -> Any:
    """Return a JAX array as it is, and anything else as NumPy numbers with NaN for gaps."""
    if type(x) is np.ndarray or isinstance(x, Array):
        array: Any = x
    elif x is None:
        raise TypeError(f"{name} must hold real numbers, but is None")
    elif np.ma.isMaskedArray(x):
        array = np.where(x.mask, np.nan, x.data) if x.mask.any() else x.data
    else:
        try:
            array = to_numpy(x)
        except jax.errors.TracerArrayConversionError:
            array = jnp.asarray(x)
        except ValueError as error:
            raise ValueError(f"{name} is not a regular array: {error}") from None
    if array.dtype == object:
        if hasattr(x, "isna"):  # pandas, whose own missing value refuses to become a float
            array = np.where(np.asarray(x.isna()), None, array)
        kinds = set(map(type, array.flat))
        if bad := {k for k in kinds if not issubclass(k, numbers.Number | np.bool_ | type(None))}:
            item = array.flat[list(map(bad.__contains__, map(type, array.flat))).index(True)]
            raise ValueError(f"{name} must hold real numbers, but holds {item!r}")
        array = array.astype(float)
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        kind = "strings" if array.dtype.kind in "UST" else array.dtype
        hint = "; divide a time span by its unit first" * (array.dtype.kind in "mM")
        raise ValueError(f"{name} must hold real numbers, but holds {kind}{hint}")
    return array


def check_key(key: Any) -> None:
    """Refuse a seed or a NumPy generator, which would otherwise fail deep inside JAX."""
    if not isinstance(key, Array | np.ndarray):
        kind = type(key).__name__
        raise TypeError(f"key must be a JAX key, such as `jax.random.key(0)`, not a {kind}")


def omits(missing: str) -> bool:
    """Check the argument `missing`, and return whether it asks to skip rows with gaps."""
    if missing not in ("raise", "omit"):
        raise ValueError(f"missing must be 'raise' or 'omit', but is {missing!r}")
    return missing == "omit"


def float_dtype(pairs: Iterable[tuple[Numbers, Any]], *dtypes: np.dtype) -> np.dtype:
    """Return the float type for (input, its array) pairs. Python numbers and integers fit any."""
    sizes = [dtype.itemsize for dtype in dtypes]
    for given, array in pairs:
        plain = isinstance(given, float | list | tuple) and not isinstance(array, Array)
        if array.dtype.kind not in "biu" and not getattr(array, "weak_type", plain):
            sizes.append(array.dtype.itemsize)
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) == 8 else np.float32)


def cast(array: Any, dtype: np.dtype) -> Any:
    """Return `array` with this strong type. A concrete array that must change stays concrete.

    A NumPy array is always copied, as JAX may read it after the call has returned to its owner.
    """
    if isinstance(array, Array):
        if array.dtype == dtype and not array.weak_type:
            return array
        with jax.ensure_compile_time_eval():
            return device_array(array, dtype=dtype)
    return copied(array, np.shape(array), dtype)


def as_floats(values: dict[str, Numbers], *dtypes: np.dtype) -> list[Any]:
    """Convert the named values to one float type, which is no narrower than any of `dtypes`."""
    arrays = [as_array(name, value) for name, value in values.items()]
    dtype = float_dtype(zip(values.values(), arrays, strict=True), *dtypes)
    return [cast(array, dtype) for array in arrays]


class Offence(NamedTuple):
    """The parts of an error from `require`, which a table rewords with its columns and keys."""

    name: str
    rule: str
    place: tuple[int, ...]
    found: str


def require(name: str, rule: object, ok: Any, values: Any, hint: str = "") -> None:
    """Raise for the first element of `values` where `ok` is false, unless it is traced."""
    if is_traced(ok, values) or np.asarray(ok).all():
        return
    index = np.unravel_index(np.asarray(ok).argmin(), np.shape(ok))
    values = np.asarray(values)
    value = np.broadcast_to(values, np.shape(ok) + values.shape[np.ndim(ok) :])[index]
    place = f"{name}[{', '.join(map(str, index))}]" if index else name
    shown = np.array2string(value, threshold=16, separator=", ") if value.ndim else str(value)
    error = ValueError(f"{name} must be {rule}, but {place} is {shown}{hint}")
    vars(error)["offence"] = Offence(name, str(rule), tuple(map(int, index)), shown + hint)
    raise error


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first caller that is outside this package and Equinox."""
    stack = traceback.walk_stack(inspect.currentframe())
    names = (frame.f_globals.get("__name__", "") for frame, _ in stack)
    ours = itertools.takewhile(lambda name: name.startswith(("prmljax.", "equinox.")), names)
    warnings.warn(message, category, stacklevel=len(list(ours)) + 1)


def among(members: np.ndarray) -> str:
    """Say which members of a batch a warning is about."""
    first = ", ".join(map(str, np.argwhere(members)[0]))
    return f" for {members.sum()} of {members.size} members, first [{first}]" * bool(members.ndim)


def check(name: str, x: Any, constraint: Constraint, given: Numbers = None) -> None:
    """Require `x` to meet a constraint. `given` is what the user passed, before any cast."""
    if not constraint._fits(x.shape):
        raise ValueError(f"{name} must be {constraint}, but has shape {x.shape}")
    if not is_traced(x, constraint):
        with np.errstate(all="ignore"):
            ok = np.asarray(evaluate(constraint.contains, np.asarray(x)))
            if not ok.all():
                given = np.asarray(x if given is None else as_array(name, given))
                lost = constraint.ndim == 0 and constraint.contains(given).all()
                require(name, constraint, ok, given, f", which {x.dtype} cannot hold" * int(lost))


def snapped(given: Numbers, x: Any, constraint: Constraint) -> Any:
    """Move `x`, a wider copy of what was `given` in half precision, into the constraint's set.

    Only an element that misses the set by the rounding of that precision is moved.
    """
    dtype = given.dtype if constraint.ndim and isinstance(given, Array | np.ndarray) else x.dtype
    if dtype in (np.float16, jnp.bfloat16) and constraint._fits(x.shape):
        x = x if is_traced(x) else np.asarray(x)
        return constraint._snapped(x, float(jnp.finfo(dtype).eps))
    return x


def common_shape(**shapes: Shape) -> Shape:
    """Broadcast the named shapes, or raise an error that lists them."""
    distinct = set(shapes.values()) - {()}
    if len(distinct) < 2:
        return distinct.pop() if distinct else ()
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"the batch shapes do not broadcast: {listed}") from None


def parameters(*dtypes: np.dtype, **given: tuple[Numbers, Constraint]) -> list[Array]:
    """Convert, check and broadcast a constructor's arguments, each to (*batch, *its event)."""
    arrays = as_floats({name: value for name, (value, _) in given.items()}, *dtypes)
    arrays = [snapped(v, x, rule) for (v, rule), x in zip(given.values(), arrays, strict=True)]
    batches = {}
    for (name, (value, constraint)), array in zip(given.items(), arrays, strict=True):
        check(name, array, constraint, value)
        batches[name] = array.shape[: array.ndim - constraint.ndim]
    batch = common_shape(**batches)
    pairs = zip(arrays, batches.values(), strict=True)
    wanted = [(x, batch + x.shape[len(own) :], x.dtype) for x, own in pairs]
    if spans_hosts(arrays):  # the results of one program all do, so they can be gathered alike
        return _broadcast(arrays, tuple(shape for _, shape, _ in wanted))
    return device_arrays(*wanted)


@jit(static_argnums=1)
def _broadcast(arrays: list, shapes: tuple[Shape, ...]) -> list[Array]:
    return [jnp.array(jnp.broadcast_to(x, shape)) for x, shape in zip(arrays, shapes, strict=True)]


def exactly_one(**alternatives: Numbers) -> tuple[str, Numbers]:
    """Return the name and the value of the one keyword that is not None."""
    given = [(name, value) for name, value in alternatives.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"give exactly one of {', '.join(alternatives)}")
    return given[0]


def as_shape(shape: int | Iterable[int]) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if not all(isinstance(size, numbers.Integral) and size >= 0 for size in sizes):
        raise ValueError(f"shape must hold non-negative integers, but is {shape}")
    return tuple(map(int, sizes))


def batch_of(arrays: dict[str, Any], events: Sequence[Shape]) -> Shape:
    """Return the broadcast shape that comes before each array's event shape."""
    batches = {}
    for (name, x), event in zip(arrays.items(), events, strict=True):
        batches[name] = x.shape[: x.ndim - len(event)]
        if batches[name] + event != x.shape:
            raise ValueError(f"{name} must end in the shape {event}, but has shape {x.shape}")
    return common_shape(**batches)
