"""Converts a function whose ops all have a translation."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from fulgurite.dialects.torch import flow
from fulgurite.ir import functions
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import Op, argument_for
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import ScalarType, TensorType, is_static
from fulgurite.lowering.stablehlo import dialect
from fulgurite.lowering.stablehlo.convention import Function
from fulgurite.lowering.stablehlo.emitter import Emitter, Tensor
from fulgurite.lowering.stablehlo.flow import translate_flow
from fulgurite.lowering.stablehlo.refusals import refuse
from fulgurite.lowering.stablehlo.symbols import symbol_sources
from fulgurite.lowering.stablehlo.translations import scalars, translation_of
from fulgurite.runtime.functions import flatten


def _shape_and_dtype(value: SSAValue) -> tuple[Any, torch.dtype]:
    type: Any = value.type
    return type.shape if isinstance(type, TensorType) else (), type.dtype


def convert(function: Function, signature: dict[str, Any]) -> FuncOp:
    source = function.block
    block = Block(arg_types=[dialect.tensor_type(*_shape_and_dtype(x)) for x in source.args])
    values: dict[SSAValue, Tensor] = {}
    for old, new, port in zip(source.args, block.args, function.inputs, strict=True):
        is_scalar = isinstance(old.type, ScalarType)
        values[old] = Tensor(new, *_shape_and_dtype(old), is_scalar=is_scalar)
        new.name_hint = functions.ssa_name(
            port.name if port.is_given else f"{port.role}{port.name}"
        )
    symbols = symbol_sources(source.args, function.scalars)

    def evaluate(hlo: Emitter, size: Size) -> Tensor:
        if not size.is_Symbol:
            return scalars.evaluate(hlo, size)
        if size.name not in symbols:
            raise Unsupported(f"no argument gives {size.name} its value")
        argument, dim = symbols[size.name]
        if dim is None:
            return values[argument]
        found = hlo.op(
            "get_dimension_size", [values[argument]], (), dtype=torch.int32, dimension=dim
        )
        return hlo.convert(found, torch.int64)

    returned = _convert_block(Emitter(block, evaluate), source, [values[x] for x in source.args])
    block.add_op(ReturnOp(*(y.ssa for y in returned)))
    for op in reversed(list(block.ops)):
        if op.results and not any(y.first_use for y in op.results):
            block.erase_op(op)
    inputs, outputs = (ArrayAttr(map(_stated, side)) for side in signature.values())
    types = block.arg_types, functions.terminator(block).operand_types
    return FuncOp(function.name, types, Region(block), arg_attrs=inputs, res_attrs=outputs)


def _convert_block(hlo: Emitter, source: Block, arguments: Sequence[Tensor]) -> list[Tensor]:
    values: dict[SSAValue, Tensor] = dict(zip(source.args, arguments, strict=True))
    for op in functions.ops_of(source):
        hlo.location = op.location
        try:
            values.update(_translate(hlo, op, values))
        except Unsupported as error:
            raise refuse([(op, str(error))]) from error
    return [values[y] for y in functions.terminator(source).operands]


def _translate(hlo: Emitter, op: Op, values: dict[SSAValue, Tensor]) -> dict[SSAValue, Tensor]:
    if flow.is_flow(op):
        made = translate_flow(hlo, op, [values[x] for x in op.operands], _convert_block)
    else:
        rule, types = translation_of(op), op.result_types
        assert rule is not None, f"{op.name} was not legalized"
        arguments = op.substitute(lambda x: argument_for(x) if is_static(x.type) else values[x])
        made = flatten(rule(hlo, types[0] if len(types) == 1 else types, *arguments))
    # Equal sizes may be written differently, and from here on they are as the op states them.
    return {
        result: attrs.evolve(
            value, shape=_shape_and_dtype(result)[0], is_scalar=isinstance(result.type, ScalarType)
        )
        for result, value in zip(op.results, made, strict=True)
        if result.first_use
    }


def _stated(described: dict[str, Any]) -> DictionaryAttr:
    """The type of an argument or result already has its dtype, and its shape if that is static."""
    stated = {
        key: described[key] for key in ("role", "name", "symbol", "example") if key in described
    }
    if any(isinstance(size, str) for size in described["shape"]):
        stated["shape"] = f"[{', '.join(map(str, described['shape']))}]"
    return DictionaryAttr(
        {f"fulgurite.{key}": StringAttr(str(value)) for key, value in stated.items()}
    )
