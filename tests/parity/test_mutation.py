"""In-place updates of inputs, views and aliased arguments."""

import pytest
import torch
import torch.nn.functional as F
from parity.harness import (
    layout,
    leaf,
    parity,
    raised,
    torch_before,
)


@parity
def test_foreach_update_is_not_dead_code(compile, device):
    """A list-wise in-place operator whose result is unused still runs."""

    def update(values, deltas):
        torch._foreach_add_(values, deltas, alpha=-0.5)

    values = [torch.randn(n, device=device) for n in (2, 3)]
    return compile(update)(values, [v.cos() for v in values]), values


@parity(rejects=True)
def test_inplace_on_leaf_raises(compile, device):
    """Updating a leaf that requires grad raises and leaves it untouched."""
    add = compile(lambda x: x.add_(1))
    copy = compile(lambda x, source: x.copy_(source))
    plain = torch.randn(3, device=device)
    leaf = torch.randn(3, device=device, requires_grad=True)
    add(plain)
    copy(plain, plain.cos())
    return raised(lambda: add(leaf)), raised(lambda: copy(leaf, plain)), leaf, plain


@parity
def test_inplace_on_leaf_under_no_grad(compile, device):
    """A function decorated with no_grad may update a leaf that requires grad."""

    @torch.no_grad()
    def bump(x):
        return x.add_(1)

    x = torch.randn(2, 3, device=device, requires_grad=True)
    y = compile(bump)(x)
    return x, y, y is x, x.is_leaf, torch.is_grad_enabled()


@parity(rejects=True)
def test_inplace_on_leaf_follows_callers_grad_mode(compile, device):
    """The same update is allowed under the caller's no_grad and refused outside."""
    f = compile(lambda x: x.mul_(2))
    x = torch.randn(3, device=device, requires_grad=True)
    with torch.no_grad():
        f(x)
    return raised(lambda: f(x)), x


@parity
def test_inplace_after_cast(compile, device):
    """An update after a cast reaches the input only if the cast was a no-op."""
    f = compile(lambda x: x.double().sin_())
    single = torch.rand(2, 3, device=device)
    double = torch.rand(2, 3, device=device, dtype=torch.float64)
    return f(single), single, f(double), double


@parity
def test_copy_into_intermediate(compile, device):
    """An explicit copy into an intermediate tensor leaves the input alone."""

    def f(x):
        wide = x.double()
        return wide.copy_(wide.sin())

    x = torch.rand(2, 3, device=device)
    return compile(f)(x), x


@parity
def test_updated_input_is_returned_itself(compile, device):
    """An input updated by an in-place operator comes back as the same object."""

    def f(x):
        x.sin_()
        return x

    x = torch.rand(2, 2, device=device, dtype=torch.float64)
    y = compile(f)(x)
    return x, y, y is x


@parity
def test_copied_into_input_is_returned_itself(compile, device):
    """An input updated by an explicit copy comes back as the same object."""

    def f(x):
        x.copy_(x.sin())
        return x

    x = torch.rand(2, 2, device=device, dtype=torch.float64)
    y = compile(f)(x)
    return x, y, y is x


@parity
def test_successive_updates_of_one_input(compile, device):
    """Each reader sees the value of its time, and the input keeps the last one."""

    def f(x):
        first = x * 2
        x.abs_()
        second = x * 2
        x.sub_(3)
        return first, second, x * 2

    x = torch.randn(3, 4, device=device)
    return compile(f)(x), x


@parity(fallback=True)
def test_argument_is_slice_of_other_argument(compile, device):
    """Updates through a tensor and through its slice happen in program order."""

    def f(whole, part):
        whole.sub_(2)
        part.mul_(3)
        return whole.sum(), part.sum()

    x = torch.arange(6.0, device=device)
    return compile(f)(x, x[1:4]), x


@parity(fallback=True)
def test_arguments_start_to_overlap(compile, device):
    """A call with overlapping arguments may follow one with disjoint arguments."""

    def f(a, b):
        a.add_(10)
        return a * b

    f = compile(f)
    apart = f(torch.arange(4.0, device=device), torch.arange(4.0, device=device))
    base = torch.arange(7.0, device=device)
    return apart, f(base[:4], base[3:]), base


@parity
def test_strided_view_input_keeps_gradient(compile, device):
    """Updating a view passed as input rewrites the history of its base."""

    def f(view, w):
        view.mul_(w)

    x = torch.randn(6, device=device, requires_grad=True)
    w = torch.randn(3, device=device, requires_grad=True)
    base = x + 1
    compile(f)(base[1::2], w)
    base.square().sum().backward()
    return base, x.grad, w.grad


@parity
def test_updated_scalar_tensor_is_broadcast(compile, device):
    """Every element sees a zero-dimensional input after exactly one update."""

    def f(x, count):
        count.add_(1)
        return x * count

    x = torch.randn(1 << 18, device=device)
    count = torch.tensor(2.0, device=device)
    return compile(f)(x, count), count


@parity
def test_dtype_view_is_read_before_update(compile, device):
    """A value computed from reinterpreted bits ignores a later update of them."""

    def f(x):
        halves = x.view(torch.int32) * 3
        halves.add_(1)
        x[:, 1:3] = 7
        return halves.view(torch.int64)

    x = torch.arange(12, device=device).view(3, 4)
    return compile(f)(x), x


@parity(fallback=torch_before("2.16"))
def test_shape_update_through_noop_alias(compile, device):
    """Reshaping in place what contiguous() returned reshapes the input itself."""

    def f(x):
        x.contiguous().unsqueeze_(0)
        return x + 1

    x = torch.randn(2, 3, device=device)
    return compile(f)(x), x


@parity(fallback=True)
def test_out_argument_is_resized(compile, device):
    """An empty out= tensor is resized and filled."""

    def f(x, out):
        torch.neg(x, out=out)

    out = torch.empty(0, device=device)
    compile(f)(torch.randn(2, 3, device=device), out)
    return out


@parity
def test_versions_move_only_for_written_inputs(compile, device):
    def f(a, b, c):
        a[1:].add_(b[1:])
        c.copy_(c.clone())

    inputs = [torch.randn(4, device=device) for _ in range(3)]
    compile(f)(*inputs)
    return [x._version > 0 for x in inputs]


@parity
def test_compiled_write_invalidates_an_earlier_graph(compile, device):
    x, w = torch.randn(4, device=device), leaf(4, device=device)
    loss = (x * w).sum()
    compile(lambda x: x[1].zero_())(x)
    return raised(loss.backward)


@parity
def test_write_through_data_does_not_invalidate_an_earlier_graph(compile, device):
    def clip(w):
        w.data.clamp_(-0.5, 0.5)

    w = leaf(4, device=device)
    loss = w.square().sum()
    compile(clip)(w)
    return w, w._version, raised(loss.backward), w.grad


@parity(fallback=True)
def test_assignment_to_data_rebinds_the_memory(compile, device):
    def f(w):
        w.data = w.data * 2
        return w.sin()

    w = leaf(4, device=device)
    old = w.detach()
    compile(f)(w).sum().backward()
    return w, old, w.grad


@parity
def test_write_through_data_of_an_intermediate_is_straight_through(compile, device):
    def f(x):
        hidden = x.clone()
        hidden.data.sign_()
        return hidden * x

    x = leaf(4, device=device)
    compile(f)(x).sum().backward()
    return x.grad


@parity(fallback=True)
def test_overwriting_a_saved_intermediate_fails_in_backward(compile, device):
    def f(x):
        hidden = x.sigmoid()
        hidden += 1
        return hidden

    y = compile(f)(leaf(4, device=device))
    return y, raised(y.sum().backward)


@parity(fallback=True)
def test_overwriting_a_saved_input_inside_fails_in_backward(compile, device):
    def f(x, w):
        y = x * w
        x.add_(1)
        return y

    x = torch.randn(4, device=device)
    y = compile(f)(x, leaf(4, device=device))
    return y, x, raised(y.sum().backward)


@parity
def test_residual_updates_of_an_intermediate(compile, device):
    def f(x, w):
        hidden = x @ w
        hidden += x
        hidden[:, 0] *= 2
        hidden.t()[1].zero_()
        return F.relu(hidden, inplace=True)

    x, w = leaf(3, 3, device=device), leaf(3, 3, device=device)
    y = compile(f)(x, w)
    return y, torch.autograd.grad(y.square().sum(), (x, w))


@parity
def test_cache_update_by_index_tensor(compile, device):
    def attend(keys, values, position, new):
        keys.index_copy_(1, position, new)
        values[:, position] = new * 2
        return (new @ keys.mT).softmax(-1) @ values

    attend, cache = compile(attend), torch.zeros(2, 2, 4, 3, device=device)
    ys = [
        attend(*cache, torch.tensor([at], device=device), torch.randn(2, 1, 3, device=device))
        for at in range(3)
    ]
    return ys, cache


@parity
def test_plain_buffer_joins_the_graph_by_a_partial_write(compile, device):
    def f(buffer, w):
        buffer[1:3] = w.sin()

    buffer, w = torch.zeros(4, device=device), leaf(2, device=device)
    compile(f)(buffer, w)
    return buffer, torch.autograd.grad(buffer.square().sum(), w)


@parity
def test_swap_and_shift_read_before_they_write(compile, device):
    def f(a, b, c):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        c.copy_(c.roll(1, 0) + c.t())
        return old

    inputs = [torch.randn(5, 5, device=device) for _ in range(3)]
    return compile(f)(*inputs), inputs


@parity(fallback=True)
def test_interleaved_arguments_are_written_separately(compile, device):
    def f(even, odd):
        even.add_(odd)
        odd.mul_(even)

    x = torch.arange(8.0, device=device)
    compile(f)(x[::2], x[1::2])
    return x


@parity(fallback=True)
def test_argument_starts_to_alias_a_buffer(compile, device):
    state = torch.zeros(4, device=device)

    def f(x):
        state.add_(1)
        return x * 2

    f = compile(f)
    return f(torch.ones(4, device=device)), f(state.detach()), f(state), state


@parity
def test_accumulating_writes_with_repeated_indices(compile, device):
    def f(a, b, c, index, values):
        a.index_add_(0, index, values)
        b.index_put_((index,), values, accumulate=True)
        c[index] += 1

    targets, index = (
        [torch.zeros(3, device=device) for _ in range(3)],
        torch.tensor([1, 1, 2], device=device),
    )
    compile(f)(*targets, index, torch.randn(3, device=device))
    return targets


@parity(fallback=True)
def test_masked_and_diagonal_writes_keep_gradients(compile, device):
    def f(x):
        y = x * 2
        y[y < 0] = 0.5
        y.diagonal().mul_(3)
        y.unfold(1, 2, 2)[0].add_(x[1, :2])
        return y

    x = leaf(4, 4, device=device)
    y = compile(f)(x)
    return y, torch.autograd.grad(y.square().sum(), x)


@parity
def test_inplace_update_keeps_the_narrow_dtype(compile, device):
    def f(narrow, wide):
        narrow.add_(wide)
        return narrow.float() - 256

    narrow = torch.full((4,), 256.0, device=device, dtype=torch.bfloat16)
    return compile(f)(narrow, torch.full((4,), 0.5, device=device)), narrow


@parity
def test_constant_made_inside_is_fresh_on_every_call(compile, device):
    f = compile(lambda x: (torch.tensor([1.0, 2.0], device=x.device), torch.zeros_like(x), x + 1))
    x = torch.ones(2, device=device)
    for y in f(x):
        y.add_(5)
    return f(x)


@parity
def test_detach_in_place_cuts_the_history_of_an_input(compile, device):
    def f(state):
        state.detach_()
        return state * 2

    state = leaf(4, device=device) * 2
    return compile(f)(state), state


@parity
def test_transpose_in_place_changes_the_inputs_layout(compile, device):
    x = torch.randn(2, 3, device=device)
    return compile(lambda x: x.t_() + 1)(x), x, layout(x)


@parity
def test_moving_average_of_a_tracked_value_under_no_grad(compile, device):
    def f(x, average):
        y = x.sin()
        with torch.no_grad():
            average.lerp_(y, 0.5)
        return y - average

    f, x, average = compile(f), leaf(4, device=device), torch.zeros(4, device=device)
    (f(x, average) * f(x, average)).sum().backward()
    return average, x.grad


@parity
def test_output_equal_to_a_written_input_has_its_own_memory(compile, device):
    def f(state):
        new = state + 1
        state.copy_(new)
        return new

    f, state = compile(f), torch.zeros(4, device=device)
    return f(state), f(state), state


@parity
def test_gradients_are_clipped_in_place(compile, device):
    parameters = [leaf(n, device=device) for n in (2, 3)]
    for parameter in parameters:
        parameter.grad = parameter.detach() * 10
    norm = compile(lambda: torch.nn.utils.clip_grad_norm_(parameters, 1.0))()
    return norm, [parameter.grad for parameter in parameters]


@parity
def test_foreach_update_by_a_python_scalar(compile, device):
    values = [torch.randn(n, device=device) for n in (2, 3)]
    compile(lambda values: torch._foreach_mul_(values, 0.9))(values)
    return values


@parity(fallback=True)
def test_write_through_data_reaches_a_tensor_that_backward_holds(compile, device):
    def f(x, w):
        y = x * w
        w.data.mul_(3)
        return y

    x, w = leaf(4, device=device), leaf(4, device=device)
    return torch.autograd.grad(compile(f)(x, w).sum(), (x, w))


@parity(fallback=True, devices=["cpu"])
def test_write_through_data_reaches_the_weight_of_a_linear_layer(compile, device):
    def f(x, w):
        y = torch.nn.functional.linear(x, w)
        w.data.mul_(3)
        return y

    x, w = leaf(2, 4, device=device), leaf(3, 4, device=device)
    return torch.autograd.grad(compile(f)(x, w).sum(), (x, w))


SCATTERS = {
    "index_copy": lambda cache, at, new: cache.index_copy_(0, at, new),
    "index_put": lambda cache, at, new: cache.index_put_((at,), new),
    "accumulate": lambda cache, at, new: cache.index_put_((at,), new, accumulate=True),
}


@parity(rejects=True, devices=["cpu"])
@pytest.mark.parametrize("kind", SCATTERS)
@pytest.mark.parametrize("is_read_first", [False, True])
def test_scatter_into_a_cache_around_an_op_that_fails(compile, device, kind, is_read_first):
    def step(cache, at, new, before, after):
        first = (cache if is_read_first else new)[before]
        SCATTERS[kind](cache, at, new)
        return first + cache[after], cache.clone(), cache[1]

    f, cache, seen = compile(step), torch.randn(6, 4), []
    for at, before, after in ((1, 0, 1), (2, 9, 1), (3, 0, 9), (9, 0, 1), (4, 0, 4)):
        at, before, after = (torch.tensor([each]) for each in (at, before, after))
        call = lambda: seen.append(f(cache, at, torch.randn(1, 4), before, after))  # noqa: B023
        seen += [raised(call), cache.clone()]
    return seen


OWN_OPERANDS = {
    "index": lambda x: x.index_put_((x,), x + 1),
    "source": lambda x: x.index_add_(0, x * 1, x),
    "scatter": lambda x: x.scatter_(0, x, x + 1),
    "masked": lambda x: x.masked_scatter_(x > 0, x),
}


@parity(fallback=True, devices=["cpu"])
@pytest.mark.parametrize("kind", OWN_OPERANDS)
def test_op_that_is_not_elementwise_reads_what_it_writes(compile, device, kind):
    x = torch.tensor([2, 0, 3, 1])
    return raised(lambda: compile(OWN_OPERANDS[kind])(x)), x
