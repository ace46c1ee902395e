"""Programs that eager rejects or warns about.

Each test also makes a valid call, so that a compiler that rejects everything fails. Invalid
values are tried on the CPU alone: on CUDA, eager answers them with a device-side assertion.
"""

import warnings

import pytest
import torch
import torch.nn.functional as F
from parity.harness import (
    leaf,
    parity,
    raised,
    warned,
)


@parity(devices=["cpu"])
def test_embedding_rejects_negative_index(compile, device):
    """A negative token does not wrap around to the end of the table."""
    f = compile(lambda tokens, table: F.embedding(tokens, table) * 2)
    table = torch.randn(4, 3)
    valid = f(torch.tensor([0, 3]), table)
    return valid, raised(lambda: f(torch.tensor([0, -1]), table))


@parity(devices=["cpu"])
def test_index_past_the_end_raises(compile, device):
    """Indexing accepts negative positions and raises IndexError past the end."""
    f = compile(lambda x, index: x[index] + 1)
    x = torch.randn(4)
    return f(x, torch.tensor([-4, 3])), raised(lambda: f(x, torch.tensor([0, 4])))


@parity(rejects=True)
def test_select_past_the_end_raises(compile, device):
    """A constant position that a smaller input lacks raises IndexError."""
    f = compile(lambda x: x.select(1, 0) + x.select(1, 1))
    valid = f(torch.randn(3, 2, device=device))
    return valid, raised(lambda: f(torch.randn(3, 1, device=device)))


@parity(devices=["cpu"])
def test_integer_division_by_zero_raises(compile, device):
    """An integer remainder by zero raises instead of yielding a number."""
    f = compile(lambda a, b: a % b)
    a = torch.tensor([5, -8])
    return f(a, torch.tensor([3, 3])), raised(lambda: f(a, torch.tensor([3, 0])))


@parity(devices=["cpu"])
def test_update_before_error_is_kept(compile, device):
    """An update that precedes a failing operator has happened; a later one has not."""

    def f(started, finished, x, index):
        started.add_(1)
        y = x.gather(0, index)
        finished.add_(1)
        return y

    f = compile(f)
    started, finished, x = torch.zeros(1), torch.zeros(1), torch.randn(3)
    valid = f(started, finished, x, torch.tensor([2]))
    error = raised(lambda: f(started, finished, x, torch.tensor([3])))
    return valid, error, started, finished


@parity(rejects=True)
def test_inplace_on_expanded_input_raises(compile, device):
    """Updating a tensor whose elements share memory raises and writes nothing."""
    f = compile(lambda x, delta: x.add_(delta))
    delta = torch.randn(2, 3, device=device)
    row = torch.zeros(3, device=device)
    valid = f(torch.zeros(2, 3, device=device), delta)
    return valid, raised(lambda: f(row.expand(2, 3), delta)), row


@parity(devices=["cpu"])
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, i: x.index_select(0, i) + 1, id="index_select"),
        pytest.param(lambda x, i: x.scatter_add(1, i[None], x), id="scatter_add"),
        pytest.param(lambda x, i: x.index_put((i,), x[0]), id="index_put"),
        pytest.param(lambda x, i: F.cross_entropy(x[:1], i), id="cross_entropy"),
        pytest.param(lambda x, i: F.one_hot(i, 3) * x, id="one_hot"),
        pytest.param(lambda x, i: (x.index_select(0, i), x + 1)[1], id="unused"),
        pytest.param(lambda x, i: torch.zeros_like(x[i]), id="only_the_shape_is_used"),
        pytest.param(lambda x, i: x[torch.cat([i * 0, i])][0] + 1, id="sliced_away"),
    ],
)
def test_bad_index_raises_eagers_exception(compile, device, function):
    f, x = compile(function), torch.randn(3, 3)
    return f(x, torch.tensor([1])), [
        raised(lambda i=i: f(x, torch.tensor([i]))) for i in (3, -1, -4, 2**32, 2**62)
    ]


@parity(devices=["cpu"])
def test_unused_operators_still_raise(compile, device):
    def f(matrix, divisor):
        torch.linalg.cholesky(matrix)
        torch.ones_like(divisor) // divisor
        return matrix + 1

    f, eye, one = compile(f), torch.eye(2), torch.tensor([1])
    return f(eye, one), raised(lambda: f(-eye, one)), raised(lambda: f(eye, one * 0))


@parity(devices=["cpu"])
def test_values_outside_an_operators_domain_raise(compile, device):
    functions = (
        lambda p: F.binary_cross_entropy(p, p.round()),
        lambda p: torch.bernoulli(p),
        lambda p: torch.multinomial(p, 1),
        lambda p: torch._assert_async((p > 0).all()),
    )
    good, bad = torch.tensor([0.25, 0.5]), torch.tensor([-0.5, 1.5])
    return [raised(lambda f=f, p=p: f(p)) for f in map(compile, functions) for p in (good, bad)]


@parity(rejects=True)
def test_mismatched_shapes_and_dtypes_raise_and_the_program_lives_on(compile, device):
    f, x = compile(lambda a, b: a @ b), torch.randn(2, 2, device=device)
    return (
        f(x, x),
        raised(lambda: f(x, x[:1])),
        raised(lambda: f(x, x.double())),
        raised(lambda: f(x, None)),
        f(x, x),
    )


@parity(rejects=True)
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x.long().add_(0.5), id="float_into_int"),
        pytest.param(lambda x: (x > 0) - (x < 0), id="bool_subtraction"),
        pytest.param(lambda x: x.long() ** -1, id="negative_integer_power"),
        pytest.param(lambda x: x.half().masked_fill(x > 0, -1e9), id="fill_overflows_half"),
        pytest.param(lambda x: x.long().softmax(0), id="integer_softmax"),
        pytest.param(lambda x: x[:0].amax(), id="empty_maximum"),
        pytest.param(lambda x: (x * 2).t().view(-1), id="impossible_view"),
        pytest.param(lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]), id="overlapping_operands"),
        pytest.param(lambda x: x.long() + 2**70, id="scalar_overflows_int64"),
    ],
)
def test_invalid_operation_raises_eagers_exception(compile, device, function):
    f = compile(lambda x, invalid: function(x) if invalid else x + 1)
    x = torch.randn(2, 2, device=device)
    return f(x, False), raised(lambda: f(x, True))


@parity
def test_users_exception_keeps_its_class_and_earlier_updates(compile, device):
    def f(x, limit):
        x.add_(1)
        if x.shape[0] > limit:
            raise KeyError(limit)
        return x * 2

    f, x = compile(f), torch.zeros(4, device=device)
    return f(x, 9), raised(lambda: f(x, 2)), x


@parity(devices=["cpu"])
def test_run_time_error_is_caught_inside_the_function(compile, device):
    def f(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except RuntimeError:
            return matrix * 0

    f = compile(f)
    return f(torch.eye(2)), raised(lambda: f(-torch.eye(2)))


@parity(rejects=True)
def test_python_division_by_a_zero_scalar_raises(compile, device):
    f, x = compile(lambda x, k: x * (1 / k)), torch.ones(2, device=device)
    return f(x, 2.0), f(x, 4.0), raised(lambda: f(x, 0.0))


@parity(rejects=True)
def test_write_to_a_view_of_a_leaf_raises_after_earlier_updates(compile, device):
    def f(count, w):
        count.add_(1)
        w[0] = 0

    f, count, w = compile(f), torch.zeros(1, device=device), leaf(4, device=device)
    f(count, w * 1)
    return raised(lambda: f(count, w)), count, w


@parity
def test_deterministic_mode_is_obeyed(compile, device):
    put = compile(lambda x, i: x.clone().put_(i, x[:1]))
    empty = compile(lambda x: torch.empty_like(x) + x)
    x, index = torch.randn(4, device=device), torch.tensor([2], device=device)
    valid = put(x, index)
    torch.use_deterministic_algorithms(True)
    try:
        return valid, raised(lambda: put(x, index)), empty(x)
    finally:
        torch.use_deterministic_algorithms(False)


@parity
def test_users_warning_is_given_on_every_call(compile, device):
    def f(x):
        warnings.warn("careful", stacklevel=1)
        return x + 1

    f, x = compile(f), torch.ones(2, device=device)
    return [warned(lambda: f(x), "careful") for _ in range(2)]


@parity
def test_valid_program_gives_no_warning(compile, device):
    f, x = compile(lambda x: x.sin().sum()), leaf(4, device=device) * 2
    f(x).backward(retain_graph=True)
    return warned(lambda: f(x[:3]).backward(), "")


@parity
def test_functions_warning_is_given_on_the_first_call(compile, device):
    loss, x = compile(lambda a, b: F.mse_loss(a, b)), torch.randn(3, 1, device=device)
    return warned(lambda: loss(x, x[:, 0]), "target size")


@parity(fallback=True, devices=["cpu"])
def test_dtype_that_eager_has_no_kernel_for_is_refused_even_if_unused(compile, device):
    f = compile(lambda mask: (mask @ mask, ~mask)[1])
    return raised(lambda: f(torch.ones(3, dtype=torch.bool)))


@parity(rejects=True)
@pytest.mark.parametrize("function", [lambda x: x & x, lambda x: x ^ 1, lambda x: ~x])
def test_bitwise_op_on_floats_raises(compile, device, function):
    f = compile(function)
    return f(torch.arange(2, device=device)), raised(lambda: f(torch.ones(2, device=device)))
