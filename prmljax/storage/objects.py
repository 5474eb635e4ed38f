"""Save and load distributions and models by what they mean, not by how they are held."""

import json
import os
from typing import Any

import jax
import numpy as np
from jax import Array

from prmljax.core.registry import UnknownError, registered, saved_name, user_classes
from prmljax.data.inputs import cast, require_concrete, warn
from prmljax.data.pytree import static_names
from prmljax.numerics.modes import jit
from prmljax.storage import archive
from prmljax.storage.archive import Arrays, FilePath

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError)


def _describe(obj: Any, place: str, arrays: Arrays) -> dict[str, Any]:
    """The header's node for an object. Its arrays are added to `arrays`, named by their place."""

    def node(part: Any, place: str, static: bool) -> Any:
        if isinstance(part, int | str) or (static and isinstance(part, float)):
            return part
        if isinstance(part, Array | np.ndarray | np.generic | float):
            array = arrays[place] = np.asarray(part)
            if array.dtype.kind not in "biu" and array.dtype not in (np.float32, np.float64):
                raise TypeError(f"cannot save {place}: it is {array.dtype}, not float32 or float64")
            return {"array": place}
        if isinstance(part, tuple):
            return [node(item, f"{place}.{i}", static) for i, item in enumerate(part)]
        return _describe(part, place, arrays)

    name = saved_name(type(obj))
    if name is None:
        raise TypeError(
            f"cannot save a {type(obj).__name__}{f' as {place}' * bool(place)}: a file holds a "
            "distribution or a model, and one of your own needs `extend.register`"
        )
    parts, static = obj._saved_parts(), static_names(type(obj))
    nodes = {k: node(x, f"{place}.{k}".lstrip("."), k in static) for k, x in parts.items()}
    return {"class": name, "parts": nodes}


def _build(node: Any, arrays: Arrays) -> Any:
    if isinstance(node, list):
        return tuple(_build(item, arrays) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]
    cls = registered(node["class"])
    return cls._from_saved({name: _build(part, arrays) for name, part in node["parts"].items()})


@jit(static_argnums=(0, 1))
def _built(description: str, _classes: tuple, arrays: Arrays) -> Any:
    """Under a trace the constructors check shapes but not values, so a NaN member survives.

    The classes are in the key of the compiled code, as a notebook may define one again.
    """
    node = json.loads(description)
    if not isinstance(node, dict) or "class" not in node:
        raise ValueError("it describes no object")
    return _build(node, arrays)


def write(path: FilePath, obj: Any, **notes: Any) -> None:
    """`save`, with further entries for the header."""
    require_concrete("save", obj)
    arrays: Arrays = {}
    node = _describe(obj, "", arrays)
    try:
        _built.eval_shape(json.dumps(node), user_classes(), arrays)
    except _MALFORMED as error:
        raise ValueError(
            f"cannot save this {node['class']}, which would not load: {error}"
        ) from None
    archive.write(path, {"object": node, **notes}, arrays)


def read(path: FilePath) -> tuple[Any, dict[str, Any]]:
    """`load`, and the header."""
    header, arrays = archive.read(path)
    try:
        held = {k: cast(x, jax.dtypes.canonicalize_dtype(x.dtype)) for k, x in arrays.items()}
        obj = _built(json.dumps(header["object"]), user_classes(), held)
    except UnknownError as error:
        raise ValueError(f"{path} holds {error}") from None
    except _MALFORMED as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged: {cause}") from error
    if any(x.dtype == np.float64 and held[k].dtype != x.dtype for k, x in arrays.items()):
        warn(f"{path} holds float64, which was rounded to float32; to keep it, use jax_enable_x64")
    return obj, header


def save(path: FilePath, obj: Any) -> None:
    """Store a distribution or a model, or a batch of them, in one `.npz` file named `path`.

    The write is atomic: if it fails or is killed, a file that was at `path` stays whole. Later
    releases will read the file, which is not true of a pickle.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes (path, obj), but the path is a {type(path).__name__}")
    write(path, obj)


def load(path: FilePath) -> Any:
    """The object that `save` stored, or the model in a checkpoint of `stream`.

    Nothing is unpickled, or imported for the file. A truncated, foreign or newer file raises
    `ValueError`, and so does a class that `extend.register` has not been given. A
    float64 file warns unless `jax_enable_x64` is on.
    """
    return read(path)[0]
