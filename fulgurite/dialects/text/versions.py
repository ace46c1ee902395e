"""The versions of the text, and the steps that bring an older module up to date."""

import re
from collections.abc import Callable, Iterator

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue

from fulgurite.dialects.text import retired
from fulgurite.dialects.torch import autograd
from fulgurite.dialects.torch.saving import is_snapshot
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import InvalidIR, Location
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value

# It stands only in text: a module in memory is always of the current version.
ATTRIBUTE = "torch.version"
_STATED = re.compile(r'^(?!\s*//).*?[{,]\s*"?torch\.version"?\s*=\s*([\w."]{1,20})', re.MULTILINE)


def _share_what_is_saved(module: ModuleOp) -> None:
    """Backward used to read any of the caller's tensors directly, unless through a snapshot."""
    for node in (op for op in functions.bodies(module) if op.operator is autograd.attach):
        backward = autograd.callee(node, module)
        attributes = functions.argument_attributes(backward)
        for value, stated in zip(node.argument("saved"), attributes, strict=False):
            if (call := producer(value)) and call.operator is autograd.call and value.is_tensor:
                source = functions.returned(autograd.callee(call, module))[value.ssa.index]
                root = functions.storage_root(source)
                is_result = any(user.name == "torch.result" for user in _viewers(root))
                if (is_result or not producer(root)) and not is_snapshot(source):
                    stated[functions.SHARED] = UnitAttr()
        functions.set_argument_attributes(backward, attributes)


def _viewers(value: SSAValue) -> Iterator[Operation]:
    for user in functions.users(value):
        yield user
        if isinstance(user, Op) and user.operator.is_view:
            yield from (viewer for view in user.results for viewer in _viewers(view))


def _tape_every_argument(module: ModuleOp) -> None:
    """A tape used to keep only the arguments that its function reads."""
    for tape in [op for op in functions.bodies(module) if op.operator is autograd.tape]:
        reference, given = autograd.callee(tape, module), tape.parent.args  # pyright: ignore
        if [x for x in given if x in tape.operands] == list(tape.operands) != list(given):
            for x in (x for x in given if x not in tape.operands):
                reference.body.block.insert_arg(x.type, x.index)
            reference.update_function_type()
            with Builder.before(tape):
                whole = autograd.tape(tape.literals[0], list(map(Value, given)))
            functions.replace_op(tape, [whole.ssa])


# Each version, with the steps that lead from it to the next. The first stated no version.
_STEPS: dict[str, tuple[Callable[[ModuleOp], None], ...]] = {
    "0.1": (_share_what_is_saved, _tape_every_argument),
    "0.2": (retired.expand,),
    "0.3": (),
    "0.4": (),
}
FIRST, *_, CURRENT = _STEPS


def version_of(text: str, start: Location) -> str:
    """Read before parsing, since a later release may print ops that this one does not know."""
    stated = _STATED.search(text)
    if (version := stated[1].strip('"') if stated else FIRST) not in _STEPS:
        raise InvalidIR(
            f"this release reads versions {FIRST} to {CURRENT} of the text, not {version}; "
            "if a later release wrote the file, upgrade Fulgurite",
            start,
        )
    return version


def upgrade(module: ModuleOp, version: str) -> None:
    """Text written by hand seldom states a version, so a step leaves current IR as it is."""
    module.attributes.pop(ATTRIBUTE, None)
    for steps in list(_STEPS.values())[list(_STEPS).index(version) :]:
        for step in steps:
            step(module)
