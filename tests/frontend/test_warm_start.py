"""A new Program stands for a new process here: it shares nothing with the last but the cache."""

import abc
import functools
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulgurite
from fulgurite import targets
from fulgurite.frontend.warm import environment
from fulgurite.ir import defined
from fulgurite.passes.fusion import fuse
from fulgurite.runtime import scalars
from fulgurite.runtime.c import compiler
from fulgurite.torch_internals.fingerprints import Fingerprints

ALL, PASSES, NOTHING = ("Dynamo", "passes"), ("passes",), ()
MODEL = """
import dataclasses, enum, functools, os, torch
from torch import nn
SCALE = 2.0
class Mode(enum.Enum):
    UP = 1.0
@dataclasses.dataclass
class Options:
    shift: float = 1.0
def helper(x, power=2, *, bias=0.0):
    return x**power + bias + max(1, 2)
def times(factor):
    return lambda self, x: x * factor
class Base(nn.Module):
    gain = 3.0
    def act(self, x): return x.sin()
class Model(Base):
    grow = times(1.5)
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(3, 3); self.b = nn.Linear(3, 3)
        self.eps = 0.5; self.names = ["a", "b"]; self.bound = functools.partial(helper, power=3)
    @property
    def twice(self): return 2
    def forward(self, x):
        for name in self.names: x = getattr(self, name)(x)
        x = self.grow(self.act(x)) * self.gain * SCALE * Mode.UP.value + Options().shift + self.eps
        x = helper(x) + self.bound(x) * self.twice + (self.a.weight is self.b.weight)
        x = x + hasattr(torch.nn.functional, "extra") + getattr(self, "more", 0)
        return x + len(os.environ.get("FOR_THE_MODEL", ""))
"""
# None moves a line, which would be enough to compile again.
EDITS = {
    "global": ("SCALE = 2.0", "SCALE = 4.0"),
    "enum": ("UP = 1.0", "UP = 2.0"),
    "field": ("shift: float = 1.0", "shift: float = 2.0"),
    "default": ("power=2,", "power=4,"),
    "named default": ("bias=0.0", "bias=1.0"),
    "helper": ("x**power + bias", "x**power * bias"),
    "hidden builtin": ("SCALE = 2.0", "SCALE = 2.0; max = min"),
    "closure": ("times(1.5)", "times(2.5)"),
    "class attribute": ("gain = 3.0", "gain = 5.0"),
    "inherited method": ("x.sin()", "x.cos()"),
    "overridden method": ("times(1.5)", "times(1.5); act = times(2.0)"),
    "method of the instance": ("self.eps = 0.5", "self.eps = 0.5; self.act = torch.tanh"),
    "attribute": ("self.eps = 0.5", "self.eps = 1.5"),
    "new attribute": ("self.eps = 0.5", "self.eps = 0.5; self.more = 1"),
    "order": ('["a", "b"]', '["b", "a"]'),
    "partial": ("power=3", "power=1"),
    "property": ("return 2", "return 3"),
    "tied weights": ("self.eps = 0.5", "self.eps = 0.5; self.b.weight = self.a.weight"),
    "layer": ("self.b = nn.Linear(3, 3)", "self.b = nn.Linear(3, 3, False)"),
    "hook": ("self.eps = 0.5", "self.eps = 0.5; self.a.register_forward_hook(lambda *x: -x[2])"),
}
CHANGES = {
    "environment": lambda patch: patch.setenv("FOR_THE_MODEL", "x"),
    "new member": lambda patch: patch.setattr(F, "extra", 1, raising=False),
    "layer of torch": lambda patch: patch.setattr(nn.Linear, "forward", lambda self, x: x),
    "method of Tensor": lambda patch: patch.setattr(torch.Tensor, "sin", torch.Tensor.cos),
}


@pytest.fixture(autouse=True)
def _warm(monkeypatch):
    monkeypatch.delenv("FULGURITE_WARM_START")
    monkeypatch.setattr(defined, "_defined", 0)


@pytest.fixture
def empty(monkeypatch, tmp_path):
    monkeypatch.setenv("FULGURITE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def model_of(source):
    module = sys.modules.setdefault("edited", types.ModuleType("edited"))
    vars(module).clear()
    vars(module)["__name__"] = "edited"
    exec(compile(source, "edited.py", "exec"), vars(module))
    torch.manual_seed(0)
    return module.Model()


def observe(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y.sum(), x)


def start(function, pipeline="", x=None, **options):
    """What the first step of a new Program has skipped. It has to agree with eager."""
    x = torch.linspace(0, 1, 6).view(2, 3) if x is None else x
    program = fulgurite.lower(function, **options)
    program = program.run_passes(pipeline) if pipeline else program
    torch.testing.assert_close(observe(program, x), observe(function, x))
    start.program = program
    return program.graphs[-1].skipped


def stored(function, *arguments, **options):
    if start(function, *arguments, **options) != ALL:
        assert start(function, *arguments, **options) == ALL
    return start.program


def plain(x):
    return (x * 2).sin()


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edit_of_the_model_is_seen(edit):
    stored(model_of(MODEL))
    assert edit[0] in MODEL
    assert start(model_of(MODEL.replace(*edit))) == NOTHING


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_change_around_the_model_is_seen(change, monkeypatch):
    stored(model_of(MODEL))
    change(monkeypatch)
    assert start(model_of(MODEL)) != ALL


UNGUARDED = """
import abc, builtins, enum, torch
class Kind(abc.ABC): pass
class Narrow(Kind): pass
class Thing:
    def __repr__(self): return "x" * K
class Lenient(enum.Enum):
    A, B = 1, 2
    _missing_ = classmethod(lambda cls, _: cls(K))
def helper(x: int): pass
K, thing, weight, builtins.ADDED = 1, Thing(), torch.ones(3, requires_grad=True) * 1, 1
def Model(): return lambda x: x * (1 + {})
"""
READS = {
    "isinstance(thing, Kind)": "Narrow.register(Thing)",
    "isinstance(x, Kind)": "Kind.register(torch.Tensor)",
    "len(str(thing))": "K = 2",
    "Lenient(7).value": "K = 2",
    "(helper.__annotations__['x'] is int)": "helper.__annotations__['x'] = str",
    "weight.retains_grad": "weight.retain_grad()",
    "ADDED": "builtins.ADDED = 2",
}


@pytest.mark.parametrize("read", READS)
def test_what_dynamo_reads_without_a_guard_is_seen(read, monkeypatch):
    monkeypatch.setattr("builtins.ADDED", 1, raising=False)
    for edit in "", READS[read]:
        function, x = model_of(UNGUARDED.format(read) + edit), torch.ones(2)
        torch.testing.assert_close(fulgurite.lower(function)(x), function(x))


HELPERS = {
    "function": (nn._reduction, "get_enum", lambda _: 2),
    "member of a lazy module": (
        torch._VF,
        "broadcast_tensors",
        lambda pair: (pair[0] * 2, pair[1]),
    ),
    "helper of a folded function": (nn.modules.utils, "repeat", lambda x, n: (x + 1,) * n),
}


@pytest.mark.parametrize("name", HELPERS)
def test_patch_of_a_private_helper_is_seen(name, monkeypatch):
    def function(x):
        return F.mse_loss(x, x.detach().cos()) * nn.modules.utils._pair(2)[0]

    stored(function)
    owner, attribute, replacement = HELPERS[name]
    monkeypatch.setitem(vars(owner), attribute, replacement)
    assert start(function) == NOTHING


def test_patch_is_seen_that_differs_only_in_what_it_holds(monkeypatch):
    """One decorator has made both operators."""

    def function(x):
        return 2 - x

    stored(function)
    monkeypatch.setattr(torch.Tensor, "__rsub__", torch.Tensor.__rpow__)
    assert start(function) == NOTHING


@pytest.mark.one_torch
def test_patch_of_a_property_is_seen(monkeypatch):
    def function(x):
        return x.T + 1

    stored(function)
    monkeypatch.setattr(torch.Tensor, "T", property(torch.sin))
    x = torch.ones(2, 3)
    torch.testing.assert_close(fulgurite.lower(function)(x), x.sin() + 1)


def test_restored_guards_see_what_an_abstract_class_adopts():
    def function(x):
        return x * (1 + isinstance(x, adopter))

    adopter = abc.ABCMeta("Adopter", (), {})
    program = stored(function)
    adopter.register(torch.Tensor)
    torch.testing.assert_close(observe(program, x := torch.ones(2, 3)), observe(function, x))


def test_sdpa_kernel_inside_of_a_program_is_stored():
    def function(x):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(x, x, x)

    assert [start(function) for _ in range(2)] == [NOTHING, ALL]


def test_hook_on_a_copied_layer_is_seen():
    def function(x):
        for layer in layers:
            x = layer(x)
        return x

    layers = [nn.Sequential(*(nn.Tanh() for _ in range(8))) for _ in range(3)]
    program = stored(function)
    layers[2][7].register_forward_hook(lambda *given: -given[2])
    torch.testing.assert_close(observe(program, x := torch.ones(2, 3)), observe(function, x))
    assert start(function) != ALL


def test_restored_guards_tell_objects_apart():
    def function(x):
        return x * (2 if pair[0] is pair[1] else 3)

    pair = [nn.ReLU(), nn.ReLU()]
    program, pair[1] = stored(function), pair[0]
    torch.testing.assert_close(observe(program, x := torch.ones(2, 3)), observe(function, x))


def test_restored_host_code_lets_an_op_import(monkeypatch):
    """Anomaly mode imports `traceback` from C++. Only an `eval` gives a namespace its builtins."""
    stored(plain)
    monkeypatch.delitem(scalars.NAMESPACE, "__builtins__", raising=False)
    program = fulgurite.lower(plain)
    with torch.autograd.set_detect_anomaly(True):
        observe(program, torch.ones(2, 3))
    assert program.graphs[0].skipped == ALL


def test_what_dynamo_folds_is_asked_again(monkeypatch):
    def function(x):
        return x + torch.distributed.get_rank()

    group = types.SimpleNamespace(rank=lambda: 0)
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_get_default_group", lambda: group)
    stored(function)
    group.rank = lambda: 1
    assert start(function) == NOTHING


def test_cache_of_a_function_is_filled_and_heeded():
    state = types.SimpleNamespace(factor=2)
    factor = functools.cache(lambda: state.factor)

    def function(x):
        return x * factor()

    stored(function)
    factor.cache_clear()
    (program := fulgurite.lower(function))(torch.ones(2, 3, requires_grad=True))
    assert program.graphs[0].skipped == ALL and factor.cache_info().currsize == 1
    factor.cache_clear()
    state.factor = 3
    factor()
    state.factor = 2
    assert start(function) != ALL


def test_address_is_never_stored():
    assert [start(lambda x: x + (id(plain) in {0: 0})) for _ in range(2)][1] == ALL
    for _ in range(2):
        assert (program := fulgurite.lower(lambda x: (x + 1, id(plain))))(torch.ones(1))
        assert program.graphs[0].skipped != ALL


def test_restored_guards_hold_for_later_calls():
    program, x = stored(model := model_of(MODEL)), torch.ones(2, 3)
    assert program.graphs[0].weights.keys() == dict(model.named_parameters()).keys()
    for count, change in enumerate([lambda: None, model.names.reverse, model.double], 1):
        change()
        x = x.to(model.a.weight.dtype)
        torch.testing.assert_close(observe(program, x), observe(model, x))
        assert len(program.graphs) == count


def test_sizes_become_symbols_as_in_a_cold_start(empty):
    def halves(x):
        return x.sin() * 2 if x.shape[0] % 2 else x.cos()

    for skipped in NOTHING, ALL:
        program = fulgurite.lower(halves)
        for rows in 3, 5, 7, 4, 6:
            torch.testing.assert_close(program(x := torch.randn(rows, 2)), halves(x))
        assert [graph.skipped for graph in program.graphs] == [skipped] * 3
        assert len(program.explain().recompiles) == 2


def test_assumptions_of_the_passes_become_guards(empty):
    def function(x):
        torch._dynamo.graph_break()
        return x.sin()

    @fulgurite.module_pass(keeps_values=True)
    def assume_small(module):
        from fulgurite.ir import shape_env, sizes

        shape_env.ShapeEnv(module).assume(sizes.call("le", sizes.symbol("s0"), 4))

    for skipped in NOTHING, PASSES:
        assert start(function, [assume_small, "cse"], torch.ones(3), dynamic=True) == skipped
        with pytest.raises(AssertionError, match="breaks the assumption"):
            start.program(torch.ones(5, requires_grad=True))


def test_restored_graph_has_its_ir_its_report_and_second_derivatives(empty):
    def function(x):
        return plain(x).cumsum(0)

    start(function, "default")
    cold, warm, x = start.program, stored(function, "default"), torch.randn(2, 3)
    texts = [fulgurite.format_module(each.ir, locations=True) for each in (cold, warm)]
    assert texts[0] == texts[1]
    assert str(cold.graphs[0].captured) == str(warm.graphs[0].captured)
    assert "fused_mul_sin(symbols" in warm.graphs[0].executable.host_code
    before, after = (each.explain().graphs[0] for each in (cold, warm))
    assert (after.kernels, after.unfused) == (before.kernels, before.unfused) and after.unfused

    def second(function):
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    x.requires_grad_()
    torch.testing.assert_close(second(stored(function, "default")), second(function))


def test_restored_program_can_be_saved_and_rewritten(tmp_path):
    program, x = stored(model := nn.Linear(3, 3)), torch.randn(2, 3, requires_grad=True)
    program.save(tmp_path / "saved")
    for other in fulgurite.load(tmp_path / "saved"), program.run_passes("cse"):
        torch.testing.assert_close(observe(other, x), observe(model, x))


def test_restored_graph_raises_eagers_error_after_eagers_writes():
    def function(x, counter, index):
        counter.add_(1)
        return x[index]

    for _ in range(2):
        program, counter = fulgurite.lower(function), torch.zeros(1)
        program(torch.ones(3), counter, torch.tensor([1]))
    assert program.graphs[0].skipped == ALL
    with pytest.raises(IndexError, match="out of bounds"):
        program(torch.ones(3), counter, torch.tensor([7]))
    assert counter.item() == 2


def test_graph_breaks_and_the_backend_skip_the_passes(empty):
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    assert [start(broken, "cse") for _ in range(2)] == [NOTHING, PASSES]
    for phase in "passes", "loading":
        torch.compiler.reset()
        compiled = torch.compile(plain, backend="fulgurite", options={"pipeline": "cse"})
        torch.testing.assert_close(compiled(torch.ones(2)), plain(torch.ones(2)))
        phases = fulgurite.explain(compiled).graphs[0].compile_seconds
        assert phase in phases and ("passes" in phases) == (phase == "passes")


@pytest.mark.parametrize(
    "decorate", [torch.compiler.assume_constant_result, torch.compiler.allow_in_graph]
)
def test_function_that_dynamo_takes_on_trust_runs_again(decorate):
    state = types.SimpleNamespace()
    factor = decorate(lambda: state.factor * torch.ones(()) if state.is_tensor else state.factor)
    state.is_tensor = decorate is torch.compiler.allow_in_graph
    for state.factor in 2.0, 3.0:
        assert start(lambda x: x * factor()) == NOTHING


def test_class_with_a_method_that_dynamo_skips_is_the_same_at_another_address():
    def define():
        class Cache:
            @torch.compiler.disable
            def update(self): ...

        return Cache

    first, second = define(), define()
    assert Fingerprints(frozenset()).definition(first) == Fingerprints(frozenset()).definition(
        second
    )


def test_users_pass_always_runs_and_what_follows_is_stored(empty):
    factors = iter([2.0, 2.0, 3.0])

    @fulgurite.rewrite(fulgurite.aten("sin"))
    def scale(op, x):
        return fulgurite.aten("mul.Tensor")(x, next(factors))

    for factor, skipped in (2, NOTHING), (2, PASSES), (3, NOTHING):
        program = fulgurite.lower(lambda x: x.sin()).run_passes([scale, "cse"])
        assert program(torch.ones(())) == factor and program.graphs[0].skipped == skipped
        assert program.explain().matches == {"scale": 1}


def test_pipeline_and_check_are_heeded():
    stored(plain, "autodiff,rematerialize")
    assert start(plain, "autodiff,rematerialize{budget=1.0}") == NOTHING
    program = fulgurite.lower(plain).run_passes("autodiff,rematerialize", check=True)
    observe(program, torch.ones(2, 3))
    assert program.graphs[0].skipped == NOTHING


def test_rule_and_custom_op_compile_again():
    stored(plain)
    op = torch.library.custom_op("warm::same", torch.clone, mutates_args=(), schema=SCHEMA)
    op.register_fake(torch.empty_like)
    for _ in range(2):
        (program := fulgurite.lower(lambda x: op(x)))(torch.ones(2))
        assert program.graphs[0].skipped == NOTHING
    fulgurite.decomposition(fulgurite.aten("sin"))(lambda out, x: fulgurite.prim.sin(x))
    assert [start(plain), start(plain)] == [NOTHING] * 2


SCHEMA = "(Tensor x) -> Tensor"
SURROUNDINGS = {
    "patched pass": lambda patch: patch.setattr(fuse.Fuse, "apply", lambda *_: None),
    "target": lambda patch: patch.setattr(targets, "third_party", lambda: ["other"]),
    "torch": lambda patch: patch.setattr(torch.version, "git_version", "another"),
    "variable": lambda patch: patch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41"),
    "setting": lambda patch: (
        # Importing PyTorch's operator database freezes these flags.
        patch.setitem(
            torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", True
        ),
        patch.setattr(torch.backends.mkldnn, "enabled", False),
    ),
    "C compiler": lambda patch: patch.setenv("CC", "cc -DOTHER"),
    "processor": lambda patch: patch.setattr(
        environment, "named_compiler", lambda: compiler.Compiler(("cc",), "#define __AVX512F__")
    ),
    "switch": lambda patch: patch.setenv("FULGURITE_WARM_START", "0"),
}


@pytest.mark.parametrize("change", SURROUNDINGS.values(), ids=SURROUNDINGS)
def test_change_of_the_compiler_or_its_surroundings_is_seen(change, monkeypatch):
    stored(plain)
    change(monkeypatch)
    assert start(plain) == NOTHING


@pytest.mark.parametrize(
    ("mode", "skipped"),
    [
        (lambda: torch.autocast("cpu"), NOTHING),
        (lambda: torch._dynamo.config.patch(specialize_float=True), PASSES),
        (lambda: torch.device("cpu"), PASSES),
    ],
)
def test_mode_of_torch_is_seen(mode, skipped):
    def function(x):
        return x @ x.t()

    stored(function)
    with mode():
        assert start(function) == skipped


def test_new_source_and_new_packages_are_seen(monkeypatch, tmp_path):
    """What changes while a process runs may not be the code that it has imported."""
    monkeypatch.setattr(environment, "_PACKAGE", tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    keys = set()
    for name, text in ("a.py", "1"), ("a.py", "2"), ("other-1.0.dist-info", ""):
        monkeypatch.setattr(fulgurite, "_IMPORTED_AT", 0)
        (tmp_path / name).write_text(text)
        with pytest.raises(environment.NotStorable, match="since this process started"):
            environment.environment_key()
        monkeypatch.setattr(fulgurite, "_IMPORTED_AT", 1 << 63)
        environment._contents.cache_clear()
        keys.add(environment.environment_key())
    assert len(keys) == 3


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_bytes(b"\0" * 99)])
def test_any_entry_may_be_lost_or_damaged(spoil, empty):
    start(plain)
    entries = (path for path in empty.iterdir() if not path.name.startswith("seen"))
    trace, artifact = sorted(entries, key=lambda path: "-" not in path.name)
    spoil(trace)
    assert [start(plain), start(plain)] == [PASSES, ALL]
    spoil(artifact)
    assert [start(plain), start(plain)] == [NOTHING, ALL]


SCRIPT = """
import sys, torch, fulgurite
from torch import nn
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Flatten(2))
        self.head = nn.Linear(256, 256)
    def forward(self, x):
        x = self.head(self.features(x)).unsqueeze(1)
        return nn.functional.dropout(nn.functional.scaled_dot_product_attention(x, x, x), 1e-9)
device, pipeline = sys.argv[1:]
model, x = Model().to(device), torch.randn(2, 8, 18, 18, device=device)
program = fulgurite.lower(model).run_passes(pipeline)
early = "xdsl" in sys.modules
steps = (call(x).square().mean() for call in (program, model))
torch.testing.assert_close(*(torch.autograd.grad(y, model.head.weight) for y in steps))
assert early == ("xdsl" in sys.modules), "a cold start imports the compiler before its first step"
print(*program.graphs[0].skipped, "xdsl" in sys.modules, program.explain().fusions > 0)
"""


def run_twice(*arguments):
    command = [sys.executable, "-c", SCRIPT, *arguments]
    seeds = ({"PYTHONHASHSEED": seed} for seed in "12")
    return [subprocess.check_output(command, env=os.environ | x, text=True).split() for x in seeds]


@pytest.mark.one_torch
def test_next_process_imports_no_xdsl():
    assert run_twice("cpu", "default") == [["True", "True"], [*ALL, "False", "True"]]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "target",
    [pytest.param(x, marks=getattr(pytest.mark, x)) for x in ("triton", "nvfuser")],
)
def test_kernels_of_a_device_are_stored(target, empty):
    pipeline, x = f"default{{target={target}}},cuda-graphs", torch.randn(2, 3, device="cuda")
    program = stored(plain, pipeline, x)
    for _ in range(3):
        torch.testing.assert_close(observe(program, x), observe(plain, x))
    assert {kernel.target for kernel in program.explain().graphs[0].kernels} == {target}
