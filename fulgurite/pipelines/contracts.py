"""Holds passes to what they require and establish."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.ir.contracts import Property
from fulgurite.ir.errors import PassFailed
from fulgurite.ir.op import location_of
from fulgurite.ir.remarks import matches_of, remarks_of
from fulgurite.pipelines.registry import find_pass


def check_required(step: ModulePass, module: ModuleOp) -> None:
    """`requires` names passes in the order in which they have to run."""
    required: str | Sequence[str] = getattr(step, "requires", ())
    names = [required] if isinstance(required, str) else required
    for index, name in enumerate(names):
        wanted: Property | None = getattr(find_pass(name), "establishes", None)
        if wanted is None:
            raise PassFailed(f"the pass '{name}' cannot be required, since it establishes nothing")
        if (op := wanted.counterexample(module)) is not None:
            missing = " and ".join(f"'{later}'" for later in names[index:])
            message = f"run {missing} first: this pass needs that {wanted.claim}"
            raise PassFailed(f"{message}, but found {op.name}", location_of(op))


def check_established(step: ModulePass, module: ModuleOp) -> None:
    promised: Property | None = getattr(step, "establishes", None)
    if promised is not None and (op := promised.counterexample(module)) is not None:
        message = f"the pass promises that {promised.claim}, but left {op.name}"
        raise PassFailed(message, location_of(op))


def check_matched(step: ModulePass, module: ModuleOp) -> None:
    if getattr(step, "must_match", False) and not any(x.places for x in matches_of(module)[-1:]):
        said = (remark for remark in remarks_of(module) if remark.by == step.name)
        lines = dict.fromkeys(f"\n  {x.place or ''}: {x.op} {x.message}" for x in said)
        raise PassFailed(f"the pass must match, but matched nothing{''.join(list(lines)[:3])}")
