import resource

from fulgurite.runtime.stack import with_deep_stack


def test_calls_at_any_depth_map_no_memory():
    def descend(depth):
        for _ in range(200):
            (lambda: None)()
        return depth and descend(depth - 1)

    def page_faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        assert with_deep_stack(lambda: descend(600)) == 0
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    # The first run may also fault on pages that a fork has left shared.
    assert min(page_faults() for _ in range(5)) < 100
