"""The rules that every module keeps, before and after each pass. Verifying changes nothing."""

import graphlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from xdsl.dialects.builtin import DictionaryAttr, FloatAttr, IntegerAttr, ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from fulgurite.ir import calls, functions, layouts, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import InvalidIR, Unsupported, require
from fulgurite.ir.literals import OPERAND, LiteralAttr
from fulgurite.ir.op import Op, location_of
from fulgurite.ir.operator import Operator
from fulgurite.ir.proofs import is_polynomial
from fulgurite.ir.registry import is_registered_type
from fulgurite.ir.shape_env import Prover, ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import (
    ScalarType,
    TensorType,
    has_grad,
    is_extent,
    is_static,
    without_grad,
)
from fulgurite.runtime.functions import flatten

Check = Callable[[Op, ModuleOp], None]
_CHECKS: dict[str, Check] = {}
_FUNCTION_NAME = re.compile(r"[\w.]+", re.ASCII)
# Bounds the expression that a chain of `torch.scalar` ops stands for, and so its value.
MAX_SCALAR_STEPS = 10_000
# What a rule raises on an argument of the wrong kind, such as a number in place of a list.
MISFITS = (TypeError, AttributeError, LookupError, ValueError, ArithmeticError, RecursionError)


def verifier(operator: Operator) -> Callable[[Check], Check]:
    """Register what must hold for an operator's ops, beyond its type rule."""
    return lambda check: _CHECKS.setdefault(operator.name, check)


def verify(module: ModuleOp, *, thorough: bool = False) -> Sequence[Size]:
    """Raise `InvalidIR` at the first broken rule.

    `thorough` is for a module that comes from text or from a user's pass. It runs PyTorch's
    slow shape function for each ATen op, which is otherwise held to the rules for `grad` alone.
    Returns the conditions on symbols that those functions asked for, and the module lacks.
    """
    return Verifier(module).run(thorough=thorough)


def verify_op(op: Op) -> None:
    """The rules for one op, thoroughly."""
    module = op.get_toplevel_object()
    Verifier(module if isinstance(module, ModuleOp) else ModuleOp([])).run_on(op)


def format_types(types: Sequence[Attribute]) -> str:
    return ", ".join(map(str, types)) or "nothing"


def type_mismatch(
    actual: Sequence[Attribute], wanted: Sequence[Attribute], shape_env: ShapeEnv
) -> str | None:
    """How types differ, if in more than how equal sizes are written."""
    return None if _agree(actual, wanted, shape_env.equal) else _difference(actual, wanted)


def _difference(actual: Sequence[Attribute], wanted: Sequence[Attribute]) -> str:
    difference = f"{format_types(actual)}, not {format_types(wanted)}"
    if list(map(without_grad, actual)) != list(map(without_grad, wanted)):
        return difference
    return f"{difference}; `grad` follows from the operands, and only aten.detach drops it"


def _agree(
    actual: Sequence[Attribute], wanted: Sequence[Attribute], equal: Callable[[Size, Size], bool]
) -> bool:
    if tuple(actual) == tuple(wanted):
        return True

    def is_same(a: Attribute, b: Attribute) -> bool:
        if a == b or not (isinstance(a, TensorType) and isinstance(b, TensorType)):
            return a == b
        is_alike = len(a.shape) == len(b.shape) and a.replace(shape=b.shape) == b
        return is_alike and all(map(equal, a.shape, b.shape))

    return len(actual) == len(wanted) and all(map(is_same, actual, wanted))


def _reads_grad(op: Operation) -> bool:
    return any(has_grad(type) for inner in op.walk() for type in inner.operand_types)


class Verifier:
    """Run again, it spares the type rule of each op that is as it was."""

    def __init__(self, module: ModuleOp) -> None:
        self._module, self._thorough, self._shape_env = module, True, Prover(module)
        # The op being verified, which an error points to.
        self._op: Operation = module
        self._seen_types: set[Attribute] = set()
        self._scalar_steps: dict[SSAValue, int] = {}
        self._calls: list[tuple[FuncOp, Op]] = []
        # Each op that has passed, with all that its type rule and its strides were checked on.
        self._passed: dict[Operation, tuple[object, ...]] = {}
        self._hints: Attribute | None = None
        self._assumptions: Sequence[Size] = ()
        # At least the symbols that the module mentions, and the attributes that they came from.
        self._symbols: set[str] = set()
        self._scanned: set[Attribute] = set()

    def run(self, *, thorough: bool) -> Sequence[Size]:
        self._thorough, self._op, self._calls = thorough, self._module, []
        with self._proving():
            self._verify_shape_env()
            self._forget_if_less_is_known()
            by_name = self._functions_by_name()
            for func in by_name.values():
                self._verify_signature(func)
            for symbol in self._module.ops:
                if not isinstance(symbol, FuncOp):
                    self._verify_nested(symbol, symbol, set())
            for func in by_name.values():
                self._verify_block(func, func.body.block, set())
            self._verify_no_recursion()
            if main := by_name.get("main"):
                self._verify_symbols(main)
        return self._trial.assumptions[len(self._assumptions) :]

    def run_on(self, op: Op) -> None:
        self._op = op
        with self._proving():
            self._verify_op(op)

    @contextmanager
    def _proving(self) -> Iterator[None]:
        builder = Builder(self._module, Block())
        builder.facts = self._shape_env
        # PyTorch's shape functions cannot but guard, so they get a module of their own to change.
        self._trial = ShapeEnv(ModuleOp([], dict(self._module.attributes)))
        try:
            with builder:
                yield
        except InvalidIR as error:
            if self._shape_env.unproved:
                condition = sizes.format_size(self._shape_env.unproved[-1])
                error.message += f"; if {condition} always holds, add it to torch.assumptions"
            raise error.at(location_of(self._op)) from None
        except (Unsupported, *MISFITS) as error:
            if not self._thorough:
                raise
            message = f"{self._op.name} cannot take what it is given: {error}"
            raise InvalidIR(message, location_of(self._op)) from error

    def _forget_if_less_is_known(self) -> None:
        hints, assumptions = self._module.attributes.get("torch.hints"), self._shape_env.assumptions
        if hints != self._hints or not set(self._assumptions) <= set(assumptions):
            self._passed.clear()
            self._seen_types.clear()
        self._hints, self._assumptions = hints, assumptions

    def _verify_shape_env(self) -> None:
        hints: Any = self._module.attributes.get("torch.hints", DictionaryAttr({}))
        require(isinstance(hints, DictionaryAttr), "torch.hints is written {s0 = 8, k0 = 0.5}")
        for name, hint in hints.data.items():
            kind = FloatAttr if sizes.symbol(name).name.startswith("k") else IntegerAttr
            fits = isinstance(hint, kind) and (name[0] != "s" or self._shape_env[name] >= 2)
            wanted = {"s": "an integer of at least 2", "n": "an integer", "k": "a float"}[name[0]]
            require(fits, f"the hint for {name} must be {wanted}, got {hint}")
        assumptions = self._shape_env.assumptions
        require(
            isinstance(assumptions, tuple) and all(map(sizes.is_symbolic, assumptions)),
            "torch.assumptions is a list of conditions on symbols, such as [ge(s0, 8)]",
        )

    def _functions_by_name(self) -> dict[str, FuncOp]:
        require(len(self._module.body.blocks) == 1, "a module needs exactly one block")
        by_name: dict[str, FuncOp] = {}
        for func in self._module.ops:
            self._op = func
            if isinstance(func, Op) and func.operator.is_symbol:
                continue
            if not isinstance(func, FuncOp):
                raise InvalidIR(
                    f"a module holds only functions; put {func.name} in func.func @main"
                )
            name = func.sym_name.data
            require(_FUNCTION_NAME.fullmatch(name), f"{name!r} is no name for a function")
            require(name not in by_name, f"@{name} is defined twice")
            require(len(func.body.blocks) == 1, f"@{name} needs exactly one block")
            by_name[name] = func
        return by_name

    def _verify_signature(self, func: FuncOp) -> None:
        self._op, name, block = func, func.sym_name.data, func.body.block
        if not isinstance(block.last_op, ReturnOp):
            raise InvalidIR(f"@{name} must end in func.return")
        for what, stated, actual in (
            ("takes", func.function_type.inputs.data, block.arg_types),
            ("returns", func.function_type.outputs.data, block.last_op.operand_types),
        ):
            if tuple(stated) != tuple(actual):
                found = f"{format_types(actual)}, not {format_types(stated)}"
                raise InvalidIR(f"@{name} {what} {found}")
        self._verify_arguments(block)
        for arg, attributes in zip(func.args, functions.argument_attributes(func), strict=True):
            self._verify_strides(arg, layouts.stated(attributes.get(layouts.STRIDES)))
            if (symbol := attributes.get(functions.SYMBOL)) is not None:
                self._verify_binding(arg, symbol)

    def _verify_binding(self, arg: SSAValue, symbol: Attribute) -> None:
        name = symbol.data if isinstance(symbol, StringAttr) else str(symbol)
        is_float = sizes.symbol(name).name.startswith("k")
        if not isinstance(arg.type, ScalarType) or arg.type.dtype.is_floating_point != is_float:
            kind = "a float" if is_float else "an integer"
            raise InvalidIR(f"{name} needs {kind} scalar to give it a value, got {arg.type}")

    def _verify_arguments(self, block: Block) -> None:
        for type in block.arg_types:
            self._verify_type(type)
            if is_static(type):
                raise InvalidIR("a static scalar cannot be an argument: use torch.constant")

    def _verify_type(self, type: Attribute) -> None:
        if type in self._seen_types:
            return
        self._seen_types.add(type)
        self._scan([type])
        if not is_registered_type(type):
            raise InvalidIR(f'{type} is not a torch type, such as !torch.tensor<[4], f32, "cpu">')
        for size in type.shape if isinstance(type, TensorType) else ():
            self._verify_extent("size", size)

    def _verify_extent(self, what: str, size: Any) -> None:
        if not is_extent(example := self._shape_env.hint(size)):
            got = f"{sizes.format_size(size)} = " if sizes.is_symbolic(size) else ""
            raise InvalidIR(f"a {what} is a whole number of at least 0, got {got}{example!r}")

    def _verify_block(self, owner: Operation, block: Block, defined: set[SSAValue]) -> None:
        """`defined` holds the values around the block that it may use."""
        defined.update(block.args)
        for op in block.ops:
            self._verify_nested(owner, op, defined)
            defined.update(op.results)
        if block.parent_op() is not owner:
            defined.difference_update(block.args, *(op.results for op in block.ops))

    def _verify_nested(self, owner: Operation, op: Operation, defined: set[SSAValue]) -> None:
        """An op and its regions. `owner` is the function or other symbol that holds it."""
        self._op = op
        if not defined.issuperset(op.operands):
            raise InvalidIR(f"{op.name} uses a value that is not defined before it")
        if isinstance(op, Op):
            if op.operator is calls.call and isinstance(owner, FuncOp):
                self._calls.append((owner, op))
            self._verify_op(op)
            for region in op.regions:
                self._op, around = op, set[SSAValue]() if op.operator.isolated else defined
                self._verify_arguments(region.block)
                self._verify_block(owner, region.block, around)
        elif isinstance(op, ReturnOp):
            require(op.next_op is None, "func.return must be the last op of its block")
            require(isinstance(op.parent_op(), FuncOp), "func.return can end only a function")
        else:
            self._verify_foreign(op, defined)

    def _verify_foreign(self, op: Operation, defined: set[SSAValue]) -> None:
        if isinstance(op, FuncOp | ModuleOp) or op.successors:
            raise InvalidIR(f"{op.name} cannot stand inside a function")
        outside = (x for inner in op.walk() for x in inner.operands if not op.is_ancestor(x.owner))
        require(
            defined.issuperset(outside), f"{op.name} uses a value that is not defined before it"
        )
        if any(map(is_static, op.result_types)):
            raise InvalidIR(f"only torch.constant makes a static scalar, not {op.name}")
        for type in op.result_types:
            if is_registered_type(type):
                self._verify_type(type)
        try:
            op.verify()
        except VerifyException as error:
            raise InvalidIR(f"{op.name} does not verify: {error}") from None

    def _verify_op(self, op: Op) -> None:
        if op.operator.is_terminator and op.next_op is not None:
            raise InvalidIR(f"{op.name} must be the last op of its block")
        # A value never changes its type, and an attribute never changes at all.
        state = (*op.operands, None, *op.results, *op.properties.items(), *op.attributes.items())
        is_new = (before := self._passed.get(op)) != state or bool(op.regions)
        if is_new:
            if before and any(isinstance(y.type, ScalarType) for y in op.results):
                self._passed.clear()  # Type rules read through a scalar to what defines it.
            self._verify_form(op)
        if check := _CHECKS.get(op.name):  # These may look beyond the op.
            check(op, self._module)
        if is_new:
            self._verify_types(op, grad_is_checked=check is not None)
            self._passed[op] = state
        if self._shape_env.unproved:
            self._shape_env.unproved.clear()

    def _verify_form(self, op: Op) -> None:
        operator = op.operator
        if self._thorough:
            literals = layouts.stated(op.properties.get("args"))
            is_whole = isinstance(literals, tuple) and len(literals) == len(operator.parameters)
            if not is_whole or len(op.properties) != 1 or op.successors:
                raise InvalidIR(f"{op.name} needs `args`, with an entry for each of its parameters")
            if (slots := sum(x is OPERAND for x in flatten(literals))) != len(op.operands):
                raise InvalidIR(f"{op.name} has {len(op.operands)} operands for {slots} places")
        if any(is_static(y.type) for y in op.results) and op.name != "torch.constant":
            raise InvalidIR(f"only torch.constant makes a static scalar, not {op.name}")
        if (op.regions or operator.regions) and (
            [len(region.blocks) for region in op.regions] != [1] * operator.regions
        ):
            raise InvalidIR(f"{op.name} needs exactly one block in each of its regions")
        if self._thorough:
            self._verify_results(op)

    def _verify_types(self, op: Op, grad_is_checked: bool) -> None:
        operator, types = op.operator, op.result_types
        if not grad_is_checked and any(map(has_grad, types)) and not _reads_grad(op):
            raise InvalidIR(
                f"{op.name} has a result with grad, but no operand has grad; remove `grad` from "
                f"{format_types(types)}"
            )
        if operator.infers_slowly and self._thorough:
            self._verify_by_shape_function(op)
        elif operator.infer is not None and not operator.infers_slowly:
            inferred = operator.result_types(op.arguments)
            if difference := type_mismatch(inferred, types, self._shape_env):
                raise InvalidIR(f"{op.name} gives {difference}")
        if op.attributes:
            self._verify_layouts(op.operands, layouts.operand_strides(op))
            self._verify_layouts(op.results, layouts.result_strides(op))
        self._scan((*types, *op.properties.values(), *op.attributes.values()))

    def _verify_by_shape_function(self, op: Op) -> None:
        """PyTorch knows more about `floordiv` and the like than we can prove, and asks about
        ranges that only choose a layout. But two polynomials that it equates need a proof."""
        known = len(self._trial.assumptions)
        with Builder(self._trial.module, Block()):
            inferred = op.operator.result_types(op.arguments)
        for condition in self._trial.assumptions[known:]:
            sides = condition.args if condition.func.__name__ == "eq" else ()
            if sides and all(x.free_symbols and is_polynomial(x) for x in sides):
                require(self._shape_env.equal(*sides), f"{op.name} needs sizes that are equal")

        def equal(a: Size, b: Size) -> bool:
            is_provable = is_polynomial(a) and is_polynomial(b)
            return (self._shape_env if is_provable else self._trial).equal(a, b)

        if not _agree(inferred, op.result_types, equal):
            raise InvalidIR(f"{op.name} gives {_difference(inferred, op.result_types)}")

    def _scan(self, attributes: Iterable[Attribute]) -> None:
        for found in attributes:
            if isinstance(found, TensorType | LiteralAttr) and found not in self._scanned:
                self._scanned.add(found)
                stated = found.shape if isinstance(found, TensorType) else found.data.value
                self._symbols |= sizes.symbols_in(stated)

    def _verify_no_recursion(self) -> None:
        callees: dict[FuncOp, list[FuncOp]] = {}
        for caller, call in self._calls:
            callees.setdefault(caller, []).append(calls.callee(call))
        try:
            graphlib.TopologicalSorter(callees).prepare()
        except graphlib.CycleError as error:
            cycle: list[FuncOp] = error.args[1][::-1]
            self._op = next(c for f, c in self._calls if [f, calls.callee(c)] == cycle[:2])
            chain = " calls ".join(f"@{func.sym_name.data}" for func in cycle)
            raise InvalidIR(f"a function cannot be recursive, but {chain}") from None

    def _verify_layouts(self, values: Sequence[SSAValue], stated: object) -> None:
        if not isinstance(stated, tuple | list) or len(values) != len(stated):
            raise InvalidIR(f"{self._op.name} needs one list of strides a value")
        for value, strides in zip(values, stated, strict=True):
            self._verify_strides(value, strides)

    def _verify_results(self, op: Op) -> None:
        for result in op.results:
            if isinstance(result.type, TensorType):
                self._verify_type(result.type)
            elif isinstance(result.type, ScalarType):
                steps = 1 + sum(self._scalar_steps.get(x, 0) for x in op.operands)
                self._scalar_steps[result] = steps
                if steps > MAX_SCALAR_STEPS:
                    raise InvalidIR(f"a scalar stands for at most {MAX_SCALAR_STEPS} steps")

    def _verify_strides(self, value: SSAValue, strides: object) -> None:
        if strides is None:
            return
        rank = len(value.type.shape) if isinstance(value.type, TensorType) else None
        if not isinstance(strides, tuple) or len(strides) != rank:
            raise InvalidIR(f"the strides {strides} do not fit {value.type}")
        for stride in strides:
            self._verify_extent("stride", stride)

    def _verify_symbols(self, main: FuncOp) -> None:
        self._op = main
        bound = functions.symbol_sources(main).keys()
        if self._symbols - bound and (
            unbound := sorted(functions.symbols_of(self._module) - bound)
        ):
            raise InvalidIR(
                f"no argument of @main gives a value to the symbol {unbound[0]}; use it as a size "
                f'of an argument, or mark a scalar argument {{torch.symbol = "{unbound[0]}"}}'
            )


@verifier(calls.call)
def _(call: Op, module: ModuleOp) -> None:
    callee = calls.callee(call, module)
    signature, name = callee.function_type, callee.sym_name.data
    for verb, stated, given in (
        ("takes", signature.inputs.data, call.operand_types),
        ("returns", signature.outputs.data, call.result_types),
    ):
        if tuple(stated) != tuple(given):
            raise InvalidIR(f"@{name} {verb} {format_types(stated)}, not {format_types(given)}")
