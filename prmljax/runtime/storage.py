"""Save and load distributions and models by what they mean, not by how they are held."""

import json
import os
from typing import Any

import jax
import numpy as np
from jax import Array

from prmljax.core.inputs import cast, is_traced, warn
from prmljax.runtime import archive
from prmljax.runtime.archive import Arrays, FilePath
from prmljax.runtime.catalogue import CATALOGUE

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError)


class _UnknownError(Exception):
    """A name in a file that this release does not have."""


def _describe(obj: Any, place: str, arrays: Arrays) -> dict[str, Any]:
    """The header's node for an object. Its arrays are added to `arrays`, named by their place."""

    def node(part: Any, place: str) -> Any:
        if isinstance(part, Array | np.ndarray | np.generic | float):
            array = arrays[place] = np.asarray(part)
            if array.dtype.kind not in "biu" and array.dtype not in (np.float32, np.float64):
                raise TypeError(f"cannot save {place}: it is {array.dtype}, not float32 or float64")
            return {"array": place}
        if isinstance(part, tuple):
            return [node(item, f"{place}.{i}") for i, item in enumerate(part)]
        return part if isinstance(part, int | str) else _describe(part, place, arrays)

    name = type(obj).__name__
    if name not in CATALOGUE or CATALOGUE[name].cls is not type(obj):
        raise TypeError(
            f"cannot save a {name}{f' as {place}' * bool(place)}: "
            "a file holds one of prmljax's own distributions or models"
        )
    parts = CATALOGUE[name].parts(obj).items()
    return {"class": name, "parts": {k: node(x, f"{place}.{k}".lstrip(".")) for k, x in parts}}


def _build(node: Any, arrays: Arrays) -> Any:
    if isinstance(node, list):
        return tuple(_build(item, arrays) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]
    if (entry := CATALOGUE.get(node["class"])) is None:
        raise _UnknownError(f"the class {node['class']!r}")
    if unknown := set(node["parts"]) - set(entry.names):
        raise _UnknownError(f"the part {min(unknown)!r} of {node['class']}")
    return entry.build({name: _build(part, arrays) for name, part in node["parts"].items()})


@jax.jit(static_argnums=0)
def _built(description: str, arrays: Arrays) -> Any:
    """Under a trace the constructors check shapes but not values, so a NaN member survives."""
    node = json.loads(description)
    if not isinstance(node, dict) or "class" not in node:
        raise ValueError("it describes no object")
    return _build(node, arrays)


def write(path: FilePath, obj: Any, **notes: Any) -> None:
    """`save`, with further entries for the header."""
    if is_traced(obj):
        raise TypeError("cannot save a traced object; return it from jit, vmap or grad first")
    arrays: Arrays = {}
    node = _describe(obj, "", arrays)
    try:
        _built.eval_shape(json.dumps(node), arrays)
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
        obj = _built(json.dumps(header["object"]), held)
    except _UnknownError as error:
        raise ValueError(
            f"{path} holds {error}, which this release does not know; "
            "if a newer one wrote it, upgrade prmljax"
        ) from None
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

    Nothing is unpickled, and only this library's classes are built. A truncated, foreign or newer
    file raises `ValueError`. A float64 file warns unless `jax_enable_x64` is on.
    """
    return read(path)[0]
