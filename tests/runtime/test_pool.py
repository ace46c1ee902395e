import inspect
import multiprocessing
import os
import runpy

import pytest
import torch

from fulgurite.runtime.pool import POOL, Pool

MIB = 1 << 20


def take(pool, mebibytes=1):
    return pool.take(mebibytes * MIB, (mebibytes * MIB // 4,), (1,), torch.float32)


def test_free_buffer_comes_back_as_a_new_tensor():
    pool = Pool(64 * MIB)
    storage = take(pool).add_(1).untyped_storage()._cdata
    again = take(pool)
    assert again.untyped_storage()._cdata == storage
    assert again._version == 0 and again._base is None


def test_sizes_that_vary_share_a_buffer():
    pool = Pool(64 * MIB)
    rows = [
        pool.take(n * 1024, (n, 256), (256, 1), torch.float32, True).shape[0]
        for n in (1030, 1100, 1152)
    ]
    assert (rows, pool.held_bytes) == ([1030, 1100, 1152], 1152 * 1024)


def test_buffer_serves_any_dtype_in_and_out_of_inference_mode():
    pool, addresses = Pool(64 * MIB), set()
    for dtype, inference in [
        (torch.int32, True),
        (torch.float32, True),
        (torch.float32, False),
    ] * 2:
        with torch.inference_mode(inference):
            x = pool.take(MIB, (2, MIB // 8), (1, 2), dtype)
        assert (x.dtype, x.is_inference(), x.stride()) == (dtype, inference, (1, 2))
        addresses.add(x.data_ptr())
        del x
    assert len(addresses) == 1


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: x,
        lambda x: x[5:],
        torch.Tensor.detach,
        torch.Tensor.numpy,
        torch.Tensor.untyped_storage,
    ],
)
def test_buffer_that_someone_can_see_is_neither_taken_nor_reclaimed(hold):
    pool = Pool(64 * MIB)
    tensor = take(pool)
    address, held = tensor.data_ptr(), hold(tensor)
    tensor = tensor.data
    assert pool.reclaim(tensor) is None
    del tensor
    assert take(pool).data_ptr() != address and held is not None


def test_memory_of_another_owner_is_never_reused():
    pool = Pool(64 * MIB)
    take(pool).share_memory_()
    assert not take(pool).is_shared()
    assert pool.reclaim(torch.frombuffer(bytearray(MIB), dtype=torch.uint8)) is None
    assert pool.reclaim(torch.empty(MIB)) is not None


def test_pool_holds_no_more_than_was_once_in_use_together():
    pool = Pool(64 * MIB)
    for size in range(1, 9):
        take(pool, size)
    assert pool.held_bytes == 8 * MIB


def test_pool_keeps_its_limit():
    pool = Pool(4 * MIB)
    held = [take(pool) for _ in range(9)]
    assert pool.held_bytes == 4 * MIB and len({x.data_ptr() for x in held}) == 9


def test_release_in_the_middle_of_an_allocation_takes_effect_at_the_next():
    pool = Pool(64 * MIB)
    take(pool, 2)
    with pool._lock:
        pool.release()
    assert pool.held_bytes == 2 * MIB
    take(pool)
    assert pool.held_bytes == MIB


def test_it_works_where_processes_cannot_fork(monkeypatch):
    monkeypatch.delattr(os, "register_at_fork")
    assert take(runpy.run_path(inspect.getfile(Pool))["POOL"]).nbytes == MIB


def test_child_of_a_fork_does_not_inherit_the_lock():
    child = multiprocessing.get_context("fork").Process(target=take, args=(POOL,))
    with POOL._lock:
        child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0
