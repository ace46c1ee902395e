"""Converts a tiled region, such as attention, to the code of GPU programs.

A program owns a strip of one matrix of scores, and visits the strip's tiles in order. One launch
has strips of rows, for the results that keep the rows. Another computes the scores again,
transposed, for those that keep the columns. So no two programs add to one element, and equal inputs
give equal bits.
"""

from fulgurite.analysis.masks import masks_of
from fulgurite.analysis.tiles import Kept, Sink, tiling_of
from fulgurite.dialects import loop
from fulgurite.dialects.fusion import Kernel
from fulgurite.lowering.triton.scores.launch import Launch
from fulgurite.lowering.triton.scores.skipping import TileLists, failing
from fulgurite.lowering.triton.scores.strips import choose_strips
from fulgurite.lowering.triton.scores.values import Scope


def convert(kernel: Kernel) -> None:
    tiling, (block, scope) = tiling_of(kernel.body), Scope.of(kernel)
    masks, checked = masks_of(kernel.body, tiling), failing(kernel.body, tiling)
    # What keeps both sides or neither can go with either launch.
    usual = Kept.ROWS if any(sink.kept is Kept.ROWS for sink in tiling.sinks) else Kept.COLUMNS
    launches: dict[Kept, list[Sink]] = {}
    for sink in tiling.sinks:
        launches.setdefault(sink.kept if sink.kept is Kept.COLUMNS else usual, []).append(sink)
    for kept, sinks in launches.items():
        strips = choose_strips(tiling, sinks, kept, kernel.shape_env)
        lists = TileLists(block, scope, strips, masks, checked) if masks else None
        Launch(block, scope, strips, tiling, sinks, lists).emit()
    kernel.implement(loop.kernel.build(body=block))
