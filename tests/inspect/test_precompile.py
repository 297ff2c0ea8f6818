import pickle
from unittest import mock

from kernelzoo_bench.inspect import precompile


def test_what_inductor_caches_while_precompiling_loads_in_other_processes():
    from torch._inductor.runtime.autotune_cache import AutotuneCache
    from triton.runtime.autotuner import Autotuner

    stock = AutotuneCache.save
    with mock.patch.object(AutotuneCache, "save"), mock.patch.object(Autotuner, "check_disk_cache"):
        precompile._keep_no_tuning.__wrapped__()
        hook = AutotuneCache("key").save
        stored = pickle.dumps(hook)
    assert hook.__func__ is not stock
    assert pickle.loads(stored).__func__ is stock
