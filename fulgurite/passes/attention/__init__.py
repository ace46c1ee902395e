"""Gives attention back what tracing hid from it: that it is causal, and that heads share keys."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from fulgurite import torch_internals as internals
from fulgurite.capture.attention import CHOSEN_ATTENTION
from fulgurite.capture.recorder import Recorder
from fulgurite.dialects.torch.aten import aten, view
from fulgurite.dialects.torch.random import keeps_eager_rng
from fulgurite.ir import functions, layouts
from fulgurite.ir.builder import Builder, current_builder
from fulgurite.ir.literals import literal_key
from fulgurite.ir.op import Effect, Op, producer
from fulgurite.ir.remarks import remark
from fulgurite.ir.rewrite import apply_patterns, replace
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.passes.attention.masks import Mask, classify
from fulgurite.passes.attention.unfused import LAST_OPS, Attention, attention_ending_in
from fulgurite.passes.decompose import Decompose

_KERNELS = tuple(
    aten(f"_scaled_dot_product_{name}")
    for name in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
)
# A mask that takes more ops than this is not worth a proof.
_MAX_OPS = 120
# What each mask is, and the ops of each simpler call, since the layers of a model repeat them.
Known = dict[Hashable, Any]


@dataclass(frozen=True)
class RecoverAttention(ModulePass):
    """Replace a mask that is provably causal by `is_causal`, and repeated keys by `enable_gqa`.

    A mask that provably hides nothing is dropped, also where it had ruled out every fused kernel.
    PyTorch then chooses its fastest kernel anew. Run it before `autodiff`.
    """

    name = "recover-attention"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if CHOSEN_ATTENTION in op.attributes:
            return  # PyTorch might choose a kernel that the model has ruled out.
        recoverer = _Recoverer(ctx)
        patterns: dict[Any, Any] = dict.fromkeys(_KERNELS, (recoverer.in_kernel,))
        patterns.update(dict.fromkeys(LAST_OPS, (recoverer.in_expansion,)))
        apply_patterns(op, patterns)


class _Recoverer:
    def __init__(self, ctx: Context) -> None:
        self._ctx, self._known = ctx, Known()
        # A proof is slow, and PyTorch's own choice is final. So no op is looked at twice.
        self._seen: set[Op] = set()

    def in_kernel(self, op: Op, *arguments: Any) -> Any:
        if op in self._seen or any(y.first_use is not None for y in op.results[1:]):
            return None
        value = _recover(self._ctx, op, self._known)
        self._note(op, value, "has lost its mask or its repeated keys")
        return value and [value, *[None] * len(op.results[1:])]

    def in_expansion(self, op: Op, *arguments: Any) -> Value | None:
        if op in self._seen or not (found := attention_ending_in(op)):
            return None
        value = _recover_kernel(self._ctx, found, self._known)
        self._note(op, value, "is one kernel again, since its mask hides nothing")
        if value is not None and found.ops[1].operator is aten("native_dropout"):
            # A random op would not count as dead.
            replace(found.ops[1], [found.ops[0].values[0], None])
        return value

    def _note(self, op: Op, value: Value | None, message: str) -> None:
        self._seen.add(op)
        if value is not None:
            remark(op, f"this attention {message}")
            kernel = producer(value)
            while kernel is not None and kernel.operator not in _KERNELS:
                kernel = producer(kernel.operands[0])
            self._seen.update([kernel] if kernel else [])


def _recover(ctx: Context, op: Op, known: Known) -> Value | None:
    named = dict(zip(op.operator.positions, op.arguments, strict=True))
    q, k, v = op.arguments[:3]
    mask = named.get("attn_mask", named.get("attn_bias"))
    # PyTorch asks the device which of its kernels it can run.
    if not torch.get_device_module(q.device).is_available():
        return None
    kind = Mask.HIDES_NOTHING if mask is None else _classify(ctx, _spread(mask, q, k), known)
    if kind is Mask.UNKNOWN and named["is_causal"]:
        return None
    options = {key: named[key] for key in ("dropout_p", "scale")}
    options["is_causal"] = named["is_causal"] or kind is Mask.CAUSAL
    if any(isinstance(value, Value) for value in options.values()):
        return None
    if options["scale"] is not None and options["scale"] <= 0:
        # A causal kernel scales the hidden scores too, which turns -inf into NaN or inf.
        return None
    shared = _unrepeated(k), _unrepeated(v)
    is_grouped = shared[0] and shared[1] and shared[0].shape[1] == shared[1].shape[1]
    result, stated = op.values[0], layouts.operand_strides(op)
    strides = [
        given or layouts.dense_strides(x.shape) for given, x in zip(stated, (q, k, v), strict=False)
    ]
    if is_grouped:
        order = layouts.order_of(q.shape, strides[0], current_builder().facts)
        fewer = [strides[0], *(layouts.dense_strides(x.shape, order) for x in shared if x)]
        operands = [q, *shared]
        if mask is not None and kind is Mask.UNKNOWN:
            operands.append(mask)
            fewer.append(stated[3] or layouts.dense_strides(mask.shape))
        if value := _dispatch_again(result, operands, fewer, options | {"enable_gqa": True}, known):
            return value
    if mask is None or kind is Mask.UNKNOWN:
        return None
    return _dispatch_again(result, [q, k, v], strides, options, known)


def _recover_kernel(ctx: Context, found: Attention, known: Known) -> Value | None:
    """While they are traced, Hugging Face models pass a mask where they would pass none."""
    q, k, v, mask, dropout_p, scale, ops = found
    if not torch.get_device_module(q.device).is_available():
        return None
    if _classify(ctx, _spread(mask, q, k), known) is not Mask.HIDES_NOTHING:
        return None
    strides = [layouts.dense_strides(x.shape, _likely_order(x)) for x in (q, k, v)]
    options = {"dropout_p": dropout_p, "scale": scale}
    return _dispatch_again(ops[-1].values[0], [q, k, v], strides, options, known)


def _likely_order(x: Value) -> layouts.Order:
    """Heads are usually split off the last dimension, and then moved ahead of the positions."""
    op = producer(x)
    is_moved = op is not None and op.operator in (aten("transpose.int"), aten("permute"))
    return (0, 2, 1, 3) if is_moved else (0, 1, 2, 3)


def _spread(mask: Value, q: Value, k: Value) -> Value:
    """With a row for each query and a column for each key: one row for all is never causal."""
    shape = (*mask.shape[:-2], q.shape[-2], k.shape[-2])
    return aten("expand").emit([mask, shape, False], [mask.type.replace(shape=shape)]).values[0]


def _classify(ctx: Context, mask: Value, known: Known) -> Mask:
    """Decomposes a copy of the ops that make the mask, so that the proof needs only `prim`."""
    shape_env, allowed = current_builder().facts, itertools.repeat(True, _MAX_OPS)
    # The ops that make it, each after its operands, and the values that are taken as unknown.
    parts, numbers, key = list[Op | SSAValue](), dict[SSAValue, int](), list[Hashable]()

    def visit(value: SSAValue) -> int:
        if value not in numbers:
            op = producer(value)
            if op and op.effect is Effect.NONE and not Value(value).grad and next(allowed, False):
                operands = tuple(map(visit, op.operands))
                key.append((op.operator, op.properties["args"], operands, op.result_types))
                parts.append(op)
                numbers.update((y, len(numbers)) for y in op.results)
            else:
                key.append(value.type)
                parts.append(value)
                numbers[value] = len(numbers)
        return numbers[value]

    if (whole := (visit(mask.ssa), *key)) not in known:  # Every layer has the same mask.
        block, mapping = Block(), dict[SSAValue, SSAValue]()
        for part in parts:
            if isinstance(part, Op):
                block.add_op(part.clone(mapping))
            else:
                mapping[part] = block.insert_arg(part.type, len(block.args))
        block.add_op(ReturnOp(mapping[mask.ssa]))
        scratch = ModuleOp([], shape_env.module.attributes)
        func = functions.add_function(scratch, "mask", block)
        Decompose().apply(ctx, scratch)
        known[whole] = classify(Value(functions.returned(func)[0]))
        if known[whole] is not Mask.UNKNOWN:
            for condition in ShapeEnv(scratch).assumptions:
                shape_env.assume(condition)
    return known[whole]


def _unrepeated(x: Value) -> Value | None:
    """The keys or values that `x` holds with each head repeated."""
    op = producer(x) if x.ssa.has_one_use() else None
    while op is not None and op.operator in (aten("view"), aten("clone")):
        op = producer(op.operands[0]) if op.operands[0].has_one_use() else None
    if op is None or op.operator is not aten("expand") or op.arguments[0].ndim != 5:
        return None
    source = op.arguments[0]
    batch, heads, repeats, *rest = op.values[0].shape
    fits = source.shape == (batch, heads, 1, *rest) and x.shape == (batch, heads * repeats, *rest)
    return view(source, (batch, heads, *rest)) if fits and repeats != 1 else None


def _dispatch_again(
    old: Value,
    operands: list[Any],
    strides: list[layouts.Strides],
    options: dict[str, Any],
    known: Known,
) -> Value | None:
    """For `old`, what PyTorch makes of the simpler call, if that is one kernel again."""
    outer, types = current_builder(), [x.type for x in operands]
    if options["dropout_p"] and keeps_eager_rng(outer.module):
        return None  # Another kernel would drop other elements.
    if (key := (*types, *strides, literal_key(list(options.items())))) not in known:
        known[key] = block = Block(arg_types=types)
        recorder = Recorder(Builder(outer.module, block), tracks_grad=True, sees_user_code=False)
        with internals.autograd_available(), recorder.recording():
            fakes: list[Any] = list(map(recorder.bind, map(Value, block.args), strides))
            result = recorder.read(F.scaled_dot_product_attention(*fakes, **options))
        block.add_op(ReturnOp(result.ssa))
    block = known[key]
    is_kernel = any(new.operator in _KERNELS for new in functions.ops_of(block))
    if not is_kernel or functions.terminator(block).operands[0].type != old.type:
        return None
    return Value(
        *outer.inline(block, {a: x.ssa for a, x in zip(block.args, operands, strict=True)})
    )
