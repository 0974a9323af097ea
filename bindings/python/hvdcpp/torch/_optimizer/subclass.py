"""Makes the class that a wrapped optimizer gets, whatever its own class is like."""

from __future__ import annotations

import abc
import contextlib
import functools
import types
import warnings
from typing import Any, cast

from torch.optim import Optimizer


def is_torchs_own(optimizer_class: type) -> bool:
    """What these classes do in a step is known, so nothing needs to be tried or observed."""
    return optimizer_class.__module__.split(".")[:2] == ["torch", "optim"]


@functools.cache
def _metaclass_for(plain_metaclass: type) -> type:
    def mro(cls: type) -> list[type]:
        plain, mixin = cls.__bases__[0], vars(cls).get("_hvd_mixin")
        if mixin is None:  # Someone has derived a class from a wrapped one.
            return type.mro(cls)
        return [cls, *(base for base in mixin.__mro__ if base not in plain.__mro__), *plain.__mro__]

    return type(plain_metaclass.__name__, (plain_metaclass,), {"mro": mro})


def subclass(plain: type, mixin: type, namespace: dict[str, Any]) -> type:
    """A class of the same name as `plain`, in which the methods of `mixin` come first.

    Python changes an object's class only if the layout stays, and takes that from the first base. So `plain`
    is the first base, and a metaclass orders the methods. The code of `plain`'s own metaclass is not run,
    because a registry of optimizers would take the result for a new one.
    """
    create: Any = abc.ABCMeta.__new__ if isinstance(plain, abc.ABCMeta) else type.__new__
    namespace = {**namespace, "_hvd_mixin": mixin, "__doc__": plain.__doc__}
    return cast(type, create(_metaclass_for(type(plain)), plain.__name__, (plain, mixin), namespace))


def warn_of_hidden_attributes(optimizer: Optimizer, mixin: type) -> None:
    added = {name for name in dir(mixin) if not name.startswith("__")}.difference(dir(Optimizer))
    if hidden := sorted(added.intersection([*dir(type(optimizer)), *vars(optimizer)])):
        warnings.warn(
            f"DistributedOptimizer gives {type(optimizer).__name__} the attributes {hidden}, which it has "
            "already. If it relies on its own, rename them.",
            RuntimeWarning,
            stacklevel=3,
        )


def attributes_of(optimizer: Optimizer) -> dict[str, Any]:
    """Its instance attributes, those in slots too, without asking its `__getattr__`."""
    found = dict(vars(optimizer))
    for base in type(optimizer).__mro__:
        for name, member in vars(base).items():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(optimizer)
    return found
