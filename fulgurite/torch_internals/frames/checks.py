"""Dynamo's guards as questions, whose answers are the same wherever the guards would hold.

A guard takes what it expects from the objects that it is built on. So if another process has the
stored answers, it can have Dynamo build the same guards on its own objects.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch._dynamo.guards import GuardBuilder, _get_closure_vars
from torch._dynamo.source import ChainedSource  # pyright: ignore
from torch._guards import Guard
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

from fulgurite.torch_internals import dynamo, guards
from fulgurite.torch_internals.fingerprints import Fingerprints, NotStorable
from fulgurite.torch_internals.frames.watching import Watched
from fulgurite.torch_internals.siblings.hooks import no_hooks
from fulgurite.torch_internals.sparing import compiled

# Takes the fingerprints, a guard's object and its options.
Question = Callable[[Fingerprints, Any, Mapping[str, Any]], object]


def _nothing(prints: Fingerprints, x: Any, options: Any) -> None:
    """The outline of its object says all, or the guard's options hold what it expects."""


def _constant(prints: Fingerprints, x: Any, options: Any) -> str:
    return prints.constant(x)


def _keys(prints: Fingerprints, x: Any, options: Any) -> str:
    if x is pytree.SUPPORTED_NODES:  # Dynamo guards only its version.
        raise NotStorable("it reads the registry of pytrees")
    return prints.constant([*x.keys()])


def _sizes(prints: Fingerprints, x: Any, options: Any) -> list[int]:
    """The guard checks them too, but this tells sooner."""
    return [size for size, wanted in zip(x.shape, options["size"], strict=False) if wanted]


_KINDS: dict[Question, str] = {
    _nothing: """TYPE_MATCH NOT_NONE_MATCH WEAKREF_ALIVE DUPLICATE_INPUT NO_TANGENT_MATCH
        NOT_PRESENT_IN_GENERIC_DICT DICT_CONTAINS DICT_NOT_CONTAINS SET_CONTAINS SET_NOT_CONTAINS
        FAKE_TENSOR_MATCH SHAPE_ENV GRAD_MODE DETERMINISTIC_ALGORITHMS GLOBAL_STATE DEFAULT_DEVICE
        TORCH_FUNCTION_STATE DUAL_LEVEL FUNCTORCH_STACK_MATCH AUTOGRAD_SAVED_TENSORS_HOOKS
        FX_ANNOTATION _ambient _identity""",
    _constant: """CONSTANT_MATCH EQUALS_MATCH BOOL_MATCH NONE_MATCH ID_MATCH CLASS_MATCH
        MODULE_MATCH BUILTIN_MATCH FUNCTION_MATCH CLOSURE_MATCH FUNCTION_CODE_MATCH
        _same_sign_of_zero""",
    _keys: "DICT_KEYS_MATCH MAPPING_KEYS_CHECK ORDERED_DICT_KEYS_MATCH ORDERED_DICT_ORDER_MATCH",
    _sizes: "TENSOR_MATCH",
    lambda _, x, options: len(x): "SEQUENCE_LENGTH EMPTY_NN_MODULE_HOOKS_DICT",
    lambda _, x, options: [len(vars(x)[name]) for name in options["tables"]]: "_no_hooks",
    lambda _, x, options: hasattr(x, options["attr"]): "HASATTR",
}
_QUESTIONS = {kind: question for question, kinds in _KINDS.items() for kind in kinds.split()}
_OURS = {"_ambient": guards.ambient, "_same_sign_of_zero": dynamo.same_sign_of_zero}
_OURS["_no_hooks"] = no_hooks
_OURS["_identity"] = lambda builder, guard: builder.ID_MATCH(guard)


class Check(NamedTuple):
    source: Any
    kind: str
    options: dict[str, Any]

    def guard(self) -> Guard:
        if self.kind == "SHAPE_ENV":
            return Guard(self.source, functools.partial(_guard_sizes, **self.options))
        create = _OURS.get(self.kind) or getattr(GuardBuilder, self.kind)
        has_options = self.options and self.kind != "TENSOR_MATCH"
        return Guard(
            self.source, functools.partial(create, **self.options) if has_options else create
        )


def _guard_sizes(builder: Any, _: Any, conditions: list[str]) -> None:
    if conditions:
        scope = {**SYMPY_INTERP, **_get_closure_vars()}
        builder.add_python_lambda_leaf_guard_to_root(conditions, conditions, closure_vars=scope)


def checks_of(watched: Watched, values: "Values") -> list[Check]:
    """It drops no guard that checks anything."""
    found: dict[object, Check] = {}
    kinds = {create: kind for kind, create in _OURS.items()}
    kinds |= {getattr(GuardBuilder, kind, None): kind for kind in _QUESTIONS}
    for guard in sorted(watched.guards, key=Guard.sort_key):
        source, create = guard.originating_source, guard.create_fn
        kind = kinds.get(getattr(create, "func", create))
        if kind is None or getattr(create, "args", ()):
            raise NotStorable(f"the guard {guard.create_fn_name()} on {guard.name} cannot be kept")
        options = dict(getattr(create, "keywords", {}))
        options.pop("recompile_hint", None)
        if kind == "SHAPE_ENV":
            options = {"conditions": guard.code_list or []}
        elif kind == "TENSOR_MATCH":
            options = _extents(watched.extents.get(source))
        elif kind == "ID_MATCH" and id(values.of(source)) in watched.tracked:
            kind = "_identity"
        elif kind == "_same_sign_of_zero" and not _is_zero(values.of(source)):
            continue
        key = guard.name, kind, *(getattr(x, "name", None) or repr(x) for x in options.values())
        found.setdefault(key, Check(source, kind, options))
    return list(found.values())


def _is_zero(x: object) -> bool:
    return type(x) is float and x == 0


def _extents(stated: Any) -> dict[str, Any]:
    if stated is None:
        raise NotStorable("Dynamo knows a tensor by its address")
    return {
        name: [x if type(x) is int else None if x is None else x.node.maybe_as_int() for x in xs]
        for name, xs in stated.items()
        if name in ("size", "stride")
    }


class Values:
    """The objects that Dynamo's sources lead to from one frame."""

    def __init__(self, variables: Mapping[str, Any], globals: Mapping[str, Any]) -> None:
        self.scope = {**_get_closure_vars(), "L": variables, "G": globals}
        self._known: dict[str, Any] = {"": None}
        # The sources that have been read, each after its base.
        self.read: list[Any] = []

    def of(self, source: Any) -> Any:
        if (name := source.name) not in self._known:
            if isinstance(source, ChainedSource):
                base = self.of(source.base)
                if name not in self._known:  # Some sources only mark their base.
                    self._known[name] = eval(
                        compiled(source._name_template.format("base")), self.scope, {"base": base}
                    )
                    self.read.append(source)
            else:
                self._known[name] = eval(name, self.scope)
                self.read.append(source)
        return self._known[name]


def answers(checks: Iterable[Check], values: Values, prints: Fingerprints) -> Iterator[str]:
    """Also about each object on the way to a guarded one. `values` must have read nothing yet."""
    outlined = 0
    for source, kind, options in checks:
        if kind == "HASATTR" and not options:  # In torch 2.10 its source is the attribute.
            attribute = source if hasattr(source, "member") else source.base
            source, options = attribute.base, {"attr": attribute.member}
        x, parts = values.of(source), []
        if "source_b" in options:
            values.of(options["source_b"])
        while outlined < len(values.read):
            parts.append(prints.outline(values.of(values.read[outlined])))
            outlined += 1
        yield f"{'; '.join(parts)}: {_QUESTIONS[kind](prints, x, options)}"
