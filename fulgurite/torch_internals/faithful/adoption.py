"""Guards what an abstract base class has answered, which its `register` may change."""

import abc
import types
import typing
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from fulgurite.torch_internals.guards import guard

_ANSWERS = "fulgurite_adoptions"
# The module of a class, and its qualified name.
_Name = tuple[str, str]


class Adoptions:
    """Holds while `issubclass` gives the same answers. It keeps no class alive."""

    def __init__(self, stored: Collection[tuple[_Name, _Name, bool]] = ()) -> None:
        self._answers: dict[tuple[weakref.ref[type], weakref.ref[type]], bool] = {}
        self._stored = stored

    def note(self, kind: type, base: type, answer: bool) -> None:
        self._answers[weakref.ref(kind), weakref.ref(base)] = answer

    def __call__(self) -> bool:
        if self._stored and not self._restore():
            return False
        for (weak_kind, weak_base), answer in self._answers.items():
            kind, base = weak_kind(), weak_base()
            if kind is not None and base is not None and issubclass(kind, base) != answer:
                return False
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        live = ((kind(), base(), answer) for (kind, base), answer in self._answers.items())
        return Adoptions, ([(_name(kind), _name(base), answer) for kind, base, answer in live],)

    def _restore(self) -> bool:
        """A name may be that of several classes. Then all of them have to give the answer."""
        classes = _classes_named({name for *names, _ in self._stored for name in names})
        for kind_name, base_name, answer in self._stored:
            for kind in classes[kind_name]:
                for base in classes[base_name]:
                    if issubclass(kind, base) != answer:
                        return False
                    self.note(kind, base, answer)
        self._stored = ()
        return True


def guard_adoption(tx: Any, kind: type, asked: Any) -> None:
    """`asked` is the second argument of `isinstance` or `issubclass`."""
    for base in _classes_in(asked):
        if isinstance(base, abc.ABCMeta) and base not in kind.__mro__:
            if (answers := vars(tx.output).get(_ANSWERS)) is None:
                setattr(tx.output, _ANSWERS, answers := Adoptions())
                guard(answers, "no abstract base class has adopted a class that it was asked about")
            answers.note(kind, base, issubclass(kind, base))


def _classes_in(asked: Any) -> Iterator[Any]:
    origin = typing.get_origin(asked)
    if type(asked) is tuple or origin in (typing.Union, types.UnionType):
        for part in typing.get_args(asked) or asked:
            yield from _classes_in(part)
    else:
        yield origin or asked


def _name(kind: Any) -> _Name:
    return str(getattr(kind, "__module__", "")), kind.__qualname__


def _classes_named(names: Collection[_Name]) -> dict[_Name, list[type]]:
    """Also those that no module holds, such as a local class or that of functions."""
    found, qualified = defaultdict[_Name, list[type]](list), {name for _, name in names}
    waiting, seen = [object], set[int]()
    while waiting:
        if id(kind := waiting.pop()) not in seen:
            seen.add(id(kind))
            waiting += type.__subclasses__(kind)
            if kind.__qualname__ in qualified:
                found[_name(kind)].append(kind)
    return found
