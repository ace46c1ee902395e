"""The functions of a module, and what their arguments state."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, StringAttr, UnitAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from fulgurite.ir import layouts, sizes
from fulgurite.ir.binding import BUFFER as BUFFER
from fulgurite.ir.binding import PARAMETER as PARAMETER
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.layouts import Strides
from fulgurite.ir.nodes import listed
from fulgurite.ir.op import Effect, Op, is_foreign
from fulgurite.ir.types import TensorType

# On a scalar argument of @main: the symbol that it gives its value to.
SYMBOL = "torch.symbol"
# On an argument of @main: the name that it has in the model's `state_dict`. Any other is an input.
# On a tensor argument of a forward function: backward may hold it, as eager does.
SAVED = "torch.saved"
# On an argument of a backward function: it is the caller's own tensor, as it is in eager.
SHARED = "torch.shared"
# On a function that only a tape runs. Passes leave it as it was captured.
REFERENCE = "torch.reference"

_FIRST_USE = attrgetter("first_use")


def all_functions(module: ModuleOp) -> list[FuncOp]:
    return [op for op in listed(module.body.block) if type(op) is FuncOp]


def functions(module: ModuleOp) -> list[FuncOp]:
    """The functions that a pass should rewrite."""
    return [func for func in all_functions(module) if REFERENCE not in func.attributes]


def lookup(module: ModuleOp, name: str) -> FuncOp:
    func = module.regions[0].block.first_op
    while func is not None:
        if type(func) is FuncOp and func.properties["sym_name"].data == name:  # pyright: ignore
            return func
        func = func.next_op
    message = f"the module has no function @{name}"
    if name == "main":
        message += ", which is where running and autodiff start; name the entry so"
    raise InvalidIR(message)


def body(func: FuncOp) -> list[Op]:
    """The ops of a function, without its return."""
    return ops_of(func.body.block)


def bodies(module: ModuleOp) -> list[Op]:
    """The ops of all the functions that a pass should rewrite, in order."""
    return [op for func in functions(module) for op in _nested_ops(func.body.block)]


def blocks(func: FuncOp) -> list[Block]:
    """The block of a function, and those inside it that are no kernel's, such as a checkpoint's."""
    return blocks_in(func.body.block)


def blocks_in(block: Block) -> list[Block]:
    holding = (op for op in _nested_ops(block) if op.regions)
    return [block, *(inner for op in holding for inner in _program_blocks(op))]


def _nested_ops(block: Block) -> Iterator[Op]:
    for op in ops_of(block):
        yield op
        if op.regions:
            for inner in _program_blocks(op):
                yield from _nested_ops(inner)


def _program_blocks(op: Op) -> list[Block]:
    # What runs only once is left to ATen.
    is_compiled = op.name.startswith("torch.") and op.name != "torch.derive"
    return [region.block for region in op.regions if is_compiled]


def ops_of(block: Block) -> list[Op]:
    return [op for op in listed(block) if isinstance(op, Op) and not op.operator.is_terminator]


def walk(block: Block) -> Iterator[Operation]:
    """The ops of a block, each followed by those in its regions. A foreign op is not entered."""
    for op in listed(block):
        yield op
        if op.regions and isinstance(op, Op):
            for region in op.regions:
                yield from walk(region.block)


def foreign_op(module: ModuleOp) -> Operation | None:
    ops = (op for func in all_functions(module) for op in walk(func.body.block))
    return next(filter(is_foreign, ops), None)


def terminator(block: Block) -> Operation:
    assert block.last_op is not None
    return block.last_op


def returned(func: FuncOp) -> Sequence[SSAValue]:
    return tuple(terminator(func.body.block).operands)


def add_function(module: ModuleOp, name: str, block: Block, *, reference: bool = False) -> FuncOp:
    """Wrap a block that ends in a return, under `name` or the next free name like it."""
    taken = {func.sym_name.data for func in all_functions(module)}
    names = (f"{name}{number or ''}" for number in range(len(taken) + 1))
    signature = block.arg_types, terminator(block).operand_types
    func = FuncOp(next(name for name in names if name not in taken), signature, Region(block))
    if reference:
        func.attributes[REFERENCE] = UnitAttr()
    module.body.block.add_op(func)
    return func


def move_to_front(func: FuncOp) -> None:
    block = func.parent
    assert block is not None and block.first_op is not None
    if block.first_op is not func:
        func.detach()
        block.insert_op_before(func, block.first_op)


def set_block(func: FuncOp, block: Block) -> None:
    func.body.erase_block(0, safe_erase=False)
    func.body.add_block(block)
    func.update_function_type()


def replace_main(module: ModuleOp, new: Block | FuncOp) -> FuncOp:
    old = lookup(module, "main")
    module.body.block.erase_op(old, safe_erase=False)
    if isinstance(new, Block):
        new = add_function(module, "main", new)
    new.sym_name = old.sym_name
    move_to_front(new)
    return new


def set_returned(func: FuncOp, values: Iterable[SSAValue]) -> None:
    block = func.body.block
    block.erase_op(terminator(block))
    block.add_op(ReturnOp(*values))
    func.update_function_type()


def argument_attributes(func: FuncOp) -> list[dict[str, Attribute]]:
    if func.arg_attrs is None:
        return [{} for _ in func.args]
    return [dict(attributes.data) for attributes in func.arg_attrs]


def set_argument_attributes(func: FuncOp, attributes: Sequence[Mapping[str, Attribute]]) -> None:
    func.arg_attrs = ArrayAttr(map(DictionaryAttr, attributes)) if any(attributes) else None


def ssa_name(weight: str) -> str:
    """From `layers.0.weight` to `layers_0_weight`."""
    text = re.sub(r"[^A-Za-z0-9]+", "_", weight).strip("_")
    return text if text[:1].isalpha() else f"m{text}"


def unsaved_arguments(forward: FuncOp) -> set[SSAValue]:
    """The tensor arguments that eager's backward would not hold, so the caller may overwrite."""
    stated = zip(forward.args, argument_attributes(forward), strict=True)
    return {
        x for x, attributes in stated if isinstance(x.type, TensorType) and SAVED not in attributes
    }


def argument_strides(func: FuncOp) -> list[Strides | None]:
    """The strides of each tensor argument; contiguous unless stated."""
    return [
        layouts.stated(attributes.get(layouts.STRIDES)) or layouts.dense_strides(arg.type.shape)
        if isinstance(arg.type, TensorType)
        else None
        for arg, attributes in zip(func.args, argument_attributes(func), strict=True)
    ]


class SymbolSource(NamedTuple):
    """The argument of @main that gives a symbol its value, and what to read of it."""

    position: int
    # "value", "size" or "stride".
    read: str
    dim: int = 0


def symbol_sources(main: FuncOp) -> dict[str, SymbolSource]:
    sources: dict[str, SymbolSource] = {}
    for index, attributes in enumerate(argument_attributes(main)):
        if isinstance(name := attributes.get(SYMBOL), StringAttr):
            sources.setdefault(name.data, SymbolSource(index, "value"))
    for index, (arg, strides) in enumerate(zip(main.args, argument_strides(main), strict=True)):
        if isinstance(arg.type, TensorType):
            for read, extents in (("size", arg.type.shape), ("stride", strides or ())):
                for dim, extent in enumerate(extents):
                    if sizes.is_symbolic(extent) and extent.is_Symbol:
                        sources.setdefault(extent.name, SymbolSource(index, read, dim))
    return sources


def symbols_of(op: Operation) -> set[str]:
    """The symbols that an op and its regions mention."""
    found: list[object] = []
    for inner in op.walk():
        types = (*inner.operand_types, *inner.result_types)
        found += [type.shape for type in types if isinstance(type, TensorType)]
        found += map(layouts.stated, (*inner.properties.values(), *inner.attributes.values()))
    return sizes.symbols_in(found)


def users(value: SSAValue) -> Iterator[Operation]:
    """The ops that read a value, which one that frees it does not."""
    return (use.operation for use in value.uses if use.operation.name != "mem.free")


def storage_root(value: SSAValue) -> SSAValue:
    """The value whose memory `value` may share: itself, unless it is a view."""
    while isinstance(op := value.owner, Op) and op.operator.is_view:
        value = op.operands[0]
    return value


def replace_op(op: Operation, values: Sequence[SSAValue]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    assert op.parent is not None
    op.parent.erase_op(op)


def erase_dead_ops(*blocks: Block) -> None:
    """Each block may use the values of those before it."""
    for block in reversed(blocks):
        for op in reversed(ops_of(block)):
            if not any(map(_FIRST_USE, op.results)) and op.effect is Effect.NONE:
                block.erase_op(op)


def ancestors(value: SSAValue) -> set[Op]:
    """The ops that a value follows from."""
    found, waiting = set[Op](), [value]
    while waiting:
        if isinstance(op := waiting.pop().owner, Op) and op not in found:
            found.add(op)
            waiting += op.operands
    return found
