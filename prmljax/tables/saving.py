"""Convert a table to the named parts that its file holds, and back.

The names are part of the file format. "blanks" is `Priors.empty_models`.
"""

from typing import Any

from prmljax.tables.frames import read_backend
from prmljax.tables.keys.keys import Keys
from prmljax.tables.priors.base import Priors
from prmljax.tables.priors.given import GivenPriors
from prmljax.tables.state import TableState
from prmljax.tables.statistics.key_statistics import KeyStatistics
from prmljax.tables.summing.arguments import ColumnLayout

PARTS = (
    *("keys", "statistics", "model", "columns", "required", "classes", "backend"),
    *("blanks", "segments", "learned", "attributes"),
)


def to_parts(table: TableState) -> dict[str, Any]:
    """Return a table as named arrays, plain values, models, and tuples of those."""
    return table.priors.saved() | {
        "keys": table.keys.saved(),
        "statistics": tuple(table.statistics.arrays.items()),
        "columns": tuple(table.layout.names.items()),
        "required": table.layout.required,
        "classes": table.layout.classes,
        "backend": table.backend,
    }


def from_parts(parts: dict[str, Any]) -> TableState:
    """Return the table that this release or an earlier one saved as these parts."""
    keys = Keys.from_saved(parts["keys"])
    if "model" in parts:  # in which earlier releases kept the statistics
        arrays = KeyStatistics.of_model(parts["model"]).arrays
    else:
        arrays = dict(parts["statistics"])
    return TableState(
        keys,
        KeyStatistics.from_saved(arrays, parts["blanks"], len(keys)),
        _read_priors(parts),
        ColumnLayout(dict(parts["columns"]), parts.get("required", ()), parts.get("classes", ())),
        read_backend(parts["backend"]),
    )


def _read_priors(parts: dict[str, Any]) -> Priors:
    if "learned" not in parts:
        return GivenPriors.from_saved(parts)
    from prmljax.tables.priors.learned import LearnedPriors  # which is slow to import

    return LearnedPriors.from_saved(parts)
