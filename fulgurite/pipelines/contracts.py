"""Holds passes to what they require and establish."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.analysis.costs import paths_to
from fulgurite.ir.binding import module_paths
from fulgurite.ir.contracts import Property
from fulgurite.ir.errors import PassFailed, suggest
from fulgurite.ir.op import location_of
from fulgurite.ir.origins import module_in
from fulgurite.ir.paths import is_inside, patterns_asked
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


@contextmanager
def paths_checked(name: str, module: ModuleOp) -> Iterator[None]:
    """Warn if a pass asks for a module that the model lacks. A pass for many models may do so."""
    with patterns_asked() as asked:
        yield
    if not (missed := [pattern for pattern, is_found in asked.items() if not is_found]):
        return
    stated = {module_in(op.location) for op in module.walk()}
    known = sorted({*module_paths(), *(above for path in stated for above in paths_to(path))})
    for pattern in missed:
        if not any(is_inside(path, pattern) for path in known):
            hint = _hint(pattern, [path for path in known if path])
            message = f"pass '{name}' asks for the module {pattern!r}, but there is none; {hint}"
            warnings.warn(message, stacklevel=1)


def _hint(pattern: str, paths: Sequence[str]) -> str:
    if not paths:
        return "no op states a module, which in text needs format_module(..., locations=True)"
    if longer := [path for path in paths if is_inside(path, f"*.{pattern}")]:
        return f"a path starts at the model, so write {longer[0]!r} or '*.{pattern}'"
    tops = ", ".join(path for path in paths if "." not in path)
    return suggest(pattern, paths, f"the model has {tops}")
