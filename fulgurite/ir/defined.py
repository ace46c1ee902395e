"""Counts the rules that users have defined for the process."""

from collections.abc import Iterable

_defined = 0


def count_defined() -> int:
    """Changes with each new rule, which compiled code has yet to follow."""
    return _defined


def note_defined(names: Iterable[str]) -> None:
    """`names` are those of the ops that a new rule is for."""
    global _defined
    # Compiled code holds no op of a kernel that has only now been defined.
    _defined += any(name.startswith(("torch.", "prim.")) for name in names)


def discount_built_in() -> None:
    """Call once our own rules are defined, which is before a user can define any."""
    global _defined
    _defined = 0


class NoNewRule:
    """A guard. Dynamo first asks it after the passes have run, which may define rules too."""

    known: int | None = None

    def __call__(self) -> bool:
        if self.known is None:
            self.known = _defined
        return self.known == _defined
