"""What a report calls an op, and which lines it gives for it."""

from fulgurite.analysis.roles import Role, role_of
from fulgurite.dialects import fusion
from fulgurite.explain.locations import locations_of
from fulgurite.ir import functions
from fulgurite.ir.errors import Location
from fulgurite.ir.op import Op


def name_of(op: Op) -> str:
    """For a region, the name that `torch.profiler` shows after `fulgurite::`."""
    if fusion.is_fused(op):
        return fusion.label(fusion.body_of(op))
    return op.name.removeprefix("torch.")


def work_of(op: Op) -> list[Op]:
    """The ops that compute for a region, or else the op itself."""
    blocks = [fusion.own_body(op)] if fusion.is_fused(op) else [r.block for r in op.regions]
    inner = (part for block in blocks for part in functions.ops_of(block))
    return [part for part in inner if role_of(part) is Role.UNFUSED] or [op]


def lines_of(op: Op) -> tuple[Location, ...]:
    return locations_of(work_of(op))
