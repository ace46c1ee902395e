"""Describes to the runtime a function that `cuda-graphs` has marked."""

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue

from fulgurite.analysis.aliasing import memory_of
from fulgurite.dialects.torch import autograd, boundary, constants
from fulgurite.dialects.torch.random import generator_devices
from fulgurite.ir import functions
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import TensorType
from fulgurite.passes import cuda_graphs
from fulgurite.runtime.cuda_graphs import Replayer
from fulgurite.runtime.cuda_graphs.recording import Edges
from fulgurite.runtime.functions import Function


def link_replayer(function: Function, op: Op, module: ModuleOp, limit: int) -> Replayer:
    """`function` runs the callee of `op`."""
    func = autograd.callee(op, module)
    device = next(iter(cuda_graphs.devices_of(boundary.computation(func))), torch.device("cpu"))
    is_random = bool(generator_devices(functions.body(func)))
    # A later pass may have changed what `cuda-graphs` approved.
    refusal = cuda_graphs.why_unsupported(func)
    return Replayer(
        function, _edges(op, module), device, limit, is_random, refusal, _numbers_of_main(module)
    )


def _numbers_of_main(module: ModuleOp) -> set[str]:
    """The symbols of scalar arguments that no other function or kernel mentions."""
    main = functions.lookup(module, "main")
    sources = functions.symbol_sources(main)
    names = {name for name, source in sources.items() if source.read == "value"}
    return names.difference(*(functions.symbols_of(op) for op in module.ops if op is not main))


def _edges(op: Op, module: ModuleOp) -> Edges:
    """`op` is the `torch.call` or `torch.attach` that names the function."""
    roots = list(map(functions.storage_root, functions.returned(autograd.callee(op, module))))
    is_forward = op.operator is autograd.call
    given = () if is_forward else op.argument("saved")
    calls = {source for x in given if (source := producer(x))}
    lent = {y for c in calls if c.operator is autograd.call for y in _lent_by(c, module)}
    return Edges(
        {index: root.index for index, root in enumerate(roots) if isinstance(root, BlockArgument)},
        {index for index, root in enumerate(roots) if constants.is_constant(root)},
        {y.index for y in op.results if is_forward and _is_only_saved(y)},
        [index for index, x in enumerate(given) if x.ssa in lent],
    )


def _is_only_saved(value: SSAValue) -> bool:
    return all(
        isinstance(user, Op)
        and user.operator is autograd.attach
        and all(y is None or y.ssa is not value for y in user.argument("outputs"))
        for user in functions.users(value)
    )


def _lent_by(call: Op, module: ModuleOp) -> set[SSAValue]:
    """The results of a call whose memory forward allocates, and the caller never sees."""
    returned = functions.returned(autograd.callee(call, module))
    roots = dict(zip(call.results, map(memory_of, returned), strict=True))
    seen = {root for y, root in roots.items() if not _is_only_saved(y)}
    made = (y for y, root in roots.items() if producer(root) and not constants.is_constant(root))
    return {y for y in made if isinstance(y.type, TensorType) and roots[y] not in seen}
