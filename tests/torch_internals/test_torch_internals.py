"""What Fulgurite assumes of each private name of PyTorch. A new release fails here first."""

import ast
import contextlib
import copy
import copyreg
import ctypes
import functools
import operator
import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fulgurite
from fulgurite import torch_internals as internals
from fulgurite.torch_internals import cuda_graphs, dispatcher, dynamo, guards, replays, transforms

aten = torch.ops.aten


def graph_of(function, *inputs):
    graphs = []
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(*inputs)
    return graphs[0]


def test_every_name_is_tested_here():
    public = {f"internals.{name}" for name in internals.__all__}
    for module in (dynamo, cuda_graphs, guards, replays):
        own = (
            n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__
        )
        names = (*getattr(module, "__all__", ()), *own)
        public |= {f"{module.__name__.rpartition('.')[2]}.{n}" for n in names if n[0] != "_"}
    nodes = ast.walk(ast.parse(Path(__file__).read_text()))
    assert not public - {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}


def test_pickling_a_tensor_is_no_patch_of_its_class(monkeypatch):
    holds = guards.NoNewPatch()
    copyreg._slotnames(torch.nn.Parameter)  # As pickle does.
    assert holds()
    monkeypatch.setattr(torch.Tensor, "cos", torch.sin)
    assert not holds() and pickle.loads(pickle.dumps(holds))()


def test_old_torch_is_refused_with_the_versions_that_work(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    with pytest.raises(ImportError, match=r"needs torch 2\.10 or later.* this is torch 2\.9\.1"):
        runpy.run_path(internals.version.__file__)


def test_function_for_compiled_autograd_still_gets_its_gradients_in_a_list():
    @internals.for_compiled_autograd
    class Boxed(internals.FreeingFunction):
        forward = staticmethod(lambda ctx, x: x + 0)
        backward = staticmethod(lambda ctx, given: seen.append(type(given)))

    seen, y = [], Boxed.apply(torch.ones((), requires_grad=True))
    y.backward()
    assert seen == [list if torch.__version__ >= "2.13" else torch.Tensor]
    assert not y.grad_fn._forward_cls.boxed_grads_call


def test_saved_tensor_is_given_other_data():
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(y := x + 0) or y)

    y = Same.apply(torch.ones(2, requires_grad=True))
    internals.replace_saved_tensor(y.grad_fn, 0, torch.zeros(2))
    (saved,) = y.grad_fn.saved_tensors
    assert saved.grad_fn is y.grad_fn and not saved.any()


def test_users_of_a_storage_are_counted():
    x = torch.ones(2)
    assert internals.is_held_only_by([x, x])
    alias = x.detach()
    assert not internals.is_held_only_by([x]) and internals.is_held_only_by([x, alias])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_onednn_says_which_halves_it_multiplies(dtype):
    x, answer = torch.ones(2, 2, dtype=dtype), internals.onednn_multiplies(dtype)
    assert type(answer) is bool
    if answer:
        assert torch.equal(torch.ops.mkldnn._linear_pointwise(x, x, None, "none", [], ""), 2 * x)


def test_operators():
    assert isinstance(aten.mm, internals.OpOverloadPacket) and isinstance(
        aten.mm.out, internals.OpOverload
    )
    assert isinstance(torch.ops.higher_order.cond, internals.HigherOrderOperator)
    assert [each.name for each in internals.schema(aten.mm.default).arguments] == ["self", "mat2"]
    assert internals.fast_call(aten.neg.default)(torch.ones(())) == -1
    assert (
        dispatcher.is_dispatched(aten.mm.default) and "aten.mm.out" in dispatcher.operator_names()
    )


def test_symbols_and_fakes():
    env = internals.ShapeEnv(allow_dynamic_output_shape_ops=False)
    size = internals.new_symbol(env, "n", 5, is_size=True)
    with internals.FakeTensorMode(shape_env=env), internals.enable_python_dispatcher():
        fake = torch.empty(size)
        with pytest.raises(internals.NEEDS_REAL_DATA):
            fake.nonzero()
        with internals.on_real_tensors():
            assert not isinstance(torch.ones(2), internals.FakeTensor)
    assert isinstance(fake, internals.FakeTensor) and internals.hint_of(size * 2) == 10
    assert size > 3 and env.guards[0].expr.free_symbols == {internals.expression_of(size)}


def test_dispatch_modes():
    class Passing(internals.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with Passing():
        assert internals.dispatch_modes_active()
        with internals.without_dispatch_modes():
            assert not internals.dispatch_modes_active()


def test_tensor_reinterpreted_is_a_new_one_on_the_same_storage():
    x = torch.arange(6.0)[1:].add_(0)
    handle = internals.handle_of(storage := x.untyped_storage())
    before, y = internals.uses_of_storage(handle), internals.reinterpret(x, (2, 2), (1, 2), -1)
    assert y.tolist() == [[0, 2], [1, 3]] and y.untyped_storage() is storage
    assert internals.uses_of_storage(handle) == before + 1 and internals.view_base(y) is None
    with torch.inference_mode():
        frozen = torch.ones(2)
        assert internals.reinterpret(frozen, (2,), (1,), 0).is_inference()
    assert internals.versions_of([x, y]) == [1, 0] == internals.versions_of([x, frozen])


def test_float_precision():
    settings = torch.backends.mkldnn.conv
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    seen = internals.float_precision("mkldnn", "conv")
    settings.fp32_precision = before
    assert (seen, internals.float_precision("mkldnn", "conv")) == ("bf16", before)


def test_holders_of_a_storage():
    tensor = internals.empty_on_cpu((4,), (1,), torch.float32)
    box = (tensor.untyped_storage(),)
    other, reference = internals.tensor_on(box[0], (2, 2), (1, 2), torch.int32), box[0]
    assert internals.holders(box) == (2, 1) and other.data_ptr() == tensor.data_ptr()
    assert internals.version_of(other) == 0 and internals.view_base(other) is None
    assert internals.shares_storage(tensor, other)
    del tensor, other, reference
    assert internals.holders(box) == (0, 0)


def test_versions_views_and_plain_storage():
    x = torch.zeros(2, dtype=torch.complex64)
    internals.copy_each([x], [x + 1])
    assert internals.version_of(x) == 1 and x[0] == 1 and internals.view_base(x[:1]) is x
    assert [internals.has_plain_storage(y) for y in (x, x.conj(), x.to_sparse())] == [
        True,
        False,
        False,
    ]


def test_calls_by_which_a_graph_changes_modes():
    def function(x):
        with torch.no_grad(), torch.autocast("cpu"):
            y = (x + 1).data @ x
        with torch.inference_mode():
            return y + 1

    targets = {node.target for node in graph_of(function, torch.ones(2, 2)).graph.nodes}
    assert {internals.SET_GRAD_ENABLED, internals.GET_DATA} <= targets
    assert {internals.ENTER_AUTOCAST, internals.EXIT_AUTOCAST} <= targets
    assert {internals.ENTER_INFERENCE_MODE, internals.EXIT_INFERENCE_MODE} <= targets


def test_modes_are_set_aside_and_restored():
    with internals.modes_restored():
        internals.ENTER_AUTOCAST("cpu")
        torch.set_grad_enabled(False)
        assert internals.any_autocast_enabled()
        with internals.without_autocast():
            assert not internals.any_autocast_enabled()
        with torch.inference_mode(), internals.autograd_available():
            assert (torch.ones(1, requires_grad=True) * 2).requires_grad
    assert torch.is_grad_enabled() and not internals.any_autocast_enabled()


def test_transforms_are_noticed():
    assert transforms.belongs_to_a_transform(torch._C._functorch._grad_increment_nesting)
    seen = [internals.in_transform()]
    torch.vmap(lambda x: seen.append(internals.in_transform()) or x)(torch.ones(2))
    with forward_ad.dual_level():
        assert [*seen, internals.in_transform()] == [False, True, True]


def test_autograd():
    class Noting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: kept.append(internals.backward_keeps_graph()))

    x, kept, saved = torch.ones((), requires_grad=True), [], []
    y = Noting.apply(x)
    y.backward(retain_graph=True)
    y.backward()
    assert kept == [True, False] and internals.has_python_backward(y)
    with internals.watching_saved_tensors(saved.append):
        assert not internals.has_python_backward(x.sin())
        with internals.apart_from_the_caller():
            x.cos()
    assert len(saved) == 1


def test_selective_checkpoint():
    contexts = functools.partial(create_selective_checkpoint_contexts, [aten.mm.default])
    function = lambda x: checkpoint(torch.sin, x, use_reentrant=False, context_fn=contexts)
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or (lambda x: [x])
    torch.compile(function, backend=backend)(torch.ones(2, requires_grad=True))
    (body,) = graphs[0].children()
    assert internals.is_selective(internals.checkpoint_contexts(body))
    keeps = internals.checkpoint_policy(body)
    assert keeps(None, aten.mm.default) and not keeps(None, aten.sin.default)


def test_global_hooks():
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert internals.has_global_module_hooks()
    assert not internals.has_global_module_hooks()


def test_unfaithful_rewrites_are_set_aside_and_put_back():
    x, before = torch.arange(16.0).view(1, 1, 4, 4), dict(aten.upsample_nearest2d.vec.py_kernels)
    with internals.with_eagers_kernels(), internals.enable_python_dispatcher():
        assert torch.equal(torch.nn.functional.interpolate(x, scale_factor=1.05), x)
    assert aten.upsample_nearest2d.vec.py_kernels == before


def test_profiler():
    with torch.profiler.profile() as profile, internals.profiled_as("ours"):
        assert internals.is_profiling()
    assert not internals.is_profiling() and "ours" in [event.name for event in profile.events()]


def test_openmp_runtime_is_pytorchs_own():
    assert all(internals.openmp_functions())
    assert ctypes.CFUNCTYPE(ctypes.c_int)(internals.openmp_functions()[2])() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
def test_a_preloaded_openmp_runtime_is_pytorchs_own(tmp_path):
    library, source = tmp_path / "libpreloaded.so", "int omp_get_num_threads() { return 77; }"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    code = (
        "import ctypes; from fulgurite.torch_internals import openmp_functions\n"
        "print(ctypes.CFUNCTYPE(ctypes.c_int)(openmp_functions()[2])())"
    )
    preloaded = {"LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | preloaded)
    assert int(printed) == 77


def as_traced(graph, examples):
    return graph


def hooked(function, backend, frame_hook=lambda code, convert: convert(), failures=None):
    failed = dynamo.FailedGuards()

    def report(failure):
        failed(failure)
        if failures is not None:
            failures.append(failed.take())

    return dynamo.compile_with_hook(
        function, backend, frame_hook, report, dynamic=None, fullgraph=False
    )


def test_frame_hook_sees_each_frame_and_may_leave_it_to_eager():
    seen, function = [], lambda x: x + 1
    compiled = hooked(function, as_traced, lambda code, _: seen.append(code) or dynamo.in_eager())
    assert compiled(torch.ones(())) == compiled(torch.ones(())) == 2
    assert seen == [function.__code__] * 2


@pytest.mark.parametrize("version", ["2.11.0a0", "2.11.0"])
def test_a_guard_gets_its_arguments_whatever_the_version_says(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    failures, backend = [], lambda graph, _: dynamo.guard_signs_of_zeros() or graph
    compiled = hooked(lambda x, zero: x * zero, backend, failures=failures)
    assert [compiled(torch.ones(()), zero).signbit() for zero in (0.0, -0.0)] == [False, True]
    assert failures


def test_guards_and_their_failures():
    failures, backend = [], lambda graph, _: dynamo.guard_signs_of_zeros() or graph
    compiled = hooked(lambda x, zero: x * zero, backend, failures=failures)
    assert [compiled(torch.ones(()), zero).signbit() for zero in (0.0, -0.0)] == [False, True]
    assert "zero" in failures[0]


def test_graph_breaks():
    def function(x):
        x = x + 1
        print(end="")
        return x

    with dynamo.collecting_graph_breaks() as messages:
        graph = graph_of(function, torch.ones(2))
    assert messages and dynamo.graph_break(graph)[0].startswith(__file__)
    torch.compiler.reset()
    with pytest.raises(dynamo.GraphBreak), dynamo.refusing_graph_breaks():
        graph_of(function, torch.ones(2))


def test_rest_of_a_function_is_told_from_its_start():
    def function(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x + 1

    seen = []
    hooked(function, lambda graph, _: seen.append(dynamo.follows_a_break()) or graph)(torch.ones(2))
    assert seen == [False, True]


def test_errors_of_the_model_and_of_the_backend_differ():
    with pytest.raises(dynamo.TorchRuntimeError):
        hooked(lambda x: x @ x, as_traced)(torch.ones(2, 3))
    with pytest.raises(dynamo.BackendCompilerFailed):
        hooked(lambda x: x + 1, lambda graph, _: 1 / 0)(torch.ones(2))


def test_error_of_the_model_is_told_from_a_graph_break():
    for function, is_models in ((lambda x: x @ x, True), (lambda x: print(x), False)):
        with (
            pytest.raises((dynamo.TorchRuntimeError, dynamo.GraphBreak)) as error,
            dynamo.refusing_graph_breaks(),
        ):
            hooked(function, as_traced)(torch.ones(2, 3))
        assert dynamo.is_error_of_the_model(error.value) == is_models
        assert dynamo.stack_of(error.value)[-1][0] == __file__
    assert "print" in dynamo.gist(str(error.value))


def test_backend_can_have_its_callback_hooked():
    seen, meanwhile = [], contextlib.nullcontext()

    def backend(graph, examples):
        callback = dynamo.running_callback()
        assert dynamo.is_tracing()
        seen.append(torch._dynamo.config.skip_nnmodule_hook_guards)
        if not isinstance(callback, dynamo.HookedCallback):
            assert not dynamo.is_fullgraph(callback)
            dynamo.start_over_with_hook(
                callback, lambda _, convert: convert(), dynamo.FailedGuards(), meanwhile
            )
        dynamo.guard_choice_of_attention(graph)
        raise dynamo.SkipFrame("it runs in eager")

    assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(())) == 2
    assert seen == [True, False] and not dynamo.is_tracing()


def test_only_one_backend_is_hooked_from_the_start(monkeypatch):
    frames = torch._dynamo.eval_frame
    monkeypatch.setattr(frames, "_optimize_catch_errors", frames._optimize_catch_errors)
    seen = []

    def note(graph, examples):
        seen.append(isinstance(dynamo.running_callback(), dynamo.HookedCallback))
        return graph

    ours = lambda *given: note(*given)
    hook = lambda _, convert: convert()
    dynamo.hook_from_the_start(ours, lambda _: (hook, dynamo.FailedGuards()))
    for backend in (ours, note):
        assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(())) == 2
    assert seen == [True, False]


def test_caller_of_a_frame_that_the_call_does_not_start_with():
    def rest(x):
        return x + 1

    def skipped(x):
        for _ in range(1):
            print(end="")
        return rest(x)

    seen = []
    for function in (lambda x: x + 1, skipped):
        hooked(function, lambda graph, _: seen.append(dynamo.eager_caller()) or graph)(
            torch.ones(2)
        )
    assert seen == [None, (__file__, skipped.__code__.co_firstlineno + 3)]


def test_stances():
    with torch.compiler.set_stance(force_backend="eager"):
        assert dynamo.is_backend_overridden()
    graphs = []
    compiled = hooked(lambda x: x + 1, lambda graph, _: graphs.append(graph) or graph)
    with torch.compiler.set_stance("eager_then_compile"):
        dynamo.call_without_delay(compiled, [torch.ones(2)], {})
    assert graphs and not dynamo.is_backend_overridden()


def test_leaves_of_containers():
    assert internals.tree_leaves({"a": (1, [2])}) == [1, 2]
    assert internals.tree_map(str, {"a": (1, [2])}) == {"a": ("1", ["2"])}


def test_redirected_calls():
    layer, x = torch.nn.Identity(), torch.ones(())
    with internals.calls_redirected(layer, lambda args, kwargs: layer(*args) + 1):
        assert layer(x) == 2 and copy.deepcopy(layer)(x) == 1
    assert layer(x) == 1


def test_plain_apply():
    class Triple(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 3 * x)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(internals.plain_apply(Triple)(x), x) == (3,)


def test_collectives_and_graphs_under_ddp(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        x, group = torch.ones(2, 600), torch.distributed.group.WORLD.group_name
        assert internals.wait_for(torch.ops._c10d_functional.all_reduce(x, "sum", group)).equal(x)
        graphs, layers = [], torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(3)))
        count = fulgurite.module_pass(keeps_values=True)(lambda module: graphs.append(module))
        options = {"pipeline": count}
        for compiled in (
            fulgurite.lower(layers).run_passes(count),
            torch.compile(layers, backend="fulgurite", options=options),
        ):
            torch.nn.parallel.DistributedDataParallel(compiled, bucket_cap_mb=1)(x)
        assert len(graphs) == 2
    finally:
        torch.distributed.destroy_process_group()


def test_position_in_a_tuple_stays_symbolic():
    shapes = internals.ShapeEnv()
    with internals.FakeTensorMode(shape_env=shapes):
        x, n = (
            torch.ones(2, 9, 4),
            shapes.create_symintnode(
                shapes.create_unspecified_symbol(3, torch._dynamo.source.ConstantSource("n")),
                hint=3,
            ),
        )
        view, index = internals.with_positions_selected(operator.getitem, (x, (..., n, None, 1)))
    assert view.shape == (2, 4) and index == (..., None, 1)
    assert internals.expression_of(n).free_symbols


def test_written_forward_fails_quietly(capsys):
    def backend(graph, examples):
        graph.recompile()
        return internals.written_forward(graph)

    with pytest.raises(IndexError):
        torch.compile(lambda x: x[x] + 1, backend=backend)(torch.tensor([5]))
    assert "FX-traced" not in capsys.readouterr().err


def test_guards_on_the_state_of_the_process():
    state, failures = {"a": 0, "b": 0}, []

    def stays(name):
        return lambda value=state[name]: state[name] == value, f"{name} has stayed"

    def frame_hook(code, convert):
        with guards.guarding(*stays("a")):
            return convert()

    compiled = hooked(
        lambda x: x + 1, lambda graph, _: guards.guard(*stays("b")) or graph, frame_hook, failures
    )
    for name in ("a", "b", "a"):
        state[name] += 1
        compiled(torch.ones(()))
    assert len(failures) == 3 and "b has stayed" in failures[0]


def test_a_guard_goes_to_the_frame_that_is_revisited():
    with guards.revisiting(visit := guards.Revisit({}, {}, [])):
        assert guards.revisited() is visit
        guards.guard(lambda: False, "never")
    assert guards.revisited() is None
    assert [(holds({}), text) for holds, text in visit.guards] == [(False, "never")]


def test_our_guards_are_functions_that_a_stored_frame_can_name():
    makers = []

    def backend(graph, examples):
        guards.guard(bool, "never")
        dynamo.guard_signs_of_zeros()
        found = torch._guards.TracingContext.get().guards_context.dynamo_guards
        makers.extend(getattr(guard.create_fn, "func", guard.create_fn) for guard in found)
        raise NotImplementedError

    with pytest.raises(dynamo.BackendCompilerFailed):
        torch.compile(lambda x, zero: x + zero, backend=backend, dynamic=False)(torch.ones(1), 0.0)
    assert {guards.ambient, dynamo.same_sign_of_zero} <= set(makers)


def test_our_settings_of_dynamo_are_undone():
    with dynamo.our_config():
        assert not torch._dynamo.config.skip_nnmodule_hook_guards
    assert torch._dynamo.config.skip_nnmodule_hook_guards


@pytest.mark.cuda
def test_a_busy_device_goes_on_with_its_stream():
    x = torch.ones(2, device="cuda")
    cuda_graphs.keep_busy(x.device, 1000)
    assert x.sum().item() == 2


def test_signs_of_a_replay():
    def signs(*_):
        seen.append(
            (
                replays.may_be_recomputed(),
                replays.in_backward(),
                cuda_graphs.has_saved_tensor_hooks(),
            )
        )

    class Watch(internals.FreeingFunction):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return signs() or x * 1

        @staticmethod
        def backward(ctx, grad):
            Watch.free_saved(ctx)
            with pytest.raises(RuntimeError, match="second time"):
                _ = ctx.saved_tensors
            return signs()

    seen = []
    Watch.apply(torch.ones((), requires_grad=True)).backward()
    for context in (torch.autograd.graph.save_on_cpu(), torch.inference_mode()):
        with context:
            signs()
    assert seen == [(True, False, False), (False, True, False), (True, False, True), (False,) * 3]


def test_float_that_comes_in_a_tensor():
    def backend(graph, _):
        seen.append([internals.boxed_float(x) for x in graph.graph.find_nodes(op="placeholder")])
        return graph

    seen = []
    torch.compile(lambda x, k: x * k, backend=backend, dynamic=True)(torch.ones(()), 0.5)
    assert [internals.hint_of(x) for x in seen[0] if x is not None] == [0.5]


def test_module_that_delegates():
    class Outer(internals.DelegatingModule):
        def _delegate(self):
            return inner

        def _around_replica(self, model):
            return model

    inner = torch.nn.Linear(1, 1, bias=False)
    Outer().double().load_state_dict({"weight": torch.ones(1, 1)})
    assert inner.weight.dtype == torch.float64 and inner.weight.item() == 1
    assert type(Outer()._replicate_for_data_parallel()) is torch.nn.Linear


@pytest.mark.cuda
def test_pool_that_is_not_being_recorded_stays_usable():
    graph, x = torch.cuda.CUDAGraph(), torch.ones(2, device="cuda")
    cuda_graphs.clear_cublas_workspaces()
    with torch.cuda.graph(graph):
        y = x + 1
    cuda_graphs.abandon_pool(x.device, graph.pool())
    graph.replay()
    assert y.tolist() == [2, 2]


def test_conditions_on_a_symbol_hold_its_guards_and_its_range():
    size = internals.new_symbol(internals.ShapeEnv(), "size", 6, is_size=True)
    assert size % 2 == 0
    symbol = internals.expression_of(size)
    conditions = internals.conditions_on(size)
    assert [all(x.subs(symbol, n) for x in conditions) for n in (0, 4, 5)] == [False, True, False]
