"""An experiment's settings: upper-case attributes, checked against their annotations."""

import difflib
import functools
import typing
from collections.abc import Callable, Iterable
from typing import Any

from brainformer_pax.errors import BrainformerError, unknown_name
from brainformer_pax.validation import check_type


class Settings:
    """`Quickstart(MAX_STEPS=10)` overrides, as do assignment and subclassing."""

    def __init__(self, **settings: Any) -> None:
        # What Fiddle's flags asked for, held until `validate` can apply it all in order.
        self.pending_overrides: list[str | Callable[[Any], Any]] = []
        for name, value in settings.items():
            self.setting_type(name)
            setattr(self, name, value)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        inherited = {name for base in cls.__mro__[1:] for name in vars(base) if name.isupper()}
        declared = inherited | set(vars(cls).get("__annotations__", ()))
        for name in filter(str.isupper, vars(cls).keys() - declared):
            for near in difflib.get_close_matches(name, inherited, n=1, cutoff=0.8):
                raise BrainformerError(
                    f"{cls.__name__}.{name} is no setting. Did you mean {near}? A new setting "
                    "with so like a name needs a type annotation."
                )

    def __setattr__(self, name: str, value: Any) -> None:
        if name.isupper() or name.upper() in self.setting_names():
            check_type(name, value, self.setting_type(name))
        super().__setattr__(name, value)

    @classmethod
    def setting_names(cls) -> list[str]:
        return [name for name in dir(cls) if name.isupper() and not name.startswith("_")]

    @classmethod
    def setting_type(cls, name: str) -> Any:
        if name not in cls.setting_names():
            raise unknown_name("setting", name, cls.setting_names())
        return _hints(cls).get(name, Any)

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.setting_names()}

    def overridden(self, name: str) -> bool:
        """Whether this run, and not the class, gave the setting."""
        return name in vars(self)

    def is_our_default(self, name: str) -> bool:
        """Whether the value is from one of this project's classes, and not a user's choice."""
        owner = next(cls for cls in type(self).__mro__ if name in vars(cls))
        is_ours = owner.__module__.split(".")[0] in ("brainformer_pax", "brainformer_experiments")
        return is_ours and not self.overridden(name)

    def refuse_ignored(self, names: Iterable[str], cause: str | type, reason: str) -> None:
        """For settings that another setting, or a base class, leaves without effect.

        Those that `cause` came after are mere defaults, and pass.
        """
        owners = [self, *type(self).__mro__]

        def depth(name: str) -> int:
            return next(index for index, owner in enumerate(owners) if name in vars(owner))

        deepest = depth(cause) if isinstance(cause, str) else owners.index(cause) - 1
        for name in names:
            if getattr(self, name) is not None and depth(name) <= deepest:
                raise BrainformerError(f"{name} would be ignored: {reason}.")


_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)
