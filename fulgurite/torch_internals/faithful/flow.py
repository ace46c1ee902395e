"""How Dynamo traces the functions of branches and loops.

Of an `associative_scan` with `combine_mode="generic"` it would trace the recursion, with two calls
of the function under `vmap` at each level. Here it traces that function once, on one row.
"""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import config, utils
from torch._dynamo.variables import ConstantVariable, UserFunctionVariable, higher_order_ops
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from fulgurite.torch_internals.faithful.data_dependence import without_breaks
from fulgurite.torch_internals.faithful.patching import Correction, around
from fulgurite.torch_internals.modes import in_transform

OPERATORS = ("cond", "while_loop", "scan", "map_impl", "associative_scan")
# The package has a function of the same name.
_scans: Any = importlib.import_module("torch._higher_order_ops.associative_scan")


def corrections() -> Iterator[Correction]:
    yield around(UserFunctionVariable, "call_function", functools.partial(_call, []))
    for name in ("Cond", "WhileLoop", "Scan", "Map", "AssociativeScan"):
        kind = getattr(higher_order_ops, f"{name}HigherOrderVariable")
        yield around(kind, "call_function", _trace_subgraphs)
    yield around(utils, "run_node", _run_node)


def _run_node(run: Any, output: Any, node: fx.Node, args: Any, *rest: Any) -> Any:
    """Under autograd PyTorch would trace a backward, and make a symbol for a number of trips."""
    name = node.target.name() if isinstance(node.target, HigherOrderOperator) else None
    if name not in OPERATORS or not torch.is_grad_enabled() or in_transform():
        return run(output, node, args, *rest)
    inputs = tree_leaves(args)
    if not any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        return run(output, node, args, *rest)
    with torch.no_grad():
        results = list(run(output, node, args, *rest))
    tensors = [y for y in results if isinstance(y, Tensor)]
    if name == "while_loop":  # It would give the last row of a stack.
        tensors = [y.contiguous() for y in tensors]
    linked = iter(with_history(tensors, [x for x in inputs if isinstance(x, Tensor)]))
    return tuple(next(linked) if isinstance(y, Tensor) else y for y in results)


def with_history(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """For fakes. A `torch.autograd.grad` in the program finds the types of its results along it."""
    return _Opaque.apply(lambda: results, *inputs)


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Callable[[], Sequence[Tensor]], *inputs: Tensor) -> Any:
        ctx.save_for_backward(*inputs)
        return tuple(results())

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        inputs = ctx.saved_tensors
        found = with_history([torch.empty_like(x) for x in inputs], [*inputs, *grads])
        pairs = zip(found, ctx.needs_input_grad[1:], strict=True)
        return None, *(x if is_wanted else None for x, is_wanted in pairs)


def _trace_subgraphs(trace: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo fails if a subgraph is the first to read a float that changes."""
    with config.patch(specialize_float=True), without_breaks():
        return trace(*args, **kwargs)


def generic_scan(combine: Callable[..., Any], xs: Sequence[Tensor], invariants: Any) -> Any:
    """The target of the node, which computes as eager does. `combine` takes rows."""
    over_rows = torch.vmap(lambda *rows: tuple(combine(*rows, *invariants)))
    return tuple(_scans.generic_associative_scan(over_rows, list(xs)))


def _call(combining: list[Any], trace: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """`combining` has the user's function of each call under way, as it is without `vmap`."""
    if function.fn is _scans.associative_scan:
        combining.append(args[0] if args else kwargs.get("combine_fn"))
        try:
            return trace(function, tx, args, kwargs)
        finally:
            combining.pop()
    if function.fn is _scans.generic_associative_scan and combining and not in_transform():
        flat, leaves = args
        keywords = {**flat.keywords, "combine_fn": combining[-1]}
        if whole := _trace_whole(tx, type(flat)(flat.func, flat.args, keywords), leaves):
            return whole
    return trace(function, tx, args, kwargs)


def _trace_whole(tx: Any, combine: Any, leaves: Any) -> Any:
    """None if the scan hands on its operands, or the function changes the type of a row."""
    xs = [x.realize() for x in leaves.items]
    fakes = [x.as_proxy().node.meta["example_value"] for x in xs]
    if not all(type(x) is FakeTensor and x.shape[0] == fakes[0].shape[0] > 1 for x in fakes):
        return None
    zero = ConstantVariable.create(0)
    with higher_order_ops.discard_graph_changes(tx):
        rows = [x.call_method(tx, "select", [zero, zero], {}) for x in xs * 2]
        rows = [row.call_method(tx, "clone", [], {}) for row in rows]
    _, graph, lifted = _trace_subgraphs(
        *(higher_order_ops.speculate_subgraph, tx, combine, rows, {}, "associative_scan"),
        source_target=_scans.associative_scan_op,
        set_subgraph_inputs="flatten_manual",
        should_flatten_outputs=True,
        supports_input_mutation=False,
        supports_aliasing=True,
    )
    made = [y.meta.get("example_value") for y in graph.output_node().args[0]]
    if len(made) != len(fakes) or not all(map(_is_row_of, made, fakes)):
        return None
    if any(node.op == "get_attr" for node in graph.nodes):  # A subgraph may have no rule for vmap.
        return None
    module = fx.GraphModule(dict(tx.output.nn_modules), graph)
    with tx.fake_mode:
        examples = _examples(module, fakes, [x.node.meta["example_value"] for x in lifted])
    name = higher_order_ops.make_attr(tx, tx.output.install_subgraph("combine", module))
    given = name, tuple(x.as_proxy() for x in xs), tuple(lifted)
    return wrap_fx_proxy(
        tx, tx.output.create_proxy("call_function", generic_scan, given, {}), examples
    )


def _is_row_of(y: Any, x: Tensor) -> bool:
    if not isinstance(y, Tensor) or (y.dtype, y.device, y.ndim) != (x.dtype, x.device, x.ndim - 1):
        return False
    return all(statically_known_true(a == b) for a, b in zip(y.shape, x.shape[1:], strict=True))


def _examples(combine: fx.GraphModule, xs: Sequence[Tensor], invariants: Any) -> tuple[Tensor, ...]:
    """A few rows show which results require grad, and raise what `vmap` would."""
    few = generic_scan(combine, [x[:1].expand(4, *x.shape[1:]) for x in xs], invariants)
    copies = (y[:1].expand(x.shape) for x, y in zip(xs, few, strict=True))
    return tuple(y.clone(memory_format=torch.contiguous_format) for y in copies)
