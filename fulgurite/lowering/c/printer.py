"""Prints a `loop.kernel` as a C function.

    int name(int64_t threads, operands..., results..., temporaries..., sizes...)

It returns a `Status`. The block of each `loop.spawn` is a function of its own.
"""

from collections.abc import Collection, Sequence

import attrs
from xdsl.ir import SSAValue

from fulgurite.dialects import fusion, loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.loop import indices
from fulgurite.dialects.loop.types import BufferType
from fulgurite.dialects.low import LowOp
from fulgurite.dialects.prim import elementwise
from fulgurite.ir.sizes import Size
from fulgurite.lowering.c.expressions import STORAGE_TYPES
from fulgurite.lowering.c.function import FunctionPrinter, is_one_thread, number_type, type_of
from fulgurite.lowering.loops.accesses import find
from fulgurite.lowering.loops.form import Buffer, ScalarOperand
from fulgurite.lowering.loops.overwriting import overwritable
from fulgurite.lowering.loops.signature import signature

# The prelude declares what our own ops call. The spelling of a user's op may call anything.
_HEADERS = "#include <math.h>\n#include <stdlib.h>\n"
# For a smaller temporary, making a tensor takes the host longer than the kernel's work on it.
_OWN_BYTES = 1 << 16


@attrs.frozen
class Printed:
    name: str
    source: str
    passed: Sequence[Buffer | ScalarOperand]
    # The values to pass after those, each with whether it is a float.
    sizes: Sequence[tuple[Size, bool]]
    # The C types of the tiles that it multiplies.
    multiplied: Collection[str]


def print_kernel(kernel: Kernel, suffix: str = "") -> Printed:
    return _Printer(kernel, fusion.label(kernel.body) + suffix).print()


class _Printer:
    def __init__(self, kernel: Kernel, name: str) -> None:
        self._top, self._name = low.implementation(kernel, loop.kernel), name
        self._passed, arguments = signature(kernel, _OWN_BYTES), self._top.body.args
        self._read_only = set(arguments[: len(kernel.strides)])
        self._may_alias: set[SSAValue] = set()
        results = arguments[len(kernel.strides) :]
        for result, positions in zip(results, overwritable(kernel), strict=True):
            for position in positions:
                self._may_alias |= {result, arguments[position]}
        self._entry = FunctionPrinter(
            {value: x.name for value, x in self._passed.items()}, self._spawn
        )
        self._functions: list[str] = []

    def print(self) -> Printed:
        entry = self._entry
        entry.ops(self._top.body)
        parameters = ["int64_t threads", *map(self._passed_parameter, self._passed)]
        parameters += entry.size_parameters
        source = "\n".join((*self._functions, _function(f"int {self._name}", parameters, entry)))
        added = {prim.name.replace("prim.", "loop.", 1) for prim in elementwise.ADDED}
        if added and any(op.name in added for op in low.walk(self._top)):
            source = _HEADERS + source
        reals = {type_of(op.operands[0]) for op in find(self._top, loop.matmul)}
        return Printed(self._name, source, list(self._passed.values()), list(entry.sizes), reals)

    def _spawn(self, op: LowOp) -> None:
        """Compilers honour `restrict` only on parameters, so a second function unpacks them."""
        name, entry = f"{self._name}_{len(self._functions)}", self._entry
        inside = list(low.walk(op))
        used = dict.fromkeys(x for inner in inside for x in inner.operands if x in entry.names)
        body = FunctionPrinter({x: entry.names[x] for x in used}, self._spawn, entry)
        thread = body.define(op.body.args[0])
        body.ops(op.body)
        parameters = [*map(self._parameter, used), *body.size_parameters]
        fields = [*(entry.names[x] for x in used), *body.sizes.values()]
        function = _function(f"NEST int {name}", [f"int64_t {thread}", *parameters], body)
        if (
            op.operands
            and op.args[0] == indices.of(op.operands[0])
            and is_one_thread(op.operands[0].owner)
        ):
            self._functions.append(function)
            entry.line(f"status |= {name}({', '.join(('0', *fields))});")
            return
        unpacked = "".join(f", given->{field}" for field in fields)
        members = "".join(f"{parameter}; " for parameter in parameters)
        self._functions.append(
            f"typedef struct {{ {members}}} {name}_given;\n"
            + function
            + f"static int {name}_share(int64_t thread, int64_t team, const void *all) {{\n"
            f"  const {name}_given *given = all;\n  return {name}(thread{unpacked});\n}}\n"
        )
        given, count = f"&({name}_given){{{', '.join(fields)}}}", entry.index(op.args[0])
        entry.line(f"status |= in_parallel({name}_share, {given}, {count}, threads);")

    def _passed_parameter(self, value: SSAValue) -> str:
        """A scalar operand arrives in 64 bits."""
        if isinstance(passed := self._passed[value], Buffer):
            return self._parameter(value)
        return f"{number_type(passed.dtype.is_floating_point)} {passed.name}"

    def _parameter(self, value: SSAValue) -> str:
        name = self._entry.names[value]
        if not isinstance(value.type, BufferType):
            return f"{type_of(value)} {name}"
        const = "const " if value in self._read_only else ""
        restrict = "" if value in self._may_alias else "restrict "
        return f"{const}{STORAGE_TYPES[loop.dtype_of(value)]} *{restrict}{name}"


def _function(head: str, parameters: Sequence[str], body: FunctionPrinter) -> str:
    lines = (
        f"{head}({', '.join(parameters)}) {{",
        "int status = 0;",
        *body.lines,
        "return status;",
    )
    return "\n  ".join(lines) + "\n}\n"
