"""The rules that every module keeps, before and after each pass. Verifying changes nothing."""

import graphlib
import re
from collections.abc import Sequence
from typing import Any

from xdsl.dialects import builtin
from xdsl.dialects.builtin import DictionaryAttr, FloatAttr, IntegerAttr, ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from fulgurite.ir import calls, definitions, foreign, functions, layouts, sizes
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.nodes import listed, state_of
from fulgurite.ir.op import Op, is_foreign
from fulgurite.ir.op_verifier import OpVerifier, require_types, verifier
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import (
    ScalarType,
    is_static,
)

_FUNCTION_NAME = re.compile(r"[\w.]+", re.ASCII)


def verify(module: ModuleOp, *, thorough: bool = False) -> Sequence[Size]:
    """Raise `InvalidIR` at the first broken rule.

    `thorough` is for a module that comes from text or from a user's pass. It runs PyTorch's
    slow shape function for each ATen op, which is otherwise held to the rules for `grad` alone.
    Returns the conditions on symbols that those functions asked for, and the module lacks.
    """
    return Verifier(foreign.unwrapped(module)).run(thorough=thorough)


class Verifier(OpVerifier):
    """Run after each pass, it checks how functions are put together, and what has changed."""

    def __init__(self, module: ModuleOp) -> None:
        super().__init__(module)
        self._calls: list[tuple[FuncOp, Op]] = []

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
                    self._verify_symbol(symbol)
            for func in by_name.values():
                # Our passes leave a reference alone, and it is verified if it is ever compiled.
                if thorough or functions.REFERENCE not in func.attributes:
                    self._verify_block(func, func.body.block, set())
            self._verify_no_recursion()
            if main := by_name.get("main"):
                self._verify_symbols(main)
        return self._trial.assumptions[len(self._assumptions) :]

    def _verify_shape_env(self) -> None:
        hints: Any = self._module.attributes.get("torch.hints", DictionaryAttr({}))
        require(isinstance(hints, DictionaryAttr), "torch.hints is written {s0 = 8, k0 = 0.5}")
        for name, hint in hints.data.items():
            kind = FloatAttr if sizes.is_float(sizes.symbol(name).name) else IntegerAttr
            fits = isinstance(hint, kind) and (name[0] != "s" or self._shape_env[name] >= 2)
            wanted = "a float" if kind is FloatAttr else "an integer"
            wanted += " of at least 2" * (name[0] == "s")
            require(fits, f"the hint for {name} must be {wanted}, got {hint}")
        for name in ("assumptions", "guards"):
            conditions = getattr(self._shape_env, name)
            require(
                isinstance(conditions, tuple) and all(map(sizes.is_symbolic, conditions)),
                f"torch.{name} is a list of conditions on symbols, such as [ge(s0, 8)]",
            )

    def _functions_by_name(self) -> dict[str, FuncOp]:
        require(len(self._module.body.blocks) == 1, "a module needs exactly one block")
        by_name: dict[str, FuncOp] = {}
        for func in self._module.ops:
            self._op = func
            if isinstance(func, Op) and func.operator.is_symbol:
                continue
            is_foreign_symbol = is_foreign(func) and func.get_attr_or_prop("sym_name") is not None
            if is_foreign_symbol and not isinstance(func, FuncOp | ModuleOp) and not func.results:
                continue
            if not isinstance(func, FuncOp):
                raise InvalidIR(
                    f"a module holds only functions; put {foreign.name_of(func)} in func.func @main"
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
        stated = func.function_type
        require_types(f"@{name} takes", block.arg_types, stated.inputs.data)
        require_types(f"@{name} returns", block.last_op.operand_types, stated.outputs.data)
        if self._passed_whole.get(func) == (state := (name, block.args, func.arg_attrs)):
            return
        self._verify_arguments(block)
        for type in block.arg_types if name == "main" else ():
            if isinstance(type, builtin.TensorType):
                raise InvalidIR(
                    f'{type} is not a torch type, such as !torch.tensor<[4], f32, "cpu">'
                )
        for arg, attributes in zip(func.args, functions.argument_attributes(func), strict=True):
            self._verify_strides(arg, layouts.stated(attributes.get(layouts.STRIDES)))
            if (symbol := attributes.get(functions.SYMBOL)) is not None:
                self._verify_binding(arg, symbol)
        self._passed_whole[func] = state

    def _verify_binding(self, arg: SSAValue, symbol: Attribute) -> None:
        name = symbol.data if isinstance(symbol, StringAttr) else str(symbol)
        is_float = sizes.is_float(sizes.symbol(name).name)
        if not isinstance(arg.type, ScalarType) or arg.type.dtype.is_floating_point != is_float:
            kind = "a float" if is_float else "an integer"
            raise InvalidIR(f"{name} needs {kind} scalar to give it a value, got {arg.type}")

    def _verify_arguments(self, block: Block) -> None:
        for type in block.arg_types:
            self._verify_type(type)
            if is_static(type):
                raise InvalidIR("a static scalar cannot be an argument: use torch.constant")

    def _verify_symbol(self, symbol: Operation) -> None:
        """The ops inside of one of ours, such as a kernel, depend on nothing outside of it."""
        state = state_of(symbol) if isinstance(symbol, Op) else None
        if isinstance(symbol, Op) and self._passed_whole.get(symbol) == state:
            self._op = symbol
            self._verify_op(symbol)
        else:
            self._verify_nested(symbol, symbol, set())
            self._passed_whole[symbol] = state

    def _verify_block(self, owner: Operation, block: Block, defined: set[SSAValue]) -> None:
        """`defined` holds the values around the block that it may use."""
        defined.update(block.args)
        for op in listed(block):
            if not (self._is_settled(op) and defined.issuperset(op.operands)):
                self._verify_nested(owner, op, defined)
            defined.update(op.results)
        if block.parent_op() is not owner or is_foreign(owner):
            defined.difference_update(block.args, *(op.results for op in block.ops))

    def _verify_nested(self, owner: Operation, op: Operation, defined: set[SSAValue]) -> None:
        """An op and its regions. `owner` is the function or other symbol that holds it."""
        self._op = op
        if not defined.issuperset(op.operands):
            raise InvalidIR(f"{foreign.name_of(op)} uses a value that is not defined before it")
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
            self._verify_foreign(owner, op, defined)

    def _verify_foreign(self, owner: Operation, op: Operation, defined: set[SSAValue]) -> None:
        name, parent = foreign.name_of(op), op.parent_op()
        is_nested = parent is not None and is_foreign(parent) and not isinstance(parent, FuncOp)
        if isinstance(op, FuncOp | ModuleOp) or (op.successors and not is_nested):
            raise InvalidIR(f"{name} cannot stand inside a function")
        if any(map(is_static, op.result_types)):
            raise InvalidIR(f"only torch.constant makes a static scalar, not {name}")
        for type in op.result_types:
            self._verify_type(type)
        for region in op.regions:
            # Which of several blocks comes first at run time is for their dialect to say.
            blocks = region.blocks if len(region.blocks) > 1 else ()
            values = [x for b in blocks for x in (*b.args, *(y for i in b.ops for y in i.results))]
            for block in region.blocks:
                self._op, others = op, {x for x in values if not block.is_ancestor(x.owner)}
                self._verify_arguments(block)
                self._verify_block(owner, block, defined | others if others else defined)
        self._op = op
        try:
            op.verify(verify_nested_ops=not is_nested)
        except Exception as error:  # Another dialect's verifier may raise anything.
            raise InvalidIR(f"{name} does not verify: {str(error).strip()}") from error
        foreign.operator_of(op).verify(op)
        self._shape_env.unproved.clear()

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

    def _verify_symbols(self, main: FuncOp) -> None:
        self._op = main
        bound = functions.symbol_sources(main).keys() if self._symbols else set[str]()
        if any(sizes.depends_on_data(sizes.symbol(name)) for name in self._symbols):
            bound |= definitions.defined_symbols(main)
        if self._symbols - bound and (
            unbound := sorted(functions.symbols_of(self._module) - bound)
        ):
            if sizes.depends_on_data(sizes.symbol(unbound[0])):
                raise InvalidIR(f"no torch.define gives a value to the symbol {unbound[0]}")
            raise InvalidIR(
                f"no argument of @main gives a value to the symbol {unbound[0]}; use it as a size "
                f'of an argument, or mark a scalar argument {{torch.symbol = "{unbound[0]}"}}'
            )


@verifier(calls.call)
def _(call: Op, module: ModuleOp) -> None:
    callee = calls.callee(call, module)
    signature, name = callee.function_type, callee.sym_name.data
    require_types(f"@{name} takes", signature.inputs.data, call.operand_types)
    require_types(f"@{name} returns", signature.outputs.data, call.result_types)
