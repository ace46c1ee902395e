import torch
from torch._dynamo import config, funcname_cache

import fulgurite


def test_dynamo_tokenizes_no_file_for_us_and_is_as_before_afterwards():
    x = torch.ones(3)
    funcname_cache.clearcache()
    assert fulgurite.lower(lambda x: x + 1)(x).tolist() == [2, 2, 2]
    assert not funcname_cache.cache
    with config.patch(verbose=True):
        assert config.verbose
    torch.compile(lambda x: x + 2, backend="eager")(x)
    assert __file__ in funcname_cache.cache
