"""Moves ops into a function or a region of their own, and back."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xdsl.dialects.builtin import (
    FusedLoc,
    IntegerAttr,
    LocationAttr,
    ModuleOp,
    NoneAttr,
    StringAttr,
    i64,
)
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue

from fulgurite.dialects import fusion, mem
from fulgurite.dialects.fusion.outlining import erase_unused_kernels
from fulgurite.dialects.torch import control, flow, scalars
from fulgurite.dialects.torch.autograd import copy_without_gradients
from fulgurite.ir import calls, foreign, functions
from fulgurite.ir.builder import CHECKPOINT, Builder
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.nodes import prepend_arguments
from fulgurite.ir.op import Op, location_of, module_of, producer
from fulgurite.ir.origins import listed_in, module_in
from fulgurite.ir.tags import own_attributes
from fulgurite.ir.types import without_grad
from fulgurite.ir.value import Value

# Marks the ops that `outline` moves into one function. That takes its name up to the first dot.
OUTLINE = "torch.outline"

# From a block without its terminator, what it takes and what it gives, to the op that runs it.
Wrap = Callable[[Block, Sequence[Value], Sequence[Value]], Op]


def is_known_everywhere(value: SSAValue) -> bool:
    """Static scalars and sizes are written again where they are needed, and never passed."""
    source = producer(value)
    return source is not None and source.operator in (scalars.constant, scalars.size)


def free_values(block: Block) -> list[SSAValue]:
    """What the ops of a block use from outside it."""
    operands = dict.fromkeys(operand for op in block.ops for operand in op.operands)
    return [
        x for x in operands if block is not (x.op.parent if isinstance(x, OpResult) else x.owner)
    ]


def isolate(block: Block, also: Sequence[SSAValue] = ()) -> list[SSAValue]:
    """Turn the block's free values, and `also`, into its first arguments. Returns those values."""
    passed: list[SSAValue] = []
    local: dict[SSAValue, SSAValue] = {}
    for value in dict.fromkeys((*free_values(block), *also)):
        if is_known_everywhere(value):
            assert isinstance(value, OpResult) and block.first_op is not None
            block.insert_op_before(value.op.clone(local), block.first_op)
        else:
            passed.append(value)
    local.update(zip(passed, prepend_arguments(block, passed), strict=True))
    for op in block.ops:
        if any(operand in local for operand in op.operands):
            op.operands = [local.get(operand, operand) for operand in op.operands]
    return passed


def move_out(first: Op, last: Op, wrap: Wrap) -> Op:
    """Replace the ops from `first` to `last` by the one op that `wrap` makes of them."""
    outer, end, block = first.parent, last.next_op, Block()
    assert outer is not None and end is not None
    for op in list(_span(first, last)):
        if not any(map(is_known_everywhere, op.results)):
            op.detach()
            block.add_op(op)
    leaving = {
        result: uses
        for op in block.ops
        for result in op.results
        if (uses := [use for use in result.uses if use.operation.parent is not block])
    }
    new = wrap(block, list(map(Value, isolate(block))), list(map(Value, leaving)))
    if not isinstance(new.location, FusedLoc):
        new.location = first.location
    outer.insert_op_before(new, end)
    for result, uses in zip(new.results, leaving.values(), strict=True):
        for use in uses:
            use.operation.operands[use.index] = result
    return new


def _span(first: Operation, last: Operation) -> Iterable[Operation]:
    while first is not last:
        yield first
        assert first.next_op is not None
        first = first.next_op
    yield last


def _take_marks(block: Block, name: str) -> dict[Attribute, list[Op]]:
    """The ops that bear each value of the attribute `name`, which they lose."""
    marked: defaultdict[Attribute, list[Op]] = defaultdict(list)
    for op in functions.ops_of(block):
        if (mark := op.attributes.pop(name, None)) is not None:
            marked[mark].append(op)
    return marked


def _computing(ops: Iterable[Op], block: Block) -> list[Op]:
    """Capture emits a view or a constant when it is first read, which may be far from its line."""
    return [op for op in ops if op.parent is block and op.operands and not op.operator.is_view]


def form_checkpoints(block: Block) -> None:
    """Gather the ops that are marked with each checkpoint's number into its region."""

    def wrap(body: Block, inputs: Sequence[Value], outputs: Sequence[Value]) -> Op:
        body.add_op(control.yield_.create([outputs], ()))
        op = control.checkpoint.create([inputs], [output.ssa.type for output in outputs])
        op.add_region(Region(body))
        return op

    for marked in _take_marks(block, CHECKPOINT).values():
        if ops := _computing(marked, block):
            move_out(ops[0], ops[-1], wrap)
    functions.erase_dead_ops(block)


def outline(module: ModuleOp, block: Block) -> None:
    """Make a call of each stretch of the block that is marked `torch.outline`."""
    for mark, marked in _take_marks(block, OUTLINE).items():
        if not isinstance(mark, StringAttr):
            raise InvalidIR(f"{OUTLINE} needs a name in quotes, got {mark}", location_of(marked[0]))
        if ops := [op for op in marked if op.parent is block]:
            _outline(module, ops, mark.data.partition(".")[0])
    functions.erase_dead_ops(block)


def _outline(module: ModuleOp, ops: Sequence[Op], name: str) -> None:
    def wrap(body: Block, inputs: Sequence[Value], outputs: Sequence[Value]) -> Op:
        body.add_op(ReturnOp(*(output.ssa for output in outputs)))
        # A checkpoint around the whole call stays outside, so that the layers' bodies are equal.
        marks = {op.attributes.get(CHECKPOINT) for op in _computing(functions.ops_of(body), body)}
        around = marks.pop() if len(marks) == 1 else None
        if around is not None:
            _take_marks(body, CHECKPOINT)
        form_checkpoints(body)
        shared = _equal_function(module, body)
        callee = shared or functions.add_function(module, name, body)
        types = [output.ssa.type for output in outputs]
        op = calls.call.create([calls.reference_to(callee), inputs], types)
        if around is not None:
            op.attributes[CHECKPOINT] = around
        if shared is not None:  # The call keeps where its own ops came from, for `inline`.
            op.location = FusedLoc(
                (ops[0].location, *(x.location for x in body.walk())), NoneAttr()
            )
            if any(module_in(x.location) for x in body.walk()):
                shared.location = FusedLoc((ops[0].location,), NoneAttr())
        return op

    move_out(ops[0], ops[-1], wrap)


def _equal_function(module: ModuleOp, body: Block) -> FuncOp | None:
    candidates = (func for func in functions.functions(module) if func.sym_name.data != "main")
    return next((f for f in candidates if f.body.block.is_structurally_equivalent(body)), None)


def inline(module: ModuleOp, keep: Callable[[Op], bool] = lambda call: False) -> None:
    """Replace each call by its callee's ops, and each checkpoint by its own, marked as such."""
    wanted = control.checkpoint, calls.call

    def to_inline(ops: Iterable[Op], is_in_region: bool = False) -> list[Op]:
        found: list[Op] = []
        for op in ops:
            if op.operator in wanted:
                # The region of a branch or a loop keeps the function that has been made of it.
                stays = not op.regions and (keep(op) or (is_in_region and calls.is_repeated(op)))
                found += [] if stays else [op]
            elif op.regions and flow.is_flow(op):
                found += to_inline((x for r in op.regions for x in functions.ops_of(r.block)), True)
        return found

    funcs = functions.all_functions(module)
    if not (waiting := to_inline(op for func in funcs for op in functions.body(func))[::-1]):
        return
    marks = (op.attributes.get(CHECKPOINT) for op in module.walk())
    taken = [mark.value.data for mark in marks if isinstance(mark, IntegerAttr)]
    numbers = (IntegerAttr(n, i64) for n in itertools.count(max(taken, default=-1) + 1))
    relocators = functools.cache(relocator)
    while waiting:
        mark = (op := waiting.pop()).attributes.get(CHECKPOINT)
        if op.operator is control.checkpoint:
            copies = splice(op, op.regions[0].block, mark or next(numbers))
        elif calls.REPEATED in (func := calls.callee(op, module)).attributes:
            relocators(func)(copies := splice(op, func.body.block, mark), op)
            renumbered = defaultdict[Attribute, Attribute](numbers.__next__)
            for copy in (copy for copy in copies if CHECKPOINT in copy.attributes):
                copy.attributes[CHECKPOINT] = renumbered[copy.attributes[CHECKPOINT]]
        else:
            copies = splice(op, func.body.block, mark)
        waiting += to_inline(copies)[::-1]
    erase_unused_functions(module)


def inline_layers(module: ModuleOp) -> None:
    """Undo `outline-repeats`, for a pass that has to see each layer by itself."""
    if calls.has_repeated(module):
        inline(module, keep=lambda call: calls.NO_INLINE in calls.callee(call).attributes)


def drop_grad(region: Region) -> Block:
    """Give it a block that has no `grad`, and no op that only steers gradients."""
    old = region.detach_block(0)
    region.add_block(new := Block(arg_types=map(without_grad, old.arg_types)))
    for before, after in zip(old.args, new.args, strict=True):
        after.name_hint = before.name_hint
    copy_without_gradients(old.ops, new, dict(zip(old.args, new.args, strict=True)))
    return new


def flat_copy(func: FuncOp) -> FuncOp:
    """A copy without calls, in a module of its own."""
    callees = calls.by_callee(calls.calls_in(func.body.block))
    copy, *others = copies = [x.clone() for x in (func, *callees)]
    module = ModuleOp(copies, dict(module_of(func).attributes))
    inline(module)
    for other in others:
        module.body.block.erase_op(other)
    return copy


def relocator(func: FuncOp) -> Callable[[Iterable[Op], Op], None]:
    """What gives copies of a repeated function's ops the places that they have for one call."""
    positions = {place: position for position, place in enumerate(listed_in(func.location))}
    known: dict[int, tuple[LocationAttr, int | None]] = {}  # Hashing a location is slow.

    def moved(place: LocationAttr, own: Sequence[LocationAttr]) -> LocationAttr:
        if id(place) not in known:
            known[id(place)] = place, positions.get(place)
        position = known[id(place)][1]
        return place if position is None or position >= len(own) else own[position]

    def relocate(copies: Iterable[Op], call: Op) -> None:
        own = listed_in(call.location)
        for copy in copies:
            for op in copy.walk():
                if isinstance(op, fusion.launch.op_class):
                    places = (moved(place, own) for place in fusion.places_of(op))
                    op.location = FusedLoc(tuple(places), NoneAttr())
                else:
                    op.location = moved(op.location, own)

    return relocate


def splice(op: Op, body: Block, checkpoint: Attribute | None) -> list[Op]:
    """Replace `op` by a copy of the block that it runs, and return the new ops."""
    assert op.parent is not None
    mapping: dict[SSAValue, SSAValue] = dict(zip(body.args, op.operands, strict=True))
    *copies, end = (inner.clone(mapping) for inner in body.ops)
    inner = [x for copy in (*copies, end) for x in copy.walk()]
    own: list[Any] = list(op.location.locations)[1:] if isinstance(op.location, FusedLoc) else []  # pyright: ignore
    for index, copy in enumerate(inner if own else ()):
        # A pass that has changed the function since has left only the call's place known.
        copy.location = own[index] if len(own) == len(inner) else op.location
    for copy in copies:
        copy.attributes |= {k: v for k, v in own_attributes(op) if k not in copy.attributes}
    if checkpoint is not None:
        for copy in copies:
            copy.attributes[CHECKPOINT] = checkpoint
    op.parent.insert_ops_before(copies, op)
    _settle_memory(op, body, copies)
    functions.replace_op(op, end.operands)
    end.erase()
    return [copy for copy in copies if isinstance(copy, Op) and copy.parent is not None]


def _settle_memory(call: Op, body: Block, copies: Sequence[Operation]) -> None:
    """A bufferized function frees, and may overwrite, what its caller may still hold."""
    counts = Counter(call.operands)
    given = {x for x in mem.given_up_by(call) if counts[x] == 1}
    held = {arg for arg, x in zip(body.args, call.operands, strict=True) if x not in given}
    for original, copy in zip(body.ops, copies, strict=False):
        if isinstance(copy, mem.free.op_class):
            pairs = zip(original.operands, copy.operands, strict=True)
            _free_only(copy, [x for inner, x in pairs if inner not in held])
        elif isinstance(copy, mem.reuse_if_unique.op_class) and original.operands[0] in held:
            with Builder.before(copy):
                buffer = mem.alloc.emit(copy.arguments[1:], copy.result_types)
            functions.replace_op(copy, buffer.results)
    if given and isinstance(after := call.next_op, Op):
        _free_only(after, [x for x in after.operands if x not in given])


def _free_only(free: Op, values: Sequence[SSAValue]) -> None:
    if len(values) < len(free.operands):
        with Builder.before(free):
            mem.free(*map(Value, values)) if values else None
        functions.replace_op(free, ())


def erase_unused_functions(module: ModuleOp) -> None:
    """Without a @main, every function counts as used."""
    by_name = {func.sym_name.data: func for func in functions.all_functions(module)}
    waiting = ["main"] if "main" in by_name else list(by_name)
    others = (op for op in module.ops if not isinstance(op, Op | FuncOp))
    waiting += (name for op in others for name in foreign.symbols_named(op))
    while waiting:
        if func := by_name.pop(waiting.pop(), None):
            waiting += foreign.symbols_named(func)
    for func in by_name.values():
        module.body.block.erase_op(func)
    erase_unused_kernels(module)
