"""Tiles a matmul into the loop of the reductions that consume it, which derives flash attention."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from fulgurite import targets
from fulgurite.analysis.tiles import Kept, Sink, sink_of
from fulgurite.dialects import prim
from fulgurite.ir import calls, functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op, module_of, producer
from fulgurite.ir.remarks import remark
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.passes.autodiff.joint import Joint
from fulgurite.passes.autodiff.partition import Partitioned
from fulgurite.passes.autodiff.repeated import Repeated
from fulgurite.passes.autodiff.saved_by_eager import callers_tensors
from fulgurite.passes.memory.layouts import fix_strides
from fulgurite.passes.rematerialize.snapshots import Reads, rewrite_jointly, snapshot_reads
from fulgurite.passes.tiling import attention, canonical, finding
from fulgurite.passes.tiling.finding import Cluster, Origins
from fulgurite.passes.tiling.gradients import near_sinks
from fulgurite.passes.tiling.grouping import groups, restore_order
from fulgurite.passes.tiling.online import make_online
from fulgurite.passes.tiling.outlining import Outliner, may_join_a_tile
from fulgurite.passes.tiling.reassociation import reassociate
from fulgurite.passes.tiling.scatters import lift_scatters
from fulgurite.passes.tiling.sums import merge_sums


@dataclass(frozen=True)
class TileScores(ModulePass):
    """Keep the large results of shallow matmuls, such as attention's scores, out of memory.

    A matmul, the pointwise ops on its result, and the reductions, matmuls and scatters of that
    become one region, which `target` computes a tile at a time. Backward computes the scores
    again. Run it after `autodiff` and `decompose`.
    """

    name = "tile-scores"

    target: str = "auto"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        shape_env, forwards = ShapeEnv(op), {x.forward: x for x in Partitioned.all_in(op)}
        called = {*calls.repeated_calls(op), *(f for x in forwards.values() for f in x.nodes)}
        for func in functions.functions(op):
            if func in called:
                continue
            if not (sources := self._sources(calls.ops_run_by(func), shape_env)):
                continue
            if partitioned := forwards.get(func):
                backwards = list(partitioned.nodes)
                inner = calls.by_callee(calls.calls_in(*(f.body.block for f in backwards)))
                fix_strides(op, [x for f in (*backwards, *inner) for x in near_sinks(f, sources)])
                rewrite_jointly(partitioned, self._tile_joint)
            else:
                self._tile_callees([func.body.block], {}, op)
                self._tile([func.body.block], shape_env)

    def _sources(self, ops: Sequence[Op], shape_env: ShapeEnv) -> list[Op]:
        return [op for op in ops if self._is_source(op, shape_env)]

    def _tile_callees(
        self, blocks: Sequence[Block], callers: Mapping[SSAValue, bool], module: ModuleOp
    ) -> None:
        shape_env = ShapeEnv(module)
        for repeated in Repeated.all_in(blocks, callers):
            if sources := self._sources(functions.body(repeated.forward), shape_env):
                joint = repeated.join(module)
                repeated.take_in(joint, functools.partial(may_join_a_tile, sources=sources))
                snapshot_reads(joint, self._tile(joint.blocks, shape_env), repeated.exposed)
                repeated.replace(joint)

    def _is_source(self, op: Op, shape_env: ShapeEnv) -> bool:
        if not (is_kernel := attention.is_kernel(op)) and not finding.makes_scores(op, shape_env):
            return False
        if isinstance(target := targets.choose(self.target, op.values[0].device, tiles=True), str):
            return False
        return not is_kernel or attention.gains_by_tiles(op, target, shape_env)

    def _refusal(self, cluster: Cluster) -> str | None:
        """One op that the target cannot fuse would leave the whole region to PyTorch."""
        ops = [op for op in map(producer, cluster.is_transposed) if op]
        target = targets.choose(self.target, ops[0].values[0].device, tiles=True)
        assert not isinstance(target, str)
        return targets.unsupported(
            target, (x for x in ops if prim.kind_of(x) is prim.Kind.POINTWISE)
        )

    def _tile_joint(self, joint: Joint) -> Reads:
        module = module_of(joint.func)
        self._tile_callees(joint.blocks, callers_tensors(joint.func), module)
        return self._tile(joint.blocks, ShapeEnv(module))

    def _tile(self, blocks: Sequence[Block], shape_env: ShapeEnv) -> Reads:
        """`blocks` is a function's block, and then those of its pullbacks."""

        def find() -> Origins:
            return finding.origins(_ops(blocks), lambda op: self._is_source(op, shape_env))

        for op in _ops(blocks):
            if attention.is_kernel(op) and self._is_source(op, shape_env):
                attention.write_out(op)
        lift_scatters(_ops(blocks), find())
        merge_sums(_ops(blocks), find())
        functions.erase_dead_ops(*blocks[1:] or blocks)
        order = {op: place for place, op in enumerate(_ops(blocks))}
        matmuls, whole = list[SSAValue](), list[SSAValue]()
        for cluster in finding.clusters(find()):
            first = producer(next(iter(cluster.is_transposed)))
            assert first is not None
            if reason := finding.obstacle(cluster, blocks[0], shape_env) or self._refusal(cluster):
                remark(first, f"not tiled: {reason}")
                continue
            remark(first, "its scores are reduced a tile at a time")
            made, stored = canonical.rewrite(cluster, order)
            matmuls, whole = matmuls + made, whole + stored
        if not matmuls:
            return []
        reassociate(_sinks(blocks, matmuls, whole)[1], matmuls)
        scores, sinks = _sinks(blocks, matmuls, whole)
        online = make_online(sinks, scores)
        scores, sinks = _sinks(blocks, matmuls, whole)
        repeated, ends = Reads(), {sink.value for sink in sinks}
        replaced: dict[SSAValue, SSAValue] = {}
        for block in blocks:
            own = [sink for sink in sinks if sink.op.parent is block]
            for group in groups(block, own, scores, online):
                with Builder.before(min(group, key=own.index).op) as builder:
                    outliner = Outliner(group, ends, scores, online)
                    region, results = outliner.build()
                    builder.insert(region)
                repeated += ((region, position) for position in outliner.recomputed_from())
                replaced |= results
        for old, new in replaced.items():
            old.replace_all_uses_with(new)
        for block in blocks:
            restore_order(block)
        functions.erase_dead_ops(*blocks)
        return repeated


def _ops(blocks: Sequence[Block]) -> list[Op]:
    return [op for block in blocks for op in functions.ops_of(block)]


def _sinks(
    blocks: Sequence[Block], matmuls: Sequence[SSAValue], whole: Sequence[SSAValue]
) -> tuple[Origins, list[Sink]]:
    """The scores that are in canonical form, and their sinks in order."""
    scores: dict[SSAValue, frozenset[Op]] = {}
    sinks: list[Sink] = []
    for op in _ops(blocks):
        given = [scores[x] for x in op.operands if x in scores]
        if given and prim.kind_of(op) is prim.Kind.POINTWISE:
            scores[op.results[0]] = frozenset[Op]().union(*given)
        elif op.operator is prim.dot_general and op.results[0] in matmuls:
            scores[op.results[0]] = frozenset([op])
        elif given and op.results[0] in whole:
            sinks.append(Sink(op.results[0], op.operands[0], Kept.BOTH))
        elif sink := sink_of(op, scores):
            sinks.append(sink)
    return scores, sinks
