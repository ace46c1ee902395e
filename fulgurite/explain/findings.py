"""The kernels, unfused ops and saved tensors of one graph."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import OpResult, SSAValue

from fulgurite import pipelines
from fulgurite.analysis.aliasing import memory_of
from fulgurite.analysis.liveness import liveness_of, saved_values
from fulgurite.analysis.roles import Direction, Role, directions, role_of
from fulgurite.dialects import fusion, mem, prim
from fulgurite.explain.calls import Call, Lap, calls_of
from fulgurite.explain.labels import lines_of, name_of, work_of
from fulgurite.explain.locations import format_type
from fulgurite.explain.replays import Replayed, replays_of
from fulgurite.frontend.graph import Graph
from fulgurite.ir import functions
from fulgurite.ir.errors import Location
from fulgurite.ir.op import Op, producer
from fulgurite.ir.remarks import Matches, Remark, count_matches, matches_of, remarks_of, subject_of
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.runtime.timing import add_up


@attrs.frozen
class Kernel:
    """Equal regions that come from the same lines, such as those of repeated layers."""

    # `torch.profiler` shows it as `fulgurite::<name>`.
    name: str
    direction: Direction
    places: tuple[Location, ...]
    target: str
    # How many ops it computes, besides views and constants.
    ops: int
    results: tuple[str, ...]
    count: int = 1


@attrs.frozen
class Unfused:
    """Ops that run through ATen, or whole regions that do, alike in lines and reason."""

    name: str
    direction: Direction
    places: tuple[Location, ...]
    reason: str
    is_library_call: bool = False
    count: int = 1


@attrs.frozen
class Saved:
    """Storages that backward holds, alike in type and in the op and line that made them."""

    made_by: str
    places: tuple[Location, ...]
    type: str
    bytes_each: int
    count: int = 1

    @property
    def bytes(self) -> int:
        return self.bytes_each * self.count


Record = TypeVar("Record", Kernel, Unfused, Saved)


def merged(records: Iterable[Record]) -> tuple[Record, ...]:
    """Records that differ only in their counts become one, where the first of them stood."""
    counts = Counter[Record]()
    for record in records:
        counts[attrs.evolve(record, count=1)] += record.count
    return tuple(attrs.evolve(record, count=count) for record, count in counts.items())


@attrs.frozen
class GraphFindings:
    """One graph as it was when asked. Sizes are those of the call that it was compiled for."""

    # Why the whole graph runs in eager. If it does, it has only times of compiling.
    eager_reason: str | None = None
    kernels: tuple[Kernel, ...] = ()
    unfused: tuple[Unfused, ...] = ()
    saved: tuple[Saved, ...] = ()
    rewrites: tuple[Matches, ...] = ()
    peak_bytes: int = 0
    cuda_graphs: tuple[Replayed, ...] = ()
    remarks: tuple[Remark, ...] = ()
    calls: tuple[Call, ...] = ()
    compile_seconds: Mapping[str, float] = attrs.field(factory=dict, hash=False)
    pass_seconds: Mapping[str, float] = attrs.field(factory=dict, hash=False)

    @property
    def fusions(self) -> int:
        return sum(kernel.count for kernel in self.kernels)

    @property
    def matches(self) -> dict[str, int]:
        return count_matches(self.rewrites)

    @property
    def saved_bytes(self) -> int:
        return sum(saved.bytes for saved in self.saved)


@attrs.frozen(eq=False)
class Compiled:
    """What a graph runs. A kernel can be refused later, so the refusals are a copy."""

    graph: Graph
    module: ModuleOp
    # Why each op that computes outside of a kernel does so, refused regions included.
    reasons: Mapping[Op, str]
    # The target that runs each region. It is not the IR's once that has refused the region.
    targets: Mapping[Op, str | None]
    cuda_graphs: tuple[Replayed, ...]
    remarks: Sequence[Remark]
    calls: Mapping[Op, Call]


def look_at(graph: Graph, laps: Mapping[Op, Lap]) -> Compiled | None:
    if (executable := graph.executable) is None:
        return None
    if graph.around and executable.derived:  # Only what is derived from it runs.
        executable = executable.derived[0]
    remarks = remarks_of(executable.module)
    stated = {remark.unfused: remark.message for remark in remarks}
    reasons: dict[Op, str] = {}
    flat = executable.flat
    for op in functions.bodies(flat.loaded):
        if (role := role_of(op)) is Role.LIBRARY:
            reasons[op] = "it is a library call by design"
        elif role is Role.UNFUSED:
            reasons[op] = stated.get(subject_of(op)) or _why_no_pass_saw(op, graph)
    for region, launcher in flat.launchers.items():
        if launcher.refusal is not None:
            reasons[region] = launcher.refusal
    targets = {region: launcher.target for region, launcher in flat.launchers.items()}
    replays, calls = replays_of(executable), calls_of(flat.loaded, laps)
    return Compiled(graph, flat.loaded, reasons, targets, replays, remarks, calls)


def _why_no_pass_saw(op: Op, graph: Graph) -> str:
    name = "fuse" if prim.kind_of(op) else "decompose"
    if name in map(pipelines.name_of, graph.passes):
        return f"a pass made it after {name} had run"
    return f"the pipeline has no {name} pass"


def findings_of(graph: Graph, compiled: Compiled | None) -> GraphFindings:
    if compiled is None:
        return _with_times(GraphFindings(graph.eager_reason), graph)
    module, shape_env = compiled.module, ShapeEnv(compiled.module)
    source = (compiled.graph.executable or compiled).module  # What the passes ran on.
    kernels: dict[Hashable, list[Kernel]] = {}
    unfused: list[Unfused] = []
    for func, direction in directions(module).items():
        for op in functions.body(func):
            if (reason := compiled.reasons.get(op)) is not None:
                by_design = role_of(op) is Role.LIBRARY
                unfused.append(Unfused(name_of(op), direction, lines_of(op), reason, by_design))
            elif role_of(op) is Role.KERNEL:
                kernel = _kernel(op, direction, str(compiled.targets[op]))
                kernels.setdefault(op.literals[0], []).append(kernel)
    saved = merged(_saved(value.ssa, shape_env) for value in saved_values(module))
    findings = GraphFindings(
        kernels=tuple(kernel for equal in kernels.values() for kernel in merged(equal)),
        rewrites=tuple(matches_of(source)),
        unfused=merged(unfused),
        saved=largest_first(saved),
        peak_bytes=liveness_of(module).peak_bytes,
        cuda_graphs=compiled.cuda_graphs,
        remarks=tuple(remark for remark in compiled.remarks if remark.unfused is None),
        calls=tuple(compiled.calls.values()),
    )
    return _with_times(findings, graph)


def _with_times(findings: GraphFindings, graph: Graph) -> GraphFindings:
    phases = graph.timing.parts
    steps = [step for phase in phases if phase.name == "passes" for step in phase.parts]
    checks = [step for step in steps if step.name == "check"]
    times = [("Dynamo", graph.dynamo_seconds), *((x.name, x.seconds) for x in (*phases, *checks))]
    times += [("passes", -check.seconds) for check in checks]
    launchers = set(graph.executable.launchers.values()) if graph.executable else ()
    times += [("first launches", x.first_seconds) for x in launchers if x.first_seconds]
    passes = add_up((step.name, step.seconds) for step in steps if step.name != "check")
    return attrs.evolve(findings, compile_seconds=add_up(times), pass_seconds=passes)


def largest_first(saved: Iterable[Saved]) -> tuple[Saved, ...]:
    return tuple(sorted(saved, key=lambda record: -record.bytes))


def _kernel(region: Op, direction: Direction, target: str) -> Kernel:
    results = tuple(map(format_type, region.result_types))
    return Kernel(
        name_of(region), direction, lines_of(region), target, len(work_of(region)), results
    )


def _saved(value: SSAValue, shape_env: ShapeEnv) -> Saved:
    type, size = format_type(value.type), shape_env.bytes_of(value.type)
    if (op := _maker(value)) is None or op.operator is mem.copy:
        source = memory_of(op.operands[0]) if op else value
        return Saved(f"a copy of {source.name_hint or 'an argument'}", (), type, size)
    return Saved(name_of(op), lines_of(op), type, size)


def _maker(value: SSAValue) -> Op | None:
    """The op that computes a value, inside of its region if it has one."""
    op = producer(value)
    if op is None or not fusion.is_fused(op):
        return op
    assert isinstance(value, OpResult)
    yielded = functions.terminator(fusion.own_body(op)).operands[value.index]
    return producer(functions.storage_root(yielded)) or op
