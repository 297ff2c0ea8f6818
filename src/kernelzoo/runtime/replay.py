"""Record a function's kernel launches once for each kind of call, and then repeat only those.

A step of a model goes through several plans, each with its checks, buffers and views. A replay
allocates the results and one scratch buffer, and launches a `Chain`. Unlike a CUDA graph it has no
fixed addresses, so it holds no memory and serves every layer of that size.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from threading import Lock, get_ident
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import dispatch
from .device import describe
from .launcher import Chain, Launch, recordings
from .layout import aligned
from .plans import Planned
from .sizes import ceil_div

Results = Sequence[Any]
Replay = Callable[[tuple[Tensor, ...]], Results | None]

_MOST_ELEMENTS = 1 << 23
"""With a larger first tensor the host keeps ahead anyway, and buffers are best freed one by one."""
_ALLOCATION_BYTES = 512
"""The alignment that torch's allocator would give each piece of the scratch buffer."""
_aten = torch.ops.aten
_ALLOCATING = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
_address = Tensor.data_ptr
_one_recording = Lock()  # A dispatch mode sets and restores flags that all threads share.


class Replayed:
    """Decorates `function(tensors, *options)`, which returns two or more tensors or Nones.

    What it launches must follow from the options and the tensors' metadata, and it must keep no
    buffer between calls. It runs without autograd, and may empty the `tensors` list. A function
    that also runs an op of torch's, such as a cuBLAS GEMM, is called each time.
    """

    def __init__(self, function: Callable[..., Results]) -> None:
        self.function, self._plans = function, Planned(self._plan)

    def run(self, tensors: list[Any], *options: Hashable) -> Results:
        """The first item is a tensor, and the others may also be None."""
        if tensors[0].numel() > _MOST_ELEMENTS:
            return self.function(tensors, *options)
        given = tuple([tensor for tensor in tensors if tensor is not None])
        return self._plans.run(given, tuple([tensor is None for tensor in tensors]), options)

    def _plan(
        self, examples: tuple[Tensor, ...], absent: tuple[bool, ...], options: tuple[Hashable, ...]
    ) -> Callable[..., Results]:
        device = describe(examples[0].device)
        unrecorded = device is not None and device.index is not None
        replay: Replay | None = None

        def call(tensors: Sequence[Tensor]) -> Results:
            given = iter(tensors)
            return self.function([None if gap else next(given) for gap in absent], *options)

        def run(*tensors: Tensor) -> Results:
            nonlocal unrecorded, replay
            if replay and (results := replay(tensors)):
                return results
            if not (unrecorded and aligned(*tensors)):
                return call(tensors)
            results, replay = _record(call, tensors)
            unrecorded = False
            return results

        return run


class _OtherWork(TorchDispatchMode):
    """Notices any op of torch's that reads or writes values."""

    seen = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or op.overloadpacket in _ALLOCATING):
            values = tree_leaves((args, result))
            self.seen |= any(isinstance(value, Tensor) and not value.is_meta for value in values)
        return result


def _record(
    call: Callable[[Sequence[Tensor]], Results], tensors: tuple[Tensor, ...]
) -> tuple[Results, Replay | None]:
    aliases = [*map(_alias, tensors)]
    launches = recordings[get_ident()] = []
    try:
        with _one_recording, _OtherWork() as other_work:  # type: ignore[no-untyped-call]
            results = call(aliases)
    finally:
        del recordings[get_ident()]
    originals = dict(zip(map(id, aliases), tensors, strict=True))
    replay = None if other_work.seen else _replay(aliases, launches, results)
    return [originals.get(id(result), result) for result in results], replay


def _alias(tensor: Tensor) -> Tensor:
    """Give it a storage object of its own: arguments may share one in the recorded call alone."""
    storage = tensor.untyped_storage()[:]
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _place(tensor: Tensor) -> tuple[int, int]:
    return _storage(tensor), _address(tensor)


def _replay(
    given: list[Tensor], launches: list[tuple[Launch, Sequence[Any]]], results: Results
) -> Replay | None:
    used = [value for _, leading in launches for value in leading if value is not None]
    known = [*{id(tensor): tensor for tensor in (*given, *results) if tensor is not None}.values()]
    made, device = known[len(given) :], given[0].device
    # For each storage: which of a replay's tensors stands for it, and the recorded address of that.
    starts = {_storage(tensor): (index, _address(tensor)) for index, tensor in enumerate(known)}
    views = len(starts) < len(known) or any(t.nbytes != t.untyped_storage().nbytes() for t in made)
    if views or not all(isinstance(value, Tensor) for value in used):
        return None
    allocators = [dispatch.empty(tuple(t.shape), t.dtype, device, t.stride()) for t in made]
    scratch_bytes = 0
    for tensor in used:
        if _storage(tensor) not in starts:
            storage = tensor.untyped_storage()
            starts[_storage(tensor)] = len(known), storage.data_ptr() - scratch_bytes
            scratch_bytes += ceil_div(storage.nbytes(), _ALLOCATION_BYTES) * _ALLOCATION_BYTES
    if scratch_bytes:
        allocators.append(dispatch.empty((scratch_bytes,), torch.uint8, device))
    names = [*dict.fromkeys(map(_place, used))]
    offsets = [(starts[key][0], address - starts[key][1]) for key, address in names]
    steps = [(own, [t if t is None else _place(t) for t in leading]) for own, leading in launches]
    chain = Chain(names, steps)
    pick = itemgetter(
        *[-1 if result is None else starts[_storage(result)][0] for result in results]
    )

    def replay(tensors: tuple[Tensor, ...]) -> Results | None:
        tensors = (*tensors, *[new() for new in allocators])
        first = [*map(_address, tensors)]
        launched = chain.run_directly([first[index] + offset for index, offset in offsets], ())
        return pick((*tensors, None)) if launched else None

    return replay if chain.bind() else None
