"""The nodes that one call of a module has added to Dynamo's graph, to be copied for siblings."""

import functools
import itertools
import re
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch._dynamo.variables import (
    ConstantVariable,
    IteratorVariable,
    TensorVariable,
    TupleVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable

from fulgurite.torch_internals.faithful import regions
from fulgurite.torch_internals.fingerprints import LITERALS
from fulgurite.torch_internals.gradients import storage_of
from fulgurite.torch_internals.modules import submodules
from fulgurite.torch_internals.siblings.calls import Call, Unlike, describe_fake, fake_of
from fulgurite.torch_internals.siblings.ledger import (
    Moment,
    Watch,
    is_a,
    is_literal,
    is_of_the_caller,
    ledger_of,
)
from fulgurite.torch_internals.siblings.parts import Parts, bare, rebased

_COPY = "fulgurite_copy"
_numbers = itertools.count()
_MEMBER = re.compile(r"\._modules\[(['\"])([^'\"\]]+)\1\]")
# By the source of a module: it and its submodules, by their names.
Modules = dict[Any, dict[str, nn.Module]]


class Copy(NamedTuple):
    """On each node of a call that has been copied, and of its copies."""

    # A number that they share, and one for this call.
    template: int
    call: int


def copy_of(node: fx.Node) -> Copy | None:
    return node.meta.get(_COPY)


class Trace:
    """The state of the frame before a call, from which what that call did can be told."""

    def __init__(self, tx: Any, call: Call) -> None:
        self.call, self._graph = call, tx.output.graph
        self._last = next(iter(reversed(self._graph.nodes)), None)
        self._moment, self._effects = Moment(tx.output), _other_effects(tx)
        self._states = {x: _state(x) for x in call.nodes}

    def nodes(self) -> list[fx.Node]:
        newest = itertools.takewhile(lambda x: x is not self._last, reversed(self._graph.nodes))
        return [node for node in newest if node.op != "placeholder"][::-1]

    def has_effects(self, tx: Any, watch: Watch) -> bool:
        """Whether the call has changed anything that was there before it."""
        changed = self._moment.changed_since()
        if any(is_of_the_caller(x) or id(x.mutation_type) not in watch.made for x in changed):
            return True
        has_written = any(_state(x) != state for x, state in self._states.items())
        return has_written or _other_effects(tx) != self._effects


class Template:
    def __init__(self, tx: Any, module: Any, trace: Trace, watch: Watch, result: Any) -> None:
        """`module` is the variable that was called. Raises `Unlike` if no copy could be trusted."""
        self._number, self._call, self._nodes = next(_numbers), trace.call, trace.nodes()
        if not self._nodes or not all(map(_can_copy, self._nodes)) or trace.has_effects(tx, watch):
            raise Unlike
        self._parts = Parts(tx, module.value, bare(module.source))
        if any(map(self._parts.holds, self._call.sources)):
            raise Unlike
        self._modules = _own_modules(module.value, self._parts)
        self._strangers = _strangers(tx, self._modules, watch, self._parts)
        # What the frame has stored in the caller's objects, where the module may have read it.
        changed, self._moment = ledger_of(tx.output).changed, Moment(tx.output)
        self._stored = _reached_from(tx, list(filter(is_of_the_caller, changed)))
        self._held = {x.as_proxy().node for x in self._stored.values() if is_a(x, TensorVariable)}
        self._weights = {x.as_proxy().node: source for source, x in self._parts.tensors.items()}
        self._inputs = self._states_of_inputs(inside := set(self._nodes))
        self._metas = [dict(node.meta) for node in self._nodes]
        self._path, self._depth = _path_of(module), len(tx.nn_module_stack)
        self._storages = {storage_of(x) for x in map(fake_of, self._inputs) if torch.is_tensor(x)}
        self._result = self._maker(tx, result, inside)

    def _states_of_inputs(self, inside: set[fx.Node]) -> dict[fx.Node, tuple[Any, int] | None]:
        """Of a weight it may read only a size, which has to be the same symbol in a sibling."""
        read = (x for node in self._nodes for x in node.all_input_nodes if x not in inside)
        states = {x: _state(x) for x in (*read, *self._weights)}
        for node, state in states.items():
            if state is not None and "grapharg" in node.meta:
                is_ours, is_written = self._parts.holds(node.meta["grapharg"].source), state[1] > 0
                if is_written or is_ours != (node in self._weights):
                    raise Unlike
        return states

    def is_outdated(self) -> bool:
        """Whether the frame has since changed something that the module may read."""
        since = self._moment.changed_since()
        return any(is_of_the_caller(x) or id(x) in self._stored for x in since)

    def stamp(self, tx: Any, module: Any, call: Call) -> Any:
        """Add the nodes and guards of a sibling's call, and give its result. Raises `Unlike`."""
        if call.key != self._call.key:
            raise Unlike
        nodes = dict(zip(self._call.nodes, call.nodes, strict=True))
        if any(old is not new and self._held & {old, new} for old, new in nodes.items()):
            raise Unlike
        containers = zip(self._call.containers, call.containers, strict=True)
        if any(a is not b and self._stored.keys() & {id(a), id(b)} for a, b in containers):
            raise Unlike
        values = self._parts.match(tx, module.value, root := bare(module.source), self._strangers)
        pairs = list[tuple[nn.Module, nn.Module]]()
        for source, members in self._modules.items():
            theirs = dict(submodules(values[source]))
            pairs += ((x, theirs.get(name, x)) for name, x in members.items())
        if any(a is not b and self._strangers & {id(a), id(b)} for a, b in pairs):
            raise Unlike
        rebase = rebased(self._parts.root, root)
        for ours, source in self._weights.items():
            new = VariableBuilder(tx, rebase(source))(values[source])
            if type(new) is not TensorVariable or new.source != rebase(source):
                raise Unlike
            nodes[ours] = new.as_proxy().node
        inputs = ((nodes.get(x, x), state) for x, state in self._inputs.items())
        if any(state and describe_fake(fake_of(x)) != state[0] for x, state in inputs):
            raise Unlike
        for source in self._modules:  # Capture names the modules that have a variable.
            if source is not self._parts.root:
                VariableBuilder(tx, rebase(source))(values[source])
        self._parts.guard(tx, rebase)
        self._add_nodes(tx, _path_of(module), {str(id(a)): str(id(b)) for a, b in pairs}, nodes)
        for own in (self._nodes, [nodes[x] for x in self._nodes]):
            mark = Copy(self._number, self._number if own is self._nodes else next(_numbers))
            for node in own:
                node.meta[_COPY] = mark
        return self._result(tx, nodes, call)

    def _add_nodes(
        self, tx: Any, path: str, ids: dict[str, str], nodes: dict[fx.Node, fx.Node]
    ) -> None:
        """`path` is the sibling's, and `ids` has that of each of its modules, by that of ours."""
        renumbered = functools.cache(lambda _: regions.new_number())

        @functools.cache
        def stack(*entries: tuple[str, tuple[str, type]]) -> dict[str, tuple[str, type]]:
            inner = {
                ids.get(key := full.partition("@")[0], key): (name.replace(self._path, path), kind)
                for full, (name, kind) in entries[self._depth :]
            }
            return {**tx.nn_module_stack, **inner}

        for node, meta in zip(self._nodes, self._metas, strict=True):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: nodes.get(x, x))
            new = tx.output.current_tracer.create_node(
                node.op, node.target, args, kwargs, node.name
            )
            new.meta |= meta | {"nn_module_stack": stack(*meta["nn_module_stack"].items())}
            if regions.REGION in meta:
                new.meta[regions.REGION] = renumbered(meta[regions.REGION])
            nodes[node] = new

    def _maker(self, tx: Any, variable: Any, inside: set[fx.Node]) -> Callable[..., Any]:
        """What gives a sibling's variable for a part of the result."""
        kind = type(variable := variable.unwrap())
        if is_literal(variable) and variable.source is None:
            return lambda tx, nodes, call: ConstantVariable.create(variable.value)
        if kind is TupleVariable and variable.source is None:
            items = [self._maker(tx, item, inside) for item in variable.items]
            return lambda *given: TupleVariable([item(*given) for item in items])
        if kind is not TensorVariable or tx.output.side_effects.has_pending_mutation(variable):
            raise Unlike
        node = variable.as_proxy().node
        if self._call.variables.get(node) is variable:
            return lambda tx, nodes, call: call.variables[nodes[node]]
        if node not in inside or storage_of(fake_of(node)) in self._storages:
            raise Unlike
        self._storages.add(storage_of(fake_of(node)))
        make = _fake_maker(tx, fake_of(node))

        def result(tx: Any, nodes: dict[fx.Node, fx.Node], call: Call) -> Any:
            del nodes[node].meta["example_value"]
            proxy = fx.Proxy(nodes[node], tx.output.current_tracer)
            return wrap_fx_proxy(tx, proxy, example_value=make())

        return result


def _fake_maker(tx: Any, like: Any) -> Callable[[], Any]:
    """What makes tensors that differ from `like` only in their history."""

    def layout(x: Any) -> tuple[Any, ...]:
        return x.shape, x.stride(), x.storage_offset()

    whole = like if like._base is None else like._base
    base, view = layout(whole)[:2], None if whole is like else layout(like)
    options = {"dtype": like.dtype, "device": like.device, "requires_grad": like.requires_grad}

    def make() -> Any:
        with tx.fake_mode, torch.enable_grad():
            x = torch.empty_strided(*base, **options)
            x = x.clone() if x.requires_grad else x
            return x if view is None else x.as_strided(*view)

    if whole.dtype != like.dtype or describe_fake(make()) != describe_fake(like):
        raise Unlike
    return make


def _state(node: fx.Node) -> tuple[Any, int] | None:
    if not isinstance(x := fake_of(node), torch.Tensor):
        return None
    return describe_fake(x), 0 if x.is_inference() else x._version


def _other_effects(tx: Any) -> tuple[int, ...]:
    output = tx.output
    after_graph = output.side_effects.tensor_hooks, output.root_tx.debug_locals, tx.debug_locals
    return tuple(map(len, (*after_graph, output.random_calls)))


def _can_copy(node: fx.Node) -> bool:
    """A subgraph names the modules of its own call, and autograd's calls need real histories."""
    marks = [key for key in node.meta if key.startswith("fulgurite") and key != regions.REGION]
    is_plain = node.op in ("call_function", "call_method") and "nn_module_stack" in node.meta
    uses_autograd = node.target in (torch.autograd.grad, "requires_grad_")
    return is_plain and not (marks or uses_autograd or node.meta.get("unbacked_bindings"))


def _own_modules(module: nn.Module, parts: Parts) -> Modules:
    """A layer, and the modules that it holds without registering them, unless they hold it."""
    found = {parts.root: dict(submodules(module))}
    known = set(map(id, found[parts.root].values()))
    for source, held in parts.modules.items():
        members = {} if id(held) in known else dict(submodules(held))
        if members and not any(x is module for x in members.values()):
            found[source] = members
            known.update(map(id, members.values()))
    return found


def _strangers(tx: Any, modules: Modules, watch: Watch, parts: Parts) -> set[int]:
    """The ids of the objects that a trace has met other than as its own parts, and of submodules.

    The trace may have asked `self is last`, so none of these can stand for another in a copy.
    """
    own = {id(x) for members in modules.values() for x in members.values()}
    built = ledger_of(tx.output).built
    met: dict[int, Any] = {}
    for variable in (x.unwrap() for x in watch.handled.values() if x is not None):
        if vars(variable).get("is_constant") is True:
            raise Unlike  # What a function reads whose result is assumed constant stays unknown.
        source = vars(variable).get("source")
        value = built[source][0] if source in built else vars(variable).get("value")
        is_part = parts.holds(source)
        for key, x in _within(value).items():
            if not is_part or (isinstance(x, nn.Module) and key not in own):
                met[key] = x
    others = (x for x in met.values() if isinstance(x, nn.Module))
    return {*met, *(id(part) for x in others for _, part in submodules(x))}


def _within(value: Any) -> dict[int, Any]:
    """It, and all that `in` or `==` may compare on its behalf, by their ids."""
    found, waiting = dict[int, Any](), [value]
    while waiting:
        if type(x := waiting.pop()) in LITERALS or id(x) in found:
            continue
        found[id(x)] = x
        if isinstance(x, dict):
            waiting += (*dict.keys(x), *dict.values(x))
        elif isinstance(x, tuple | list | set | frozenset | deque):
            waiting += x
        elif isinstance(x, weakref.ref):
            waiting.append(x())
    return found


def _reached_from(tx: Any, variables: Sequence[Any]) -> dict[int, Any]:
    """By their ids."""
    found, waiting, seen = dict[int, Any](), list(variables), dict[int, Any]()

    def note(variable: Any) -> None:
        if is_a(variable, IteratorVariable, LocalGeneratorObjectVariable):
            raise Unlike  # Advancing it may count as no change.
        found[id(variable)] = variable
        waiting.extend(tx.output.side_effects.store_attr_mutations.get(variable, {}).values())

    while waiting:
        VariableTracker.visit(note, waiting.pop(), seen)
    return found


def _path_of(module: Any) -> str:
    """As Dynamo writes it in `nn_module_stack`."""
    return _MEMBER.sub(r".\2", module.get_nn_module_stack_source().name)
