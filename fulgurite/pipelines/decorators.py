"""Decorators that make a pass of a function. Its keyword-only parameters are the options."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack, overload

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass

from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.contracts import Property
from fulgurite.ir.errors import InvalidIR, PassFailed, Unsupported, suggest
from fulgurite.ir.op import Op, location_of
from fulgurite.ir.operator import Operator, Rule
from fulgurite.passes.editing import operators_for, replace
from fulgurite.pipelines.registry import register

# How often a rewrite may replace what it made itself, and how often it may sweep a function.
MAX_ROUNDS = 100


class Declared(TypedDict, total=False):
    """What a pass can say about itself. On an xDSL pass these are class attributes."""

    # It changes nothing but rounding, so eager may stand in where code cannot be compiled.
    keeps_values: bool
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
    *operators: Operator | str, **declared: Unpack[Declared]
) -> Callable[[Rule], type[ModulePass]]:
    """Make a pass of `pattern(op, *arguments)`, which sees each op of `operators`.

    It returns a value for each result of the op, or None to leave it. What it emits goes before
    the op and takes its source line. It is applied until nothing changes.
    """
    wanted = set(operators_for("rewrite", operators))

    def define(pattern: Rule) -> type[ModulePass]:
        def apply(module: ModuleOp, **options: Any) -> None:
            for func in functions.functions(module):
                _Rewriter(pattern, wanted, options).settle(func.body.block)

        return define_pass(pattern, apply, **declared)

    return define


def define_pass(
    function: Callable[..., Any], run: Callable[..., None], **declared: Unpack[Declared]
) -> type[ModulePass]:
    if unknown := sorted(declared.keys() - Declared.__optional_keys__):
        hint = suggest(unknown[0], Declared.__annotations__)
        raise TypeError(f"a pass cannot declare {unknown[0]!r}; {hint}")
    if not isinstance(declared.get("establishes"), Property | None):
        raise TypeError("establishes takes a fulgurite.Property(claim, counterexample)")
    hints = typing.get_type_hints(function)
    parameters = inspect.signature(function).parameters.values()
    fields = [_field(each, hints) for each in parameters if each.kind is each.KEYWORD_ONLY]

    def apply(self: ModulePass, ctx: Context, op: ModuleOp) -> None:
        run(op, **{name: getattr(self, name) for name, _, _ in fields})

    name = function.__name__.strip("_").replace("_", "-")
    namespace = {"name": name, "apply": apply, "keeps_values": False, **declared}
    kind = dataclasses.make_dataclass(
        function.__name__,
        fields,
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


class _Rewriter:
    def __init__(self, pattern: Rule, wanted: set[Operator], options: dict[str, Any]) -> None:
        self._pattern, self._wanted, self._options = pattern, wanted, options
        # For each op that the pattern made, the length of the chain of rewrites behind it.
        self._rounds: dict[Operation, int] = {}

    def settle(self, block: Block) -> None:
        sweeps = 0
        while (changed := self._sweep(block)) is not None:
            functions.erase_dead_ops(block)
            sweeps += 1
            if sweeps == MAX_ROUNDS:
                raise self._endless(changed)

    def _sweep(self, block: Block) -> Op | None:
        """Returns the last op that was replaced."""
        op, changed = block.first_op, None
        while isinstance(op, Op):
            before = op.prev_op
            if op.operator in self._wanted and self._rewrite(op, block):
                # New ops come next, so that a cycle shows before it can multiply.
                changed, op = op, before.next_op if before else block.first_op
            else:
                op = op.next_op
        return changed

    def _rewrite(self, op: Op, block: Block) -> bool:
        before, made = op.prev_op, []
        try:
            with Builder.before(op):
                values = self._pattern(op, *op.arguments, **self._options)
        except InvalidIR as error:
            raise error.at(location_of(op)) from error.__cause__
        except Unsupported as error:
            raise PassFailed(str(error), location_of(op)) from error
        if op.parent is None:
            raise PassFailed(
                f"{self._pattern.__name__} must return the replacement, not erase the op"
            )
        new = op.prev_op
        while new is not None and new is not before:
            made.append(new)
            new = new.prev_op
        if values is None:
            for new in made:
                block.erase_op(new)
            return False
        if any(operand.owner is op for new in made for operand in new.operands):
            raise InvalidIR(f"the replacement for {op.name} cannot use its result", location_of(op))
        rounds = self._rounds.get(op, 0) + 1
        if rounds > MAX_ROUNDS:
            raise self._endless(op)
        self._rounds.update(dict.fromkeys(made, rounds))
        replace(op, values)
        return True

    def _endless(self, op: Op) -> PassFailed:
        return PassFailed(
            f"the rewrite {self._pattern.__name__} never settles: it still replaces {op.name} "
            f"after {MAX_ROUNDS} rounds; return None for what it has made itself",
            location_of(op),
        )
