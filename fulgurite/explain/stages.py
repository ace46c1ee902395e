"""The IR after each pass, derived again from what was captured."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.dialects import fusion
from fulgurite.explain.changes import Change, Line, changes, text_of
from fulgurite.ir import functions
from fulgurite.pipelines import name_of, run_pipeline

# The unchanged lines that stay in sight on each side of a change.
_CONTEXT = 3


class Stretch(NamedTuple):
    is_folded: bool
    changes: Sequence[Change]


class Listing(NamedTuple):
    """One function after one pass."""

    function: str
    added: int
    removed: int
    stretches: Sequence[Stretch]


class Stage(NamedTuple):
    title: str
    ops: int
    # The functions that the pass changed, made or removed, and the names of the others.
    listings: Sequence[Listing]
    unchanged: Sequence[str]

    @property
    def added(self) -> int:
        return sum(listing.added for listing in self.listings)

    @property
    def removed(self) -> int:
        return sum(listing.removed for listing in self.listings)


def stages_of(module: ModuleOp, passes: Sequence[ModulePass]) -> list[Stage]:
    """The module as it is, and then after each pass. Rewrites it in place."""
    before = _texts(module)
    whole = [
        Listing(name, 0, 0, [Stretch(False, [Change("same", line) for line in lines])])
        for name, lines in before.items()
    ]
    stages = [Stage("capture", len(functions.bodies(module)), whole, ())]

    def record(applied: ModulePass) -> None:
        nonlocal before
        after = _texts(module)
        listings = [
            _listing(name, before.get(name, ()), after.get(name, ())) for name in after | before
        ]
        changed = [listing for listing in listings if listing.added or listing.removed]
        unchanged = [
            listing.function for listing in listings if not (listing.added or listing.removed)
        ]
        stages.append(Stage(name_of(applied), len(functions.bodies(module)), changed, unchanged))
        before = after

    run_pipeline(module, passes, record)
    return stages


def _texts(module: ModuleOp) -> dict[str, list[Line]]:
    texts = {func.sym_name.data: text_of(func) for func in functions.all_functions(module)}
    return texts | {kernel.name: text_of(kernel.op) for kernel in fusion.kernels(module)}


def _listing(name: str, old: Sequence[Line], new: Sequence[Line]) -> Listing:
    found = changes(old, new)
    stretches: list[Stretch] = []
    for is_same, group in itertools.groupby(found, lambda change: change.kind == "same"):
        run = list(group)
        if is_same and len(run) > 3 * _CONTEXT:
            parts = run[:_CONTEXT], run[_CONTEXT:-_CONTEXT], run[-_CONTEXT:]
            stretches += map(Stretch, (False, True, False), parts)
        else:
            stretches.append(Stretch(False, run))
    counts = Counter(change.kind for change in found)
    return Listing(name, counts["added"], counts["removed"], stretches)
