"""Calls that are put off or repeated, by which an artifact is stored without its IR's objects."""

import functools
import pkgutil
import threading
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Two threads must not parse two copies of one module.
_LOCK = threading.RLock()
_RECIPE = "fulgurite_recipe"


class Later(Generic[T]):
    """`function(*arguments)`, which runs when this is first called.

    An argument may be the loaded module, one of its ops or values, or a method of its linker. In a
    stored artifact those become `Part`s, so the IR is parsed only if it comes to the call.
    """

    def __init__(self, function: Callable[..., T] | str, *arguments: Any) -> None:
        """A function may be given by its name, as `package.module:function`."""
        self.function, self.arguments = function, arguments

    def __call__(self) -> T:
        if "result" not in vars(self):
            with _LOCK:
                if "result" not in vars(self):
                    self.result = self._run()
        return self.result

    def _run(self) -> T:
        function, *arguments = map(made, (self.function, *self.arguments))
        function = pkgutil.resolve_name(function) if isinstance(function, str) else function
        return function(*arguments)


class Part(Later[T]):
    """Stands for its result, as an argument of a `Later` or a global of host code."""


def made(x: Any) -> Any:
    return x() if isinstance(x, Part) else x


def same(x: T) -> T:
    return x


def remakeable(make: Callable[P, T]) -> Callable[P, T]:
    """For a function whose result cannot be pickled, such as a closure. The call is stored."""

    @functools.wraps(make)
    def noting(*arguments: P.args, **named: P.kwargs) -> T:
        result = make(*arguments, **named)
        # With its id, since `functools.wraps` would hand the note on to a wrapper.
        call = functools.partial(noting, **named) if named else noting  # pyright: ignore
        vars(result)[_RECIPE] = id(result), call, arguments
        return result

    return noting


def recipe_of(x: object) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """The call of a `remakeable` function that has made `x`."""
    identity, make, arguments = getattr(x, "__dict__", {}).get(_RECIPE, (None, None, ()))
    return (make, arguments) if make and identity == id(x) else None
