"""What a trace has read of its module, and whether another module holds the like."""

import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import AttrSource, LocalSource, NNModuleSource
from torch._dynamo.variables import SymNodeVariable, TensorVariable
from torch._guards import Guard, Source

from fulgurite.torch_internals.siblings.calls import Unlike
from fulgurite.torch_internals.siblings.hooks import no_hooks
from fulgurite.torch_internals.siblings.ledger import is_a, is_of_the_caller, ledger_of

# The guards that look only at an object's class, and at which attributes it has.
_ON_OBJECTS = {"TYPE_MATCH", "NOT_PRESENT_IN_GENERIC_DICT", "HASATTR", "DUPLICATE_INPUT"}
# Those that hold of data for which `_is_alike` is true. Any other needs the very same object.
_ON_DATA = _ON_OBJECTS | {
    *("EMPTY_NN_MODULE_HOOKS_DICT", "SEQUENCE_LENGTH", "DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"),
    *("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS", "TENSOR_MATCH"),
    *("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH", "NOT_NONE_MATCH"),
}
_CONSTANTS = (bool, int, float, complex, str, bytes, torch.device, range)
_ROOT, _ABSENT = "<sibling>", object()


def bare(source: Any) -> Any:
    """Without the wrappers that only say that it is a module's."""
    return bare(source.base) if isinstance(source, NNModuleSource) else source


def rebased(old: Source, new: Source) -> Callable[[Any], Any]:
    """From a source that leads through `old` to one through `new`. Any other stays itself."""
    known: dict[Any, Any] = {old: new}

    def rebase(source: Any) -> Any:
        if (found := known.get(source)) is None:
            fields = ((name, getattr(source, name)) for name in _fields(type(source)))
            inner = ((name, x, rebase(x)) for name, x in fields if isinstance(x, Source))
            changes = {name: y for name, x, y in inner if y is not x}
            found = known[source] = dataclasses.replace(source, **changes) if changes else False
        return found or source

    return rebase


@functools.cache
def _fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]


@dataclasses.dataclass
class _Part:
    source: Any
    # Its expression, from the module on.
    code: CodeType
    value: Any
    guards: Sequence[Guard]
    # Whether the trace has also reached it by another way, which no sibling's part would be on.
    is_shared: bool


class Parts:
    """Each object that Dynamo has built a variable for, or guarded, by way of one module."""

    def __init__(self, tx: Any, module: nn.Module, root: Source) -> None:
        """Raises `Unlike` if the frame has changed one, or could tell it from its siblings."""
        self.root, self._local = root, rebased(root, LocalSource(_ROOT))
        ledger, guards = ledger_of(tx.output), defaultdict[Any, dict[Any, Guard]](dict)
        for guard in tx.output.guards:
            if self.holds(guard.originating_source):
                guards[guard.originating_source].setdefault(_meaning(guard), guard)
        built = {source: x for source, (_, x) in ledger.built.items() if self.holds(source)}
        for source, (_, variable) in ledger.built.items():
            if source not in built and self.holds(variable.source):
                raise Unlike
        if any(is_a(x.unwrap(), SymNodeVariable) for x in built.values()):
            raise Unlike
        scope, self._parts = _scope(tx, module), list[_Part]()
        for source in sorted({root, *built, *guards}, key=lambda x: (len(x.name), x.name)):
            code = compile(self._local(source).name, "<source>", "eval")
            own, variable = list(guards[source].values()), built.get(source)
            ways = [variable and variable.source, *(x for g in own for x in _sources_in(g))]
            is_shared = not all(map(self.holds, filter(None, ways)))
            # In torch 2.10, `hasattr` guards the attribute itself, also one that is not there.
            is_asked_for = variable is None and {g.create_fn_name() for g in own} == {"HASATTR"}
            if (value := _value(code, scope)) is _ABSENT and not is_asked_for:
                raise Unlike
            self._parts.append(_Part(source, code, value, own, is_shared))
        self._require_unchanged(tx, root, [part.value for part in self._parts])
        # Half of all guards say that a module has no hooks. A sibling gets one for each module.
        self._hooks, self._others = defaultdict[Any, list[_Part]](list), list[_Part]()
        for part in self._parts:
            kinds = {guard.create_fn_name() for guard in part.guards}
            is_table = kinds == {"EMPTY_NN_MODULE_HOOKS_DICT"} and type(part.source) is AttrSource
            (self._hooks[part.source.base] if is_table else self._others).append(part)
        # The modules that it has reached by no other way, by their sources and in that order.
        unshared = {part.source: part.value for part in self._parts if not part.is_shared}
        self.modules = {x: unshared[x] for x in built if isinstance(unshared.get(x), nn.Module)}
        # The tensors that are inputs of the graph, by their sources.
        tensors = (x for x in built.values() if is_a(x, TensorVariable))
        self.tensors = {x.source: x for x in tensors if self.holds(x.source)}

    def holds(self, source: Any) -> bool:
        is_possible = _mentions(source, self.root)
        return is_possible and self._local(source) is not source

    def match(self, tx: Any, sibling: nn.Module, root: Source, met: set[int]) -> dict[Any, Any]:
        """The sibling's object for each of our sources. Raises `Unlike`.

        `met` has the ids of the objects with which the trace may have compared a part.
        """
        scope, found = _scope(tx, sibling), dict[Any, Any]()
        pairs: set[tuple[int, int]] = set()
        for part in self._parts:
            found[part.source] = value = _value(part.code, scope)
            if value is not part.value and (part.is_shared or not _may_replace(part, value)):
                raise Unlike
            if type(value) not in (*_CONSTANTS, tuple, MethodType):
                pairs.add((id(part.value), id(value)))
        if any(ours != theirs and met & {ours, theirs} for ours, theirs in pairs):
            raise Unlike
        # Two of its parts are one object exactly where ours are.
        if not len(pairs) == len(dict(pairs)) == len({theirs for _, theirs in pairs}):
            raise Unlike
        own = [x for part in self._parts if (x := found[part.source]) is not part.value]
        self._require_unchanged(tx, root, own)
        return found

    def _require_unchanged(self, tx: Any, root: Source, values: Sequence[Any]) -> None:
        """Dynamo makes the frame's changes only later, so the real objects do not show them."""
        changed = [x for x in ledger_of(tx.output).changed if is_of_the_caller(x)]
        if any(_mentions(x.source, root) for x in changed):
            raise Unlike
        is_template, tracked = root is self.root, tx.output.side_effects.id_to_variable
        shared = {id(part.value) for part in self._parts if part.is_shared and is_template}
        reached = {id(tracked.get(id(x))) for x in values if id(x) not in shared} if changed else ()
        if any(id(x) in reached for x in changed):
            raise Unlike

    def guard(self, tx: Any, rebase: Callable[[Any], Any]) -> None:
        """Give a sibling all our guards. A tensor has got its own as it became an input."""
        for module, tables in self._hooks.items():
            create = functools.partial(no_hooks, tables=tuple(x.source.member for x in tables))
            new = Guard(rebase(module), create, user_stack=tables[0].guards[0].user_stack)
            tx.output.guards.add(new, collect_debug_stack=False)
        for part in self._others:
            source = rebase(part.source)
            for guard in part.guards:
                if guard.create_fn_name() == "TENSOR_MATCH":
                    continue
                create: Any = guard.create_fn
                if list(_sources_in(guard)):
                    named = create.keywords.items()
                    moved = {k: rebase(x) if isinstance(x, Source) else x for k, x in named}
                    create = functools.partial(create, **moved)
                new = Guard(source, create, user_stack=guard.user_stack)
                tx.output.guards.add(new, collect_debug_stack=False)
            if part.source in tx.output.guard_on_key_order:
                tx.output.guard_on_key_order.add(source)


def _scope(tx: Any, module: nn.Module) -> dict[str, Any]:
    frame = tx.output.root_tx
    return {"L": {**frame.f_locals, _ROOT: module}, "G": frame.f_globals, **_get_closure_vars()}


def _value(code: CodeType, scope: dict[str, Any]) -> Any:
    try:
        return eval(code, scope)
    except (AttributeError, LookupError, NameError):
        return _ABSENT


def _meaning(guard: Any) -> Any:
    """Dynamo often makes one guard twice."""
    create = guard.create_fn
    is_plain = isinstance(create, functools.partial) and list(create.keywords) == ["attr"]
    return (create.func, create.keywords["attr"]) if is_plain else create


def _sources_in(guard: Any) -> Iterator[Source]:
    return (x for x in getattr(guard.create_fn, "keywords", {}).values() if isinstance(x, Source))


def _may_replace(part: _Part, theirs: Any) -> bool:
    """Whether the part's guards, and whatever Dynamo reads without one, find the same in both."""
    ours, kinds = part.value, {guard.create_fn_name() for guard in part.guards}
    if not _is_alike(ours, theirs) or not kinds <= _ON_DATA:
        return False
    # In torch 2.10 the guard may be on the attribute itself, which both then have.
    asked = (
        getattr(x.create_fn, "keywords", {}).get("attr")
        for x in part.guards
        if x.create_fn_name() == "HASATTR"
    )
    if any(hasattr(ours, name) != hasattr(theirs, name) for name in asked if name):
        return False
    is_data = isinstance(ours, (*_CONSTANTS, tuple, list, dict, set, frozenset, torch.Tensor))
    return is_data or kinds <= _ON_OBJECTS


def _is_alike(a: Any, b: Any) -> bool:
    """What is inside of an object or a dict is left to its own sources."""
    if a is b:
        return True
    if (kind := type(a)) is not type(b):
        return False
    if kind in _CONSTANTS:
        return repr(a) == repr(b)
    if kind in (tuple, list, torch.Size):
        return len(a) == len(b) and all(map(_is_alike, a, b))
    if kind in (set, frozenset):
        return _is_alike(list(a), list(b))
    if isinstance(a, dict):
        order: Any = OrderedDict if isinstance(a, OrderedDict) else dict
        keys = zip(order.keys(a), order.keys(b), strict=False)
        is_equal = all(x is y or (type(x) in _CONSTANTS and _is_alike(x, y)) for x, y in keys)
        return dict.__len__(a) == dict.__len__(b) and is_equal
    if kind is MethodType:
        return a.__func__ is b.__func__ and _is_alike(a.__self__, b.__self__)
    if kind is functools.partial:
        return _is_alike(
            (a.func, a.args, a.keywords, vars(a)), (b.func, b.args, b.keywords, vars(b))
        )
    if isinstance(a, torch.Tensor):
        return kind in (torch.Tensor, nn.Parameter) and _traits(a) == _traits(b)
    if isinstance(a, nn.Module):
        return vars(a).keys() == vars(b).keys()
    # A function, a class or an object of a C type holds more than its attributes show.
    is_plain = kind.__new__ is object.__new__ and not isinstance(a, ModuleType)
    return is_plain and hasattr(a, "__dict__") and vars(a).keys() == vars(b).keys()


def _traits(x: torch.Tensor) -> object:
    if x.layout is not torch.strided or x.is_nested:
        return id(x)
    return x.dtype, x.device, x.shape, x.stride(), x.requires_grad, x.is_leaf


def _mentions(source: Source | None, root: Source) -> bool:
    try:
        return source is not None and root.name in source.name
    except NotImplementedError:  # What the frame has made for itself has a source without a name.
        return False
