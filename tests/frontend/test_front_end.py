"""What falls back and where, and that nothing outside a Program's own calls changes."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fulgurite
from fulgurite.frontend.backend import compile_graph


def compiled(model, **options):
    return fulgurite.lower(model, **options).run_passes("default")


def through_backend(model, **options):
    return torch.compile(model, backend="fulgurite", **options)


def through_another_backend(model, **options):
    """Ours is then first called when Dynamo has traced a frame in its own way."""
    return torch.compile(model, backend=lambda *given: compile_graph(*given), **options)


BACKENDS = pytest.mark.parametrize("wrap", [through_backend, through_another_backend])


def unsupported(x):
    x = x.sin()
    return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x[:1] - 1, (x,))


def broken(x):
    x = x.sin()
    print(end="")
    return x.cos()


def line(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def test_eager_graph_is_named_with_its_line():
    program = compiled(unsupported)
    program(torch.ones(2))
    (entry,) = program.explain().in_eager
    assert entry.startswith(f"a graph at {line(unsupported, 2)} in eager: the branches")


def test_backward_under_a_dispatch_mode_is_named():
    def function(x):
        return x.sin()

    program, x = compiled(function), torch.ones((), requires_grad=True)
    torch.autograd.grad(program(x), x, create_graph=True)
    assert not program.explain().in_eager and program.explain().derived
    y, strict = program(x), compiled(function, fallback=False)(x)
    with FlopCounterMode(display=False):
        y.backward()
        with pytest.raises(fulgurite.FellBack, match="dispatch mode"):
            strict.backward()
    (entry,) = program.explain().in_eager
    assert line(function, 1) in entry and "dispatch mode" in entry


def test_refused_call_has_no_effect():
    program, base = compiled(lambda x, y: x.add_(1) + y, fallback=False), torch.ones(4)
    with pytest.raises(fulgurite.FellBack, match="overlaps"):
        program(base[:3], base[1:])
    assert base.tolist() == [1] * 4


def test_programs_leave_dynamos_limit_to_other_backends():
    def function(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    graphs, x = [], torch.ones(2)
    with torch._dynamo.config.patch(recompile_limit=2):
        for _ in range(3):
            fulgurite.lower(function)(x)
        torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert len(graphs) == 2


def test_replicas_of_data_parallel_share_compiled_code():
    program, x = compiled(nn.Sequential(nn.Linear(2, 2), nn.Tanh())), torch.ones(2)

    def on_a_replica(scale):
        """As `nn.parallel.replicate` makes it, which needs several devices."""
        replica = program._replicate_for_data_parallel()
        replica._modules["0"] = layer = program[0]._replicate_for_data_parallel()
        layer.weight, layer.bias = program[0].weight * scale, program[0].bias * scale
        return replica(x)

    with ThreadPoolExecutor(2) as threads:
        outputs = list(threads.map(on_a_replica, (1, 2, 3)))
    expected = [(program[0](x) * scale).tanh() for scale in (1, 2, 3)]
    torch.testing.assert_close(outputs, expected)
    assert {y.grad_fn.name() for y in outputs} == {"CompiledBackward"}
    assert program.explain().compilations <= 2


def test_backend_guards_hooks_in_any_thread():
    def scenario():
        net, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(2)
        model = through_backend(lambda x: net(x))
        before = model(x)
        net[0].register_forward_hook(lambda module, args, y: y * 0)
        return before.grad_fn.name(), model(x).tolist()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(scenario).result() == ("CompiledBackward", [0, 0])


@BACKENDS
def test_backend_traces_as_faithfully_as_a_program(wrap):
    def function(x):
        return x.sum() + round(x.shape[0], -1) + torch.Tensor(x.shape).fill_(1).sum()

    model = wrap(function, dynamic=True)
    outputs = [model(torch.zeros(n, requires_grad=True)) for n in (14, 16)]
    assert outputs == [24, 36] and {y.grad_fn.name() for y in outputs} == {"CompiledBackward"}


@BACKENDS
def test_backend_keeps_a_custom_backward_under_a_transform(wrap):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda x: x.clone())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, grad: -grad)

    slope = wrap(lambda x: torch.func.grad(lambda x: Reverse.apply(x))(x))
    assert [slope(torch.ones(())).item() for _ in range(2)] == [-1, -1]
    assert hasattr(slope, "get_compiler_config"), "Dynamo is switched off"


@BACKENDS
def test_backend_follows_a_generator_that_is_used_before_the_first_graph(wrap):
    def function(x, source):
        shift = source.randint(0, 1000)
        print(end="")
        return x + shift

    def sums(function):
        source = random.Random(1)
        return [function(torch.zeros((), requires_grad=True), source) for _ in range(4)]

    assert (found := sums(wrap(function))) == sums(function)
    assert found[-1].grad_fn.name() == "CompiledBackward"


@pytest.mark.filterwarnings("ignore:.*global hooks")
@pytest.mark.parametrize("hook_comes_first", [False, True])
def test_backend_follows_global_hooks(hook_comes_first):
    net, x = nn.Tanh(), torch.ones((), requires_grad=True)
    model = through_backend(lambda x: net(x))
    hook_comes_first or model(x)
    for scale in (2, 3):
        with nn.modules.module.register_module_forward_hook(lambda *args, k=scale: args[2] * k):
            assert model(x) == x.tanh() * scale
    assert model(x).grad_fn.name() == "CompiledBackward"


def test_backend_takes_what_dynamo_alone_could_not_trace():
    def reads_in_a_branch(x):
        return torch.cond(x.sum() > 0, lambda x: x * x.sum().item(), torch.cos, (x,))

    assert through_backend(reads_in_a_branch)(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="invalid for input of size") as error:
        through_backend(lambda x: x.view(3))(torch.ones(2))
    assert error.type is RuntimeError
    square = through_backend(lambda x: x * x)
    assert torch.func.grad(square)(torch.tensor(3.0)) == 6
    assert fulgurite.explain(square).compilations == 1


def draws_in_a_loop(x):
    for _ in range(2):
        x = x + random.randint(0, 5)
    return x


def gives_a_zero_tensor(x):
    return torch.func.grad(lambda x: x.sgn().sum())(x)


@pytest.mark.parametrize("wrap", [compiled, through_backend, through_another_backend])
@pytest.mark.parametrize("function", [draws_in_a_loop, gives_a_zero_tensor])
def test_function_that_we_leave_to_eager_still_reaches_other_backends(wrap, function):
    graphs, ours = [], wrap(function)
    for _ in range(2):
        ours(torch.ones(2))
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    assert len(graphs) == 1


@pytest.mark.parametrize("stance", ["eager_then_compile", "aot_eager_then_compile"])
def test_backend_compiles_under_a_stance_that_delays_it(stance):
    model = through_backend(lambda x: x.sin())
    model(torch.ones(2))
    with torch.compiler.set_stance(stance):
        outputs = [model(torch.ones(n, requires_grad=True)) for n in (2, 3, 4)]
    assert outputs[-1].grad_fn.name() == "CompiledBackward"


def test_bug_of_fake_tensors_in_a_pass_is_not_hidden_by_a_graph_break():
    @fulgurite.module_pass
    def read_data(module):
        with torch._subclasses.FakeTensorMode():
            torch.ones(2).nonzero()

    with pytest.raises(Exception, match="nonzero"):
        fulgurite.lower(lambda x: x + 1).run_passes(read_data)(torch.ones(2))


def test_bug_in_a_correction_is_not_hidden_by_a_fallback(monkeypatch):
    monkeypatch.setattr("fulgurite.torch_internals.faithful.numpy_code._SCALARS", None)
    with pytest.raises(Exception, match="NoneType"):
        compiled(lambda x: x + 1)(torch.ones(2))


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_backend_takes_a_mode(mode):
    x = torch.ones(2, requires_grad=True)
    assert through_backend(lambda x: x.sin(), mode=mode)(x).grad_fn.name() == "CompiledBackward"


@pytest.mark.one_torch
def test_torch_and_dynamo_are_left_as_they_were():
    script = """if True:
        import sys, torch
        assert "fulgurite" not in sys.modules
        from torch._dynamo import config, convert_frame, variables
        state = lambda: (
            config.get_config_copy(), convert_frame.CatchErrorsWrapper.__call__,
            dict(vars(variables.TensorVariable)), torch.SymInt.__round__,
            convert_frame.ConvertFrameReturn,
        )
        before = state()
        torch.compile(lambda x: x + 1, backend="fulgurite", options={"pipeline": ""})(torch.ones(2))
        assert "fulgurite.frontend.backend" in sys.modules and state() == before
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
