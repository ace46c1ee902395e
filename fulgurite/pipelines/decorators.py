"""Decorators that make a pass of a function. Its keyword-only parameters are the options."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack, overload

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.capture.expansions import captured_operators, require_whole
from fulgurite.ir.contracts import Property
from fulgurite.ir.errors import PassFailed, Unsupported, suggest
from fulgurite.ir.op import Op, location_of
from fulgurite.ir.operator import Operator, Rule
from fulgurite.ir.remarks import note_matches
from fulgurite.ir.rewrite import apply_patterns
from fulgurite.passes.patterns import Substitution
from fulgurite.passes.patterns.pattern import Pattern
from fulgurite.pipelines.registry import register


class Declared(TypedDict, total=False):
    """What a pass can say about itself. On an xDSL pass these are class attributes."""

    # It changes nothing but rounding, so eager may stand in where code cannot be compiled.
    keeps_values: bool
    # It is meant to change values, so checking goes on from its result.
    changes_values: bool
    # The names of passes. What each of them establishes has to hold before this one runs.
    requires: Sequence[str]
    establishes: Property


@overload
def module_pass(function: Callable[..., None], /) -> type[ModulePass]: ...
@overload
def module_pass(
    **declared: Unpack[Declared],
) -> Callable[[Callable[..., None]], type[ModulePass]]: ...
def module_pass(function: Any = None, /, **declared: Unpack[Declared]) -> Any:
    """Make a pass of `function(module)`, which changes the module in place.

    Its name is the function's, with dashes for underscores.
    """
    if function is None:
        return lambda function: define_pass(function, function, **declared)
    return define_pass(function, function, **declared)


def rewrite(
    *operators: Operator | str, must_match: bool = False, **declared: Unpack[Declared]
) -> Callable[[Rule], type[ModulePass]]:
    """Make a pass of `pattern(op, *arguments)`, which sees each op of `operators`.

    It returns a value for each result of the op, or None to leave it. What it emits goes before
    the op and takes its source line. It is applied until nothing changes.
    `explain().matches` says how often it applied. With `must_match`, never is an error.
    """
    wanted = captured_operators("rewrite", operators)

    def define(pattern: Rule) -> type[ModulePass]:
        def apply(module: ModuleOp, **options: Any) -> None:
            matched: list[Op] = []

            @functools.wraps(pattern)
            def configured(op: Op, *arguments: Any) -> Any:
                try:
                    values = pattern(op, *arguments, **options)
                except Unsupported as error:
                    raise PassFailed(str(error), location_of(op)) from error
                if values is not None:
                    matched.append(op)
                return values

            if not declared.get("keeps_values"):
                require_whole(module, wanted)
            apply_patterns(module, dict.fromkeys(wanted, (configured,)))
            note_matches(module, matched)

        return define_pass(pattern, apply, must_match, **declared)

    return define


def pattern(
    function: Callable[..., Any],
    /,
    *,
    where: Callable[..., object] | None = None,
    example: Sequence[Any] | None = None,
    must_match: bool = False,
    **declared: Unpack[Declared],
) -> Callable[[Callable[..., Any]], type[ModulePass]]:
    """Make a pass that finds the ops of a PyTorch function, and emits those of the decorated one.

    The two take the same arguments. A parameter stands for any tensor, or for any number if it is
    annotated `float`, `int` or `bool`. A match is left if `where(op, *arguments)` is false of its
    last op and its `Value`s, or if the replacement returns None. `example` has arguments for a
    function that takes only certain shapes; others match too. `must_match` is as for `rewrite`.
    """
    wanted = Pattern(function, example)

    def define(replacement: Callable[..., Any]) -> type[ModulePass]:
        names = [wildcard.name for wildcard in wanted.wildcards]
        try:
            inspect.signature(replacement).bind_partial(*names)
        except TypeError:
            raise TypeError(f"the replacement has to take {', '.join(names)}") from None

        def apply(module: ModuleOp, **options: Any) -> None:
            substitution = Substitution(module, wanted, replacement, options, where)
            if not declared.get("keeps_values"):
                require_whole(module, [op.operator for x in substitution.skeletons for op in x.ops])
            note_matches(module, substitution.run())

        return define_pass(replacement, apply, must_match, **declared)

    return define


def define_pass(
    function: Callable[..., Any],
    run: Callable[..., None],
    must_match: bool | None = None,
    /,
    **declared: Unpack[Declared],
) -> type[ModulePass]:
    """A pass that counts its matches also has the option `must_match`, with the given default."""
    if unknown := sorted(declared.keys() - Declared.__optional_keys__):
        hint = suggest(unknown[0], Declared.__annotations__)
        raise TypeError(f"a pass cannot declare {unknown[0]!r}; {hint}")
    if not isinstance(declared.get("establishes"), Property | None):
        raise TypeError("establishes takes a fulgurite.Property(claim, counterexample)")
    if declared.get("keeps_values") and declared.get("changes_values"):
        raise TypeError("a pass cannot declare both keeps_values and changes_values")
    hints = typing.get_type_hints(function)
    parameters = inspect.signature(function).parameters.values()
    fields = [
        _field(parameter, hints)
        for parameter in parameters
        if parameter.kind is parameter.KEYWORD_ONLY
    ]

    def apply(self: ModulePass, ctx: Context, op: ModuleOp) -> None:
        run(op, **{name: getattr(self, name) for name, _, _ in fields})

    def read_tuples(self: ModulePass) -> None:
        """As in the text of a pipeline, one string is a tuple of one, and not of its letters."""
        for name, hint, _ in fields:
            if (typing.get_origin(hint) or hint) is tuple and isinstance(getattr(self, name), str):
                object.__setattr__(self, name, (getattr(self, name),))

    name = function.__name__.strip("_").replace("_", "-")
    namespace = {"name": name, "apply": apply, "__post_init__": read_tuples}
    namespace |= {"keeps_values": False, **declared}
    kind = dataclasses.make_dataclass(
        function.__name__,
        fields if must_match is None else [*fields, ("must_match", bool, must_match)],
        bases=(ModulePass,),
        namespace=namespace,
        frozen=True,
        kw_only=True,
    )
    # It takes the function's place, so that pickle finds it there.
    kind.__module__, kind.__qualname__ = function.__module__, function.__qualname__
    kind.__doc__ = function.__doc__ or ""
    register(kind)
    return kind


def _field(option: inspect.Parameter, hints: dict[str, Any]) -> tuple[str, Any, Any]:
    """Without an annotation, an option has its default's type, or else is text."""
    name, default = option.name, option.default
    if default is option.empty:
        return name, hints.get(name, str), dataclasses.field()
    return name, hints.get(name, type(default)), dataclasses.field(default=default)
