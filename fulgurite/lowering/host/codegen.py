"""Writes a block as straight-line Python that frees each value at its last use.

Nothing from the module becomes code except numbers and size expressions: every other constant
reaches the function through its globals.
"""

import itertools
import linecache
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from xdsl.ir import Block, SSAValue

from fulgurite import torch_internals as internals
from fulgurite.dialects import fusion
from fulgurite.dialects.torch import boundary, scalars
from fulgurite.dialects.torch.aten import Aten
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.op import Op
from fulgurite.lowering.host import ownership, scatters
from fulgurite.lowering.host.stages import Stage
from fulgurite.runtime import memory
from fulgurite.runtime.functions import FailedWithoutEffect, Function, StagedFunction
from fulgurite.runtime.pool import POOL

# For the ops that refer to more than their arguments: something to call with the symbols' values
# and the op's operands, which returns a sequence of results. For an op that has a meaning:
# another way to compute it from its arguments.
Linker = Callable[[Op], Callable[..., Sequence[Any]] | None]

_serial = itertools.count()
# Others steer the caller, such as the one by which `checkpoint` ends a recomputation early.
_ERRORS_OF_OPS = (RuntimeError, LookupError, ValueError, TypeError, ArithmeticError)


class _Code(str):
    """Python source, as opposed to a string constant."""


def write_function(
    block: Block, name: str, link: Linker, *, copied: Collection[int] = (), is_entry: bool = False
) -> Function:
    """`copied` lists the positions of returned values that have to be cloned."""
    writer = _Writer(block, link, functions.ops_of(block))
    writer.write_whole(copied, is_entry)
    return writer.define(name)


def write_stages(
    block: Block, name: str, link: Linker, stages: Sequence[Stage], copied: Collection[int]
) -> StagedFunction:
    writer = _Writer(block, link, [op for stage in stages for op in stage.ops])
    writer.write_stages(stages, copied)
    return writer.define(name)


def _is_untracked_write(op: Op) -> bool:
    return op.operator is boundary.write_back and not op.argument("tracked")


class _Writer:
    def __init__(self, block: Block, link: Linker, order: Sequence[Op]) -> None:
        self._block, self._link = block, link
        self._globals: dict[str, Any] = dict(sizes.NAMESPACE)
        self._names: dict[SSAValue, _Code] = {}
        self._locals: set[SSAValue] = set()
        self._symbols: set[str] = set()
        self._shared = ownership.shared_results(block)
        self._updates = ownership.updates_in_place(block)
        self._scatters: set[Op] = set()
        end = functions.terminator(block)
        self._last_use = {operand: op for op in (*order, end) for operand in op.operands}
        self._returned = end.operands
        self._numbers = itertools.count()
        self._lines = [f"{self._targets(block.args)} = arguments", "arguments.clear()"]
        self._free([arg for arg in block.args if arg not in self._last_use])

    def write_whole(self, copied: Collection[int], is_entry: bool) -> None:
        lines, ops = self._lines, functions.ops_of(self._block)
        originals = {x: self._names[x] for x in ownership.saved_and_overwritten(self._block)}
        for x, original in originals.items():
            lines.append(f"{self._targets([x])} = [{original}.clone()]")
        if is_entry and (found := scatters.scatters_in_place(self._block)):
            self._scatters = found
            lines.append("undo = []")
        start, unseen = len(lines), list(itertools.takewhile(self._changes_nothing, ops))
        self._emit_all(unseen)
        if is_entry:
            self._guard(start)
        self._names |= originals
        self._emit_all(ops[len(unseen) :])
        lines.append(f"return {self._results(range(len(self._returned)), copied)}")

    def write_stages(self, stages: Sequence[Stage], copied: Collection[int]) -> None:
        for stage in stages:
            self._emit_all(stage.ops)
            self._lines.append(f"results = {self._results(stage.gradients, copied)}")
            # Autograd copies a gradient that anyone else still refers to.
            self._free(list(dict.fromkeys(self._returned[index] for index in stage.gradients)))
            self._lines.append("yield results")

    def _results(self, positions: Sequence[int], copied: Collection[int]) -> str:
        names = ((self._names[self._returned[index]], index in copied) for index in positions)
        return f"[{', '.join(f'{name}.clone()' if copy else name for name, copy in names)}]"

    def define(self, name: str) -> Any:
        unpacked = [f"{symbol} = symbols[{symbol!r}]" for symbol in sorted(self._symbols)]
        source = "\n    ".join(["def run(symbols, arguments):", *unpacked, *self._lines]) + "\n"
        filename = f"<fulgurite {name} {next(_serial)}>"
        exec(compile(source, filename, "exec"), self._globals)
        function = self._globals.pop("run")
        # With a modification time of None, the entry stays for tracebacks.
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
        weakref.finalize(function, linecache.cache.pop, filename, None)
        return function

    def _changes_nothing(self, op: Op) -> bool:
        return not boundary.is_epilogue(op) and self._updates.isdisjoint(op.results)

    def _emit_all(self, ops: Sequence[Op]) -> None:
        for is_batch, run in itertools.groupby(ops, _is_untracked_write):
            for step in [list(run)] if is_batch else ([op] for op in run):
                self._emit_writes(step) if is_batch else self._emit(step[0])
                touched = ((x, op) for op in step for x in (*op.operands, *op.results))
                self._free(list({x: None for x, op in touched if self._last_use.get(x, op) is op}))

    def _guard(self, start: int) -> None:
        failure = self._constant(FailedWithoutEffect)
        self._lines[start:] = [
            "try:",
            *(f"    {line}" for line in self._lines[start:] or ["pass"]),
            f"except {self._constant(_ERRORS_OF_OPS)} as error:",
            *([f"    {self._constant(scatters.take_back)}(undo)"] if self._scatters else []),
            f"    raise {failure} from error",
        ]

    def _targets(self, values: Sequence[SSAValue]) -> str:
        self._locals.update(values)
        for value in values:
            self._names[value] = _Code(f"v{next(self._numbers)}")
        return f"[{', '.join(self._names[value] for value in values)}]"

    def _free(self, values: Sequence[SSAValue]) -> None:
        if names := [self._names[value] for value in values if value in self._locals]:
            self._lines.append(f"del {', '.join(names)}")

    def _constant(self, value: Any) -> _Code:
        name = _Code(f"c{len(self._globals)}")
        self._globals[name] = value
        return name

    def _source(self, argument: Any) -> _Code:
        if isinstance(argument, _Code):
            return argument
        if isinstance(argument, tuple | list):
            return _Code(f"({''.join(self._source(item) + ', ' for item in argument)})")
        if argument is None or isinstance(argument, int):
            return _Code(repr(argument))
        if sizes.is_symbolic(argument):
            self._symbols |= sizes.symbols_in(argument)
            return _Code(sizes.format_size(argument))
        return self._constant(argument)

    def _call(self, function: Any, arguments: Sequence[Any], named: Sequence[str] = ()) -> str:
        return f"{self._constant(function)}({', '.join([*map(self._source, arguments), *named])})"

    def _emit(self, op: Op) -> None:
        operator = op.operator
        if operator in (scalars.constant, scalars.size):
            self._names[op.results[0]] = self._source(op.literals[0])
            return
        if operator is scalars.literal:
            self._names[op.results[0]] = self._constant(scalars.literal.impl(*op.literals))  # pyright: ignore
            return
        if operator is boundary.set_grad_enabled:
            return  # The executable applies it, once it has restored the caller's mode.
        operands = list(map(self._in_layout, op.operands, layouts.operand_strides(op)))
        remaining = iter(operands)
        arguments = op.substitute(lambda _: next(remaining))
        gives_sequence = False
        if (linked := self._link(op)) is not None:
            given = [_Code("symbols"), *operands] if op.operator.impl is None else arguments
            call, gives_sequence = self._call(linked, given, self._offer_memory(op)), True
        elif op in self._scatters:
            call = self._call(scatters.IN_PLACE[op.name], [_Code("undo"), *arguments])
        elif operator is boundary.result:
            x, strides, _, inference = arguments
            call = self._call(memory.as_result, [x, strides, op in self._shared, inference])
        elif isinstance(operator, Aten) and operator.is_plain_call:
            call = self._aten_call(operator, arguments)
        elif operator.impl is not None:
            call = self._call(operator.impl, arguments[0] if operator.variadic else arguments)
            gives_sequence = isinstance(operator, Aten) or len(op.results) != 1
        else:
            raise InvalidIR(f"{op.name} has no meaning, so the module cannot run")
        targets = self._targets(op.results)
        self._lines.append(f"{targets if gives_sequence else targets[1:-1]} = {call}")

    def _emit_writes(self, ops: Sequence[Op]) -> None:
        """One call for all the arguments of a dtype, such as a network's running statistics."""
        alike: defaultdict[Any, list[Op]] = defaultdict(list)
        for op in ops:
            alike[op.values[0].dtype, op.values[0].device, op.argument("hidden")].append(op)
        for (*_, hidden), batch in alike.items():
            targets, values = (
                [self._names[op.operands[index]] for op in batch] for index in (0, 1)
            )
            results = self._targets([op.results[0] for op in batch])
            call = self._call(memory.overwrite, [targets, values, hidden])
            self._lines.append(f"{results} = {call}")

    def _offer_memory(self, op: Op) -> list[str]:
        """The `into` argument of a kernel, with the memory of the operands that it overwrites."""
        pairs = zip(op.results, fusion.overwrites(op), strict=False)
        offers = [
            None if index is None else self._offer(op, op.operands[index], y) for y, index in pairs
        ]
        return [f"into={self._source(offers)}"] if any(offers) else []

    def _offer(self, op: Op, operand: SSAValue, result: SSAValue) -> _Code | None:
        name, is_once = self._names[operand], list(op.operands).count(operand) == 1
        if result in self._updates:
            return _Code(f"{name}.untyped_storage()")
        if operand not in self._locals or self._last_use[operand] is not op or not is_once:
            return None
        # A tensor of our own: whoever else holds the old one then shows in the storage.
        self._lines.append(f"{name} = {name}.data")
        return _Code(self._call(POOL.reclaim, [name]))

    def _in_layout(self, operand: SSAValue, strides: layouts.Strides | None) -> _Code:
        name = self._names[operand]
        if not strides:
            return name
        wanted = self._source(strides)
        fix = self._call(memory.conform, [name, wanted])
        return _Code(f"({name} if {name}.stride() == {wanted} else {fix})")

    def _aten_call(self, operator: Aten, arguments: Sequence[Any]) -> str:
        split = operator.first_keyword
        keywords = zip(operator.parameters[split:], arguments[split:], strict=True)
        given = {p.name: value for p, value in keywords if value is not p.default}
        pairs = ", ".join(f"{name!r}: {self._source(value)}" for name, value in given.items())
        named = [f"**{{{pairs}}}"] if given else []
        return self._call(internals.fast_call(operator.overload), arguments[:split], named)
