"""A call of a Program inside of `torch.export`, which records its ops after its passes.

The model is traced into a graph of its own, with the export's tensors and symbols. That graph is
captured and rewritten, and the resulting module is then run where the export records it.
"""

import contextlib
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fulgurite import passes
from fulgurite import torch_internals as internals
from fulgurite.capture.locations import location_of_graph
from fulgurite.capture.module import capture
from fulgurite.capture.names import Names, identity, outermost
from fulgurite.dialects.torch import autograd, random
from fulgurite.dialects.torch.custom import gradients
from fulgurite.ir import functions, sizes
from fulgurite.ir.binding import bound_to
from fulgurite.ir.errors import PassFailed, Unsupported
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import has_grad
from fulgurite.lowering.aten import Evaluator, NotExportable, require_expressible, steps_of
from fulgurite.pipelines import name_of, run_pipeline
from fulgurite.pipelines.registry import BUILT_IN
from fulgurite.torch_internals import exporting
from fulgurite.torch_internals.modules import submodules

# Our other passes say how to differentiate and run a program, which is up to whoever loads it.
_REWRITING = (
    *(passes.Inline, passes.Outline, passes.Canonicalize, passes.CSE, passes.DCE),
    *(passes.RecoverAttention, passes.Decompose),
)


def users_passes(pipeline: Sequence[ModulePass]) -> list[ModulePass]:
    return [step for step in pipeline if type(step) not in BUILT_IN.values()]


def _passes_to_apply(pipeline: Sequence[ModulePass]) -> list[ModulePass]:
    """All up to the user's last, and then ours for as long as they only rewrite."""
    own = users_passes(pipeline)
    count = max((index for index, step in enumerate(pipeline, 1) if step in own), default=0)
    later = itertools.takewhile(lambda step: isinstance(step, _REWRITING), pipeline[count:])
    return [*pipeline[:count], *later]


def changes_export(pipeline: Sequence[ModulePass]) -> bool:
    """`default` by itself does not: the model's own graph has its values, and is more portable."""
    is_default = any(isinstance(step, passes.Autodiff) for step in pipeline)
    return bool(users_passes(pipeline) or (_passes_to_apply(pipeline) and not is_default))


def record_call(
    model: Any,
    function: Callable[..., Any],
    pipeline: Sequence[ModulePass],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """`function` is the model, or a method or a part of it."""
    root = _root_of(model, args, kwargs)
    leaves = (*root.parameters(), *root.buffers(), *internals.tree_leaves((args, kwargs)))
    inputs = list({id(x): x for x in leaves if _is_traced(x)}.values())
    with exporting.outside_of_export():
        examples = list(map(_example_for, inputs))
    binding, buffers = _Binding(root, inputs, examples), dict(root.named_buffers())
    returned: list[Any] = []

    def call() -> list[Any]:
        result = exporting.call_keeping_origins(function, args, kwargs)
        assigned = {name: x for name, x in root.named_buffers() if x is not buffers.get(name)}
        returned[:] = exporting.tree_flatten((result, assigned))
        return list(filter(_is_traced, returned[0]))

    graph = exporting.trace_apart(call, root, inputs)
    held = _lift_constants(graph, inputs)
    with exporting.outside_of_export():
        inputs += held
        examples += map(_example_for, held)
        stopped = _stopped_inputs(graph)
        for index in stopped if torch.is_grad_enabled() else ():
            if not any(inputs[index] is x for x in (*buffers.values(), *held)):
                examples[index] = binding.as_if_with_grad(examples[index])
        module, symbols = _compile(graph, binding, pipeline)
    results = _record(module, symbols, root, inputs, stopped)

    flat, structure = returned
    flat = [next(results) if _is_traced(y) else y for y in flat]
    result, assigned = exporting.tree_unflatten(flat, structure)
    for name, x in assigned.items():  # Each still is a tensor of the graph that was set aside.
        path, _, leaf = name.rpartition(".")
        setattr(dict(submodules(root))[path], leaf, x)
    return result


def _root_of(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> nn.Module:
    """For a function, its one model, or else a module that has each under its variable's name."""
    if isinstance(owner := getattr(model, "__self__", model), nn.Module):
        return owner
    variables: dict[str, Any] = {}
    if inspect.isfunction(model):
        closure, given = (
            inspect.getclosurevars(model),
            inspect.signature(model).bind(*args, **kwargs),
        )
        variables = {**closure.globals, **closure.nonlocals, **given.arguments}
    names = {identity(x): name for name, x in variables.items() if isinstance(x, nn.Module)}
    models = outermost(variables[name] for name in names.values())
    if len(weighted := [x for x in models if [*x.parameters(), *x.buffers()]] or models) == 1:
        return weighted[0]
    return nn.ModuleDict({names[identity(x)]: x for x in models})


def _stopped_inputs(graph: fx.GraphModule) -> set[int]:
    """The positions of the float inputs that reach a `detach`, or an op under `no_grad`.

    The IR keeps such a stop only for a tensor with grad, but the export may be given one later.
    """
    stopped: set[fx.Node] = set()
    is_off = False
    for node in graph.graph.nodes:
        name = getattr(node.target, "__name__", "")
        if name == "_set_grad_enabled":
            is_off = not node.args[0]
        elif name in ("_enter_inference_mode", "_exit_inference_mode"):
            is_off = name == "_enter_inference_mode"
        elif is_off or name.startswith(("detach", "_get_data_attr")):
            stopped.add(node)
    for node in reversed(graph.graph.nodes):
        if node in stopped:
            stopped.update(node.all_input_nodes)
    inputs = enumerate(graph.graph.find_nodes(op="placeholder"))
    return {
        i for i, node in inputs if node in stopped and _can_have_grad(node.meta["example_value"])
    }


def _can_have_grad(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _record(
    module: ModuleOp,
    symbols: Mapping[str, Any],
    root: nn.Module,
    inputs: Sequence[Any],
    stopped: Collection[int],
) -> Iterator[Any]:
    for condition in ShapeEnv(module).assumptions:
        # On the export's own symbols, asking is what adds the constraint.
        holds = bool(sizes.evaluate(condition, symbols))
        assert holds, f"the example breaks the assumption {condition}"
    main = functions.lookup(module, "main")
    arguments: dict[SSAValue, Any] = {}
    for arg, x in zip(main.args, inputs, strict=True):
        # Where nothing has grad, the IR no longer says where gradients stop.
        arguments[arg] = x.detach() if arg.index in stopped and not has_grad(arg.type) else x
    evaluator = Evaluator(module, symbols, arguments)
    with contextlib.ExitStack() as stack:
        # The IR has the casts of the caller's autocast already. The export records this region.
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        _run_inside(dict(submodules(root)), "", steps_of(main), evaluator)
    return map(evaluator.known.__getitem__, functions.returned(main))


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | torch.SymInt)


def _example_for(x: Any) -> Any:
    """Capture asks only for its type, and for whether it is a leaf."""
    if not isinstance(x, Tensor):
        return x
    shape = [
        internals.hint_of(size) if isinstance(size, torch.SymInt) else size for size in x.shape
    ]
    if None in shape:
        raise NotExportable("torch.export cannot run passes on a size that depends on data")
    example = torch.empty((), dtype=x.dtype, device=x.device).expand(shape)
    with torch.enable_grad():
        example.requires_grad_(x.requires_grad)
        return example if x.is_leaf else example.expand(shape)


def _lift_constants(graph: fx.GraphModule, inputs: Sequence[Any]) -> list[Tensor]:
    """Make an input of each tensor that the graph holds, and give all inputs their examples."""
    held: dict[Tensor, fx.Node] = {}
    first = next(node for node in graph.graph.nodes if node.op != "placeholder")
    for node in graph.graph.find_nodes(op="get_attr"):
        if isinstance(x := operator.attrgetter(str(node.target))(graph), Tensor):
            if x not in held:
                with graph.graph.inserting_before(first):
                    held[x] = graph.graph.placeholder(node.name)
            node.replace_all_uses_with(held[x])
    for node in graph.graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.graph.erase_node(node)
    for node in graph.graph.nodes:
        node.meta["example_value"] = node.meta.get("val")
    for node, x in zip(graph.graph.find_nodes(op="placeholder"), (*inputs, *held), strict=True):
        node.meta["example_value"] = x
    return list(held)


class _Binding(Names):
    """What passes can ask of the model, whose weights the export has swapped for fake ones."""

    def __init__(self, root: nn.Module, inputs: Sequence[Any], examples: Sequence[Any]) -> None:
        super().__init__(root, (), ())
        self.examples = examples
        # Later examples are of constants, which have no name.
        self._inputs = dict(zip(map(id, examples), inputs, strict=True))

    def of_weight(self, tensor: object) -> tuple[str, str] | None:
        return super().of_weight(self._inputs.get(id(tensor)))

    def as_if_with_grad(self, example: Tensor) -> Tensor:
        """It is no leaf, so that the model may still write to it."""
        if example.requires_grad:
            return example
        other = example.detach().requires_grad_().expand(example.shape)
        self._inputs[id(other)] = self._inputs.pop(id(example))
        return other

    def depend_on_names(self) -> None:
        """An export is of one model, so there is nothing to guard."""

    def module_paths(self) -> list[str]:
        return self.paths

    def read(self, position: int) -> Tensor:
        example = self.examples[position]
        real = exporting.real_tensor(self._inputs.get(id(example)))
        if real is None or self.of_weight(example) is None:
            raise PassFailed("under torch.export, a pass can read only parameters and buffers")
        return real.detach().clone()

    def add_parameter(self, name: str, initial: Tensor | None) -> tuple[Tensor, bool]:
        raise PassFailed(
            f"the parameter {name} would appear only now, inside of torch.export; "
            "give example inputs to lower(), so that the model has it beforehand"
        )

    def added(self) -> list[Tensor]:
        return []


def _compile(
    graph: fx.GraphModule, binding: _Binding, pipeline: Sequence[ModulePass]
) -> tuple[ModuleOp, Mapping[str, Any]]:
    """The bufferized module, and the export's number for each of its symbols."""
    try:
        with internals.apart_from_the_caller(), bound_to(binding):
            captured = capture(graph, binding.examples, binding)
            if captured.subclasses is not None:
                raise Unsupported("it has a subclass of Tensor")
            random.keep_eager_rng(module := captured.module)
            run_pipeline(module, _passes_to_apply(pipeline))
    except Unsupported as reason:
        message = f"torch.export cannot apply the passes to this model, since {reason}"
        raise NotExportable(message, location_of_graph(graph, reason)) from None
    if any(op.operator is autograd.call for op in functions.bodies(module)):
        raise NotExportable(
            f"torch.export has no backward, but the pass '{name_of(users_passes(pipeline)[-1])}' "
            "comes after autodiff; put it before that, or export under torch.no_grad()"
        )
    run_pipeline(module, [passes.Inline(), passes.Bufferize()])
    if any(isinstance(step, passes.Autodiff) for step in pipeline):
        rules = gradients.rules_of_the_process()
        gradients.tie(module, [rule for rule in rules if not rule.keeps_values])
    require_expressible(module)
    return module, captured.symbols


def _run_inside(
    parts: Mapping[str, nn.Module], path: str, ops: Sequence[Op], evaluator: Evaluator
) -> None:
    """Each stretch of ops from one child of the module at `path` is recorded as a call of that."""
    depth = len(path.split(".")) if path else 0

    def child_of(op: Op) -> str:
        return ".".join(op.module.split(".")[: depth + 1])

    for child, stretch in itertools.groupby(ops, child_of):
        if child != path and child in parts:
            run = functools.partial(_run_inside, parts, child, list(stretch), evaluator)
            exporting.inside_module(parts[child], run)
            continue
        for op in stretch:
            with exporting.with_stack(op.stack):
                evaluator.run(op)
