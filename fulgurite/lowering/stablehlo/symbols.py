"""Where an exported function gets its symbols from, and fixing them to numbers."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue

from fulgurite.dialects.torch import scalars
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import Diagnostic, suggest
from fulgurite.ir.op import module_of
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType


def scalar_symbols(func: FuncOp) -> dict[SSAValue, str]:
    """The scalar arguments that give a symbol its value."""
    stated = (
        attributes.get(functions.SYMBOL) for attributes in functions.argument_attributes(func)
    )
    pairs = zip(func.args, stated, strict=False)
    return {argument: name.data for argument, name in pairs if isinstance(name, StringAttr)}


def symbol_sources(
    values: Iterable[SSAValue], scalars: Mapping[SSAValue, str]
) -> dict[str, tuple[SSAValue, int | None]]:
    """For each symbol, a value that has it, and in which dimension unless that is a scalar."""
    sources: dict[str, tuple[SSAValue, int | None]] = {}
    for value in values:
        if value in scalars:
            sources.setdefault(scalars[value], (value, None))
        for dim, size in enumerate(value.type.shape if isinstance(value.type, TensorType) else ()):
            if sizes.is_symbolic(size) and size.is_Symbol:
                sources.setdefault(size.name, (value, dim))
    return sources


def mentioned_symbols(block: Block) -> set[str]:
    return set().union(*map(functions.symbols_of, block.ops))


def drop_scalar_arguments(main: FuncOp, fixed: Mapping[str, Any]) -> list[int]:
    """Ops get a symbol from `torch.size`, and a scalar argument stays only if no tensor has that.

    Gives the former positions of the arguments that stay.
    """
    block, module = main.body.block, module_of(main)
    named, stated = scalar_symbols(main), functions.argument_attributes(main)
    with Builder(module, block.first_op or block):
        for argument, name in named.items():
            if argument.first_use is not None:
                argument.replace_all_uses_with(scalars.size(sizes.symbol(name)).ssa)
    mentioned = set().union(*(mentioned_symbols(f.body.block) for f in functions.functions(module)))
    only_in_strides = sizes.symbols_in(functions.argument_strides(main)) - mentioned
    dropped = {*fixed, *symbol_sources(main.args, {}), *only_in_strides}
    kept = [x.index for x in main.args if named.get(x) not in dropped]
    for argument in [x for x in main.args if named.get(x) in dropped]:
        block.erase_arg(argument)
    main.update_function_type()
    functions.set_argument_attributes(main, [stated[index] for index in kept])
    return kept


def substitute(size: Any, fixed: Mapping[str, Any]) -> Any:
    if not sizes.symbols_in(size) & fixed.keys():
        return size
    if size.is_Symbol:
        return fixed[size.name]
    parts = [substitute(part, fixed) for part in size.args]
    if size.is_Function:
        return sizes.call(size.func.__name__, *parts)
    return sizes.normalize(size.func(*parts))


def check_fixed(module: ModuleOp, fixed: Mapping[str, Any]) -> None:
    known = functions.symbol_sources(functions.lookup(module, "main"))
    for name, value in fixed.items():
        if name not in known:
            hint = suggest(name, known) if known else "it has none"
            raise Diagnostic(f"the module has no symbol {name}; {hint}")
        kinds = (int, float) if name.startswith("k") else (int,)
        if type(value) not in kinds or (name.startswith("s") and value < 2):
            wanted = {"s": "a whole number of at least 2", "n": "a whole number", "k": "a float"}
            raise Diagnostic(f"{name} must be {wanted[name[0]]}, got {value!r}")


def substitute_assumptions(module: ModuleOp, fixed: Mapping[str, Any]) -> None:
    """Also assume the guards, since no Dynamo will stand in front of the export."""
    for stated in (*ShapeEnv(module).guards, *ShapeEnv(module).assumptions):
        if not sizes.is_symbolic(condition := substitute(stated, fixed)) and not condition:
            raise Diagnostic(f"these sizes break the assumption {sizes.format_size(stated)}")
        ShapeEnv(module).assume(condition)


def assumptions(module: ModuleOp, free: Collection[str]) -> list[Size]:
    """What has to hold of the `free` symbols. Any other has been fixed, or is a stride."""
    ranges = [sizes.call("ge", sizes.symbol(name), 2) for name in free if name.startswith("s")]
    stated = (x for x in ShapeEnv(module).assumptions if sizes.symbols_in(x) <= set(free))
    return list(dict.fromkeys((*ranges, *stated)))
