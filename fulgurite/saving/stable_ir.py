"""A module in the stable dialects alone, and the way from there back to kernels and buffers.

A kernel keeps its `prim` ops and its strides. Its loops, and all that is said about memory, are
derived anew on loading: the verifier cannot prove that text of those stays within its buffers.
"""

import itertools
import warnings
from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from fulgurite import passes, targets
from fulgurite.analysis.tiles import is_tiled
from fulgurite.dialects import fusion
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.prim import elementwise
from fulgurite.dialects.text import format_module, parse_module
from fulgurite.dialects.torch import autograd, boundary
from fulgurite.dialects.torch.outlining import erase_unused_functions
from fulgurite.ir import foreign, functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import Diagnostic, InvalidIR
from fulgurite.ir.op import Op, location_of
from fulgurite.passes.memory.bufferize import unbufferize
from fulgurite.pipelines import keeps_values, name_of, run_pipeline

_STRUCTURE = ("builtin.module", "func.func", "func.call", "func.return", "module", "return")
# The header of a safetensors file has at most 100 MB, and escapes some characters.
_MAX_CHARACTERS = 80 << 20


def _why_refused(name: str) -> str | None:
    dialect, *rest = name.split(".")
    if dialect == "torch" and len(rest) > 2 and rest[0] != "aten":
        return f"{name} is a custom op, whose code a file does not hold"
    if dialect in ("torch", "prim", "fusion") or name in _STRUCTURE:
        is_added = any(added.name == name for added in elementwise.ADDED)
        return f"{name} is defined by code that a file does not hold" if is_added else None
    return f"a file holds only ops of torch, prim and fusion, and {name} is none"


def _refusal(ops: Iterable[Operation]) -> Diagnostic | None:
    for op in ops:
        is_alias = isinstance(op, Op) and op.operator is boundary.alias
        name = f"torch.{op.literals[1]}" if is_alias else foreign.name_of(op)  # pyright: ignore
        if why := _why_refused(name):
            return Diagnostic(f"{why}; replace it by a pass", location_of(op))
    return None


def text_of(module: ModuleOp, pipeline: Sequence[ModulePass]) -> str:
    """It changes the module."""
    unbufferize(module := foreign.unwrapped(module))
    suspect = _changes_after_lowering(pipeline)
    for kernel in fusion.kernels(module):
        if suspect and not _follows_from_its_ops(kernel):
            raise Diagnostic(f"the pass '{suspect}' changes lowered kernels, which are not stored")
        _unlower(kernel)
    for op in fusion.fused_ops(module):
        op.attributes.pop(fusion.OVERWRITES, None)
    references = [x for x in functions.all_functions(module) if functions.REFERENCE in x.attributes]
    if _refusal(op for func in references for op in func.walk()):
        _drop_tapes(module)
    if refusal := _refusal(module.walk()):
        raise refusal
    if len(text := format_module(module)) > _MAX_CHARACTERS:
        raise Diagnostic(
            f"its IR has over {_MAX_CHARACTERS >> 20} MiB of text; in place of a large constant(), "
            "give the model a buffer"
        )
    parse(text, "<saved IR>")  # Better to learn now of anything that would not load.
    return text


def _changes_after_lowering(pipeline: Sequence[ModulePass]) -> str | None:
    lowering = ("lower", passes.OutlineKernels.name)
    later = itertools.dropwhile(lambda step: not name_of(step).startswith(lowering), pipeline)
    return next((name_of(step) for step in later if not keeps_values(step)), None)


def _follows_from_its_ops(kernel: Kernel) -> bool:
    if kernel.implementation is None or kernel.target is None:
        return True
    _unlower(again := kernel.copy())
    steps = targets.remaining_passes(again)
    targets.run_passes(again, steps[: len(steps) - len(targets.remaining_passes(kernel))])
    return again.op.regions[1].is_structurally_equivalent(kernel.op.regions[1])


def _unlower(kernel: Kernel) -> None:
    kernel.op.attributes.pop(fusion.STAGE, None)
    if (implementation := kernel.op.regions[1].block.first_op) is not None:
        kernel.op.regions[1].block.erase_op(implementation)


def _drop_tapes(module: ModuleOp) -> None:
    """Only second derivatives need them, and those then raise.

    A user's gradient rule is part of the compiled backward, but in `@reference` it is code.
    """
    first = autograd.attach.positions["tape"]
    defaults = [parameter.default for parameter in autograd.attach.parameters[first:]]
    for op in [op for op in functions.bodies(module) if op.operator is autograd.attach]:
        with Builder.before(op):
            plain = autograd.attach.emit([*op.arguments[:first], *defaults], op.result_types)
        functions.replace_op(op, plain.results)
    for op in [op for op in functions.bodies(module) if op.operator is autograd.tape]:
        op.detach()
        op.erase()
    erase_unused_functions(module)


def parse(text: str, name: str) -> ModuleOp:
    module = parse_module(text, name, refuse=_why_refused)
    for op in module.walk():
        for key in op.attributes:
            if key.startswith("mem.") or key in (fusion.STAGE, fusion.OVERWRITES):
                raise InvalidIR(f"a file cannot state {key}", location_of(op))
    for kernel in fusion.kernels(module):
        if kernel.op.regions[1].block.first_op is not None:
            raise InvalidIR("a file cannot hold a lowered kernel", location_of(kernel.op))
    return module


def lower_again(module: ModuleOp) -> None:
    for op in functions.bodies(module):
        if not fusion.is_fused(op) and not _is_usable(fusion.target_of(op)):
            op.attributes.pop(fusion.TARGET, None)
    for kernel in (kernels := fusion.kernels(module)):
        if kernel.target is not None and not _is_usable(kernel.target):
            _retarget(kernel)
        targets.run_passes(kernel, targets.remaining_passes(kernel))
    run_pipeline(module, [passes.Reuse(), passes.Bufferize()] if kernels else ())


def _is_usable(name: str | None) -> bool:
    try:
        return name is not None and targets.target(name).missing() is None
    except ValueError:  # It is not installed.
        return False


def _retarget(kernel: Kernel) -> None:
    body = kernel.body
    target = targets.choose("auto", kernel.device, tiles=is_tiled(body), ops=body.ops)
    why = target if isinstance(target, str) else targets.refusal(target, body)
    if isinstance(target, str) or why:
        del kernel.op.attributes[fusion.TARGET]
        warnings.warn(f"a kernel of the loaded program runs through ATen: {why}", stacklevel=1)
    else:
        kernel.op.attributes[fusion.TARGET] = StringAttr(target.name)
