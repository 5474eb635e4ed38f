"""Every public name, with those of the public modules."""

from types import ModuleType

import prmljax as pj


def _walk(name, obj):
    if not isinstance(obj, ModuleType):
        yield name, obj
        return
    for member in sorted([*obj.__all__, *["MixtureEstimator"] * (obj is pj.interop)]):
        yield from _walk(f"{name}.{member}", getattr(obj, member))


PUBLIC = dict(_walk("pj", pj))


def members(cls):
    """A class's public members, without those that scikit-learn gives it."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("prmljax")]
    names = {*getattr(cls, "__dataclass_fields__", ()), *(n for base in own for n in vars(base))}
    return sorted(name for name in names if not name.startswith(("_", "set_")))
