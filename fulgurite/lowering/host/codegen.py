"""Prints a bufferized block as Python: a line for each op, under `if`, `while` and `for`.

Nothing from the module becomes code except numbers, size expressions, and the letters and digits
of the names of ops and functions. Every other constant reaches the function through its globals.
"""

import contextlib
import functools
import itertools
import keyword
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from xdsl.ir import Block, SSAValue

from fulgurite import torch_internals as internals
from fulgurite.dialects import fusion, mem
from fulgurite.dialects.torch import boundary, constants, flow, scalars
from fulgurite.dialects.torch.aten import Aten
from fulgurite.dialects.torch.library import is_custom
from fulgurite.ir import calls, definitions, functions, layouts, sizes
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.literals import FunctionRef
from fulgurite.ir.op import Op
from fulgurite.ir.value import Value
from fulgurite.runtime import host, loops, memory, pool, scatters
from fulgurite.runtime.functions import ERRORS_OF_OPS, FailedWithoutEffect
from fulgurite.runtime.later import Part
from fulgurite.runtime.launchers import Launcher
from fulgurite.runtime.scalars import NAMESPACE, broken_assumption
from fulgurite.runtime.stopwatch import Stopwatch

# For the ops that refer to more than their arguments: something to call with the symbols' values
# and the op's operands, which returns a sequence of results. For an op that has an `impl`:
# another way to compute it from its arguments.
Linker = Callable[[Op], Callable[..., Sequence[Any]] | None]
# Gives the stopwatch to put around the line of some ops, if they are to be timed.
Probe = Callable[[Sequence[Op]], Stopwatch | None]

_VARIABLE = re.compile(r"[vsnkdmr][0-9]+|symbols|arguments|results|undo|error|stop")
_DATA_SYMBOL = re.compile(r"\b[dmr][0-9]+\b")


class _Code(str):
    """Python source, as opposed to a string constant."""


def write_function(block: Block, name: str, link: Linker, probe: Probe | None = None) -> Any:
    """A `Function`, or for a block with `mem.hand_over` ops a `StagedFunction`."""
    return _Writer(block, link, probe).define(name)


def _is_free(name: str) -> bool:
    is_taken = keyword.iskeyword(name) or name in NAMESPACE or _VARIABLE.fullmatch(name)
    return name[:1].isalpha() and not is_taken


def _name_of(value: Any) -> str:
    """Never the contents of a string, which may be a user's."""
    if isinstance(value, torch.dtype | torch.device | torch.memory_format | torch.layout):
        return str(value).removeprefix("torch.")
    return getattr(value, "__name__", "constant")


def _name_for(op: Op, linked: Any) -> str:
    name = op.name.removeprefix("torch.").removesuffix(".default")
    callee = op.literals[0].name if op.literals and isinstance(op.literals[0], FunctionRef) else ""
    return linked.name if isinstance(linked, Launcher) else f"{name}_{callee}"


@functools.cache
def _fast_call(operator: Aten) -> Part[Any]:
    return Part(internals.fast_call, operator.overload)


def _is_untracked_write(op: Op) -> bool:
    return op.operator is boundary.write_back and not op.argument("tracked")


class _Writer:
    def __init__(self, block: Block, link: Linker, probe: Probe | None) -> None:
        self._link = link
        self._globals: dict[str, Any] = {}
        self._constants: dict[object, _Code] = {}
        self._suffixes = Counter[str]()
        self._names: dict[SSAValue, _Code] = {}
        self._locals: set[SSAValue] = set()
        self._symbols: set[str] = set()
        self._numbers = itertools.count()
        self._lines = [f"{self._targets(block.args)} = arguments", "arguments.clear()"]
        ops = functions.ops_of(block)
        self._has_undo = any(mem.IN_PLACE in op.attributes for op in ops)
        self._committed: int | None = None
        for is_batch, run in itertools.groupby(ops, _is_untracked_write):
            for step in [list(run)] if is_batch else ([op] for op in run):
                if self._committed is not None and boundary.is_epilogue(step[0]):
                    self._end_updates(list(filter(boundary.is_plain_write, ops)))
                if watch := probe and probe(step):
                    self._lines.append(f"stop = {self._constant(watch.start)}(symbols)")
                self._emit_writes(step) if is_batch else self._emit(step[0])
                self._lines += ["stop()"] * bool(watch)
        if not any(op.operator is mem.hand_over for op in ops):
            self._lines.append(f"return {self._list(functions.terminator(block).operands)}")

    def _list(self, values: Sequence[SSAValue]) -> str:
        return f"[{', '.join(self._names[value] for value in values)}]"

    def define(self, name: str) -> Any:
        return host.define(
            self._unused(name), ["arguments"], self._symbols, self._lines, self._globals
        )

    def _commit(self, commit: Op) -> None:
        # A custom op may raise an error of any class.
        has_custom = any(
            isinstance(x, Op) and is_custom(x) for x in commit.get_toplevel_object().walk()
        )
        errors = Exception if has_custom else ERRORS_OF_OPS
        failure, start = self._constant(FailedWithoutEffect), 2
        handler = [f"{self._constant(scatters.take_back)}(undo)"] if self._has_undo else []
        self._guard(start, errors, [*handler, f"raise {failure} from error"])
        self._lines[start:start] = ["undo = []"] * self._has_undo
        self._committed = len(self._lines)

    def _end_updates(self, writes: Sequence[Op]) -> None:
        """Between the commit and the epilogue, kernels write to arguments."""
        start, self._committed = self._committed, None
        if start is not None and start < len(self._lines):
            targets = self._list([op.operands[0] for op in writes])
            handler = f"{self._constant(memory.note_partial_update)}(error, {targets})"
            self._guard(start, BaseException, [handler, "raise"])

    def _guard(self, start: int, errors: Any, handler: Sequence[str]) -> None:
        self._lines[start:] = [
            "try:",
            *(f"    {line}" for line in self._lines[start:] or ["pass"]),
            f"except {self._constant(errors, 'errors_of_ops')} as error:",
            *(f"    {line}" for line in handler),
        ]

    def _hand_over(self, gradients: Sequence[SSAValue]) -> None:
        self._lines.append(f"results = {self._list(gradients)}")
        # Autograd copies a gradient that anyone else still refers to.
        self._free(gradients)
        self._lines.append("yield results")

    def _targets(self, values: Sequence[SSAValue]) -> str:
        self._locals.update(values)
        for value in values:
            self._names[value] = _Code(f"v{next(self._numbers)}")
        return self._list(values)

    def _free(self, values: Sequence[SSAValue]) -> None:
        if names := [self._names[x] for x in dict.fromkeys(values) if x in self._locals]:
            self._lines.append(f"del {', '.join(names)}")

    def _unused(self, wish: str) -> str:
        """A name like `wish` that is no keyword, and that no variable has or will have."""
        name = stem = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_")
        while name in self._globals or not _is_free(name):
            self._suffixes[stem] += 1
            name = f"{stem if stem[:1].isalpha() else 'x'}_{self._suffixes[stem]}"
        return name

    def _constant(self, value: Any, wish: str = "") -> _Code:
        key = value if isinstance(value, MethodType) else id(value)
        if key not in self._constants:
            name = self._unused(wish or _name_of(value))
            self._constants[key], self._globals[name] = _Code(name), value
        return self._constants[key]

    def _source(self, argument: Any) -> _Code:
        if isinstance(argument, _Code):
            return argument
        if isinstance(argument, tuple | list):
            return _Code(f"({', '.join(map(self._source, argument))}{',' * (len(argument) == 1)})")
        if argument is None or isinstance(argument, int):
            return _Code(repr(argument))
        if sizes.is_symbolic(argument):
            # Those that depend on data get their values while the function runs.
            late, text = sizes.data_symbols_in(argument), sizes.format_size(argument)
            self._symbols |= sizes.symbols_in(argument) - late
            return _Code(_DATA_SYMBOL.sub(r"symbols['\g<0>']", text) if late else text)
        return self._constant(argument)

    def _call(
        self, function: Any, arguments: Sequence[Any], named: Sequence[str] = (), wish: str = ""
    ) -> str:
        given = ", ".join([*map(self._source, arguments), *named])
        return f"{self._constant(function, wish)}({given})"

    def _emit(self, op: Op) -> None:
        operator = op.operator
        if operator in (scalars.constant, scalars.size):
            self._names[op.results[0]] = self._source(op.literals[0])
            return
        if operator in constants.WRITTEN_OUT:
            self._names[op.results[0]] = self._constant(operator.impl(*op.literals))  # pyright: ignore
            return
        if operator is boundary.set_grad_enabled:
            return  # The executable applies it, once it has restored the caller's mode.
        if operator is definitions.define:
            return self._define(op)
        if operator is mem.free:
            return self._free(op.operands)
        if operator is mem.commit:
            return self._commit(op)
        if operator is mem.hand_over:
            return self._hand_over(op.operands)
        if operator is calls.call:
            return self._emit_call(op)
        if op.regions and flow.is_flow(op):
            return self._emit_cond(op) if operator is flow.cond else self._emit_loop(op)
        operands = list(map(self._in_layout, op.operands, layouts.operand_strides(op)))
        remaining = iter(operands)
        arguments = op.substitute(lambda _: next(remaining))
        gives_sequence = False
        if operator in mem.BUFFERS:
            call = self._buffer(op, *arguments)
        elif (linked := self._link(op)) is not None:
            count = len(fusion.inputs_of(op))
            given = [_Code("symbols"), *operands[:count]] if operator.impl is None else arguments
            outs = [f"outs={self._source(operands[count:])}"] if operands[count:] else []
            call, gives_sequence = self._call(linked, given, outs, _name_for(op, linked)), True
        elif mem.ACCUMULATES in op.attributes:
            call = self._call(memory.accumulate, operands)
        elif mem.IN_PLACE in op.attributes and op.name in scatters.IN_PLACE:
            call = self._call(scatters.IN_PLACE[op.name], [_Code("undo"), *arguments])
        elif isinstance(operator, Aten) and operator.is_plain_call:
            call = self._aten_call(operator, arguments)
        elif operator.impl is not None:
            given = arguments[0] if operator.variadic else arguments
            call = self._call(operator.impl, given, (), _name_for(op, None))
            gives_sequence = isinstance(operator, Aten) or len(op.results) != 1
        else:
            raise InvalidIR(f"{op.name} has no implementation, so the module cannot run")
        targets = self._targets(op.results)
        self._lines.append(f"{targets if gives_sequence else targets[1:-1]} = {call}")
        if isinstance(operator, Aten):
            for y, strides in zip(op.results, layouts.result_strides(op), strict=True):
                self._lines += [f"{self._names[y]} = {self._in_layout(y, strides)}"] * bool(strides)

    def _define(self, op: Op) -> None:
        (symbol, _, dim), source = op.literals, self._names[op.operands[0]]
        conditions = definitions.checked_by(op)
        if dim is not None:
            source = f"{source}.shape[{dim}]"
        elif symbol.name[0] == "d":
            conditions.append(sizes.call("ge", symbol, 0))
        is_bool = getattr(op.operands[0].type, "dtype", None) is torch.bool and dim is None
        self._lines.append(f"{self._source(symbol)} = {source}{' + 0' * is_bool}")
        for condition in conditions:
            text = sizes.format_size(condition)
            failure = self._call(broken_assumption, [text, _Code("symbols")])
            self._lines.append(f"if not {self._source(condition)}: raise {failure}")

    def _emit_call(self, op: Op) -> None:
        self._lines.append(f"arguments = {self._list(op.operands)}")
        self._free(given := mem.given_up_by(op))
        self._locals.difference_update(given)
        callee = self._constant(self._link(op), op.literals[0].name)
        self._lines.append(f"{self._targets(op.results)} = {callee}(symbols, arguments)")

    def _emit_region(self, block: Block, borrowed: Sequence[Value]) -> Sequence[SSAValue]:
        """Its last arguments are the variables of `borrowed`. Gives what it yields."""
        names = [self._names[x.ssa] for x in borrowed]
        self._names.update(zip(block.args[len(block.args) - len(names) :], names, strict=True))
        for op in functions.ops_of(block):
            self._emit(op)
        return functions.terminator(block).operands

    @contextlib.contextmanager
    def _under(self, head: str) -> Iterator[None]:
        self._lines.append(f"{head}:")
        start = len(self._lines)
        yield
        self._lines[start:] = [f"    {line}" for line in self._lines[start:]]

    def _emit_cond(self, op: Op) -> None:
        results, (pred, invariants) = self._targets(op.results), op.arguments
        for head, region in zip((f"if {self._names[pred.ssa]}", "else"), op.regions, strict=True):
            with self._under(head):
                yielded = self._emit_region(region.block, invariants)
                self._lines.append(f"{results} = {self._list(yielded)}")
                self._free(yielded)

    def _emit_loop(self, op: Op) -> None:
        """The carries are in the variables of the body's arguments, and other yields in lists."""
        operands, (body,) = flow.operands_of(op), flow.bodies_of(op)
        args, count = operands.split(body.args), len(operands.carries)
        first, carries = self._list([x.ssa for x in operands.carries]), self._targets(args.carries)
        results, lists = self._targets(op.results), [self._names[y] for y in op.results[count:]]
        self._lines += [f"{carries} = {first}", *(f"{name} = []" for name in lists)]
        if op.operator is flow.while_loop:
            head, reverse = "while True", False
        else:
            xs, reverse = [self._names[x.ssa] for x in operands.xs], op.argument("reverse")
            head = f"for {self._targets(args.xs)} in {self._call(loops.rows, [xs, bool(reverse)])}"
        with self._under(head):
            if op.operator is flow.while_loop:
                tested = [*map(Value, args.carries), *operands.invariants]
                (goes_on,) = self._emit_region(op.regions[0].block, tested)
                self._lines += [f"if not {self._names[goes_on]}:", "    break"]
            yielded = self._emit_region(body, operands.invariants)
            for name, y in zip(lists, yielded[count:], strict=True):
                self._lines.append(f"{name}.append({self._names[y]})")
            self._lines.append(f"{carries} = {self._list(yielded[:count])}")
            self._free([y for y in yielded if y not in args.carries])
        stacks = flow.trip_count(op) is not None
        ended = [_Code(first), _Code(carries), lists, bool(reverse), stacks]
        self._lines.append(f"{results} = {self._call(loops.results, ended)}")
        self._free(args.carries)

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

    def _buffer(self, op: Op, *arguments: Any) -> str:
        y, (*reused, strides) = op.values[0], arguments
        varies = [True] if sizes.depends_on_data(y.shape) else []
        if op.operator is mem.reuse_if_unique:
            # A tensor of our own: whoever else holds the old one then shows in the storage.
            self._lines.append(f"{reused[0]} = {reused[0]}.data")
        if reused:
            return self._call(
                memory.buffer_in, [*reused, y.shape, strides, op.operator is mem.reuse, *varies]
            )
        if y.device.type != "cpu":
            named = [f"dtype={self._constant(y.dtype)}", f"device={self._constant(y.device)}"]
            return self._call(torch.empty_strided, [y.shape, strides], named)
        size = sizes.normalize(y.numel * y.dtype.itemsize)
        if not sizes.is_symbolic(size) and size < pool.SMALLEST_BYTES:
            return self._call(internals.empty_on_cpu, [y.shape, strides, y.dtype])
        return self._call(pool.POOL.take, [size, y.shape, strides, y.dtype, *varies])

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
        return self._call(
            _fast_call(operator), arguments[:split], named, f"aten_{operator.short_name}"
        )
