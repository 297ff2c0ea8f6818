"""AdamW over many tensors, which the kernels reach through tables of addresses.

`table_ptr` has a row of TABLE_WIDTH int64s for each tensor: the addresses of its parameter, two
moments, largest second moment (or 0) and step count, its size, and its first program. Two
rows of one int64 for each tensor follow: the first programs again, to be read at once, and the
addresses of the gradients.
"""

import triton
import triton.language as tl

from ..runtime.pdl import gdc_wait

TABLE_WIDTH = tl.constexpr(7)


@triton.jit
def _at(address, DTYPE: tl.constexpr):
    return address.to(tl.pointer_type(DTYPE))


@triton.jit
def _store_factors(factors_ptr, mask, step, lr_ptr, lr, rate1, rate2, weight_decay):
    rate = tl.cast(lr if lr_ptr is None else tl.load(lr_ptr), tl.float64)
    correction1 = 1 - tl.exp(step.to(tl.float64) * tl.log(1 - tl.cast(rate1, tl.float64)))
    correction2 = 1 - tl.exp(step.to(tl.float64) * tl.log(1 - tl.cast(rate2, tl.float64)))
    tl.store(factors_ptr, rate / correction1, mask)
    tl.store(factors_ptr + 1, 1 / tl.sqrt(correction2), mask)
    tl.store(factors_ptr + 2, rate * tl.cast(weight_decay, tl.float64), mask)


@triton.jit
def adamw_prepare_one(
    step_ptr, factors_ptr, lr_ptr, lr, rate1, rate2, weight_decay, PDL: tl.constexpr
):
    """`adamw_prepare` for one tensor, without a table."""
    gdc_wait(PDL)
    step = tl.load(step_ptr) + 1
    tl.store(step_ptr, step)
    _store_factors(factors_ptr, None, step, lr_ptr, lr, rate1, rate2, weight_decay)


@triton.jit
def adamw_prepare(
    table_ptr,
    factors_ptr,
    lr_ptr,
    found_inf_ptr,
    lr,
    rate1,
    rate2,
    weight_decay,
    count,
    BLOCK: tl.constexpr,
):
    """Count a step for each tensor, and work out its three factors. A rate is 1 - beta."""
    tensor = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = tensor < count
    step_ptr = _at(tl.load(table_ptr + tensor * TABLE_WIDTH + 4, mask, 0), tl.float32)
    step = tl.load(step_ptr, mask, 0.0) + 1
    taken = mask if found_inf_ptr is None else tl.where(tl.load(found_inf_ptr) == 0, mask, False)
    tl.store(step_ptr, step, taken)
    _store_factors(factors_ptr + 3 * tensor, mask, step, lr_ptr, lr, rate1, rate2, weight_decay)


@triton.jit
def _pointers(address, offset, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    if ALIGNED:
        return tl.multiple_of(_at(address, DTYPE) + offset, 16)
    else:
        return _at(address, DTYPE) + offset


@triton.jit
def _update(
    addresses,
    offset,
    mask,
    numbers,
    scale_ptr,
    DTYPE: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    AMSGRAD: tl.constexpr,
    MAXIMIZE: tl.constexpr,
):
    """Without a mask, the addresses must be multiples of 16."""
    ALIGNED: tl.constexpr = mask is None
    step_size, root_correction, decay, rate1, rate2, eps = numbers
    param_ptr = _pointers(addresses[0], offset, DTYPE, ALIGNED)
    mean_ptr = _pointers(addresses[1], offset, DTYPE, ALIGNED)
    square_ptr = _pointers(addresses[2], offset, DTYPE, ALIGNED)
    grad_ptr = _pointers(addresses[4], offset, GRAD_DTYPE, ALIGNED)
    param, grad = tl.load(param_ptr, mask).to(tl.float32), tl.load(grad_ptr, mask).to(tl.float32)
    mean, square = tl.load(mean_ptr, mask).to(tl.float32), tl.load(square_ptr, mask).to(tl.float32)
    if scale_ptr is not None:
        grad = grad / tl.load(scale_ptr)
        tl.store(grad_ptr, grad, mask)
    if MAXIMIZE:
        grad = -grad
    mean += rate1 * (grad - mean)
    square += rate2 * (grad * grad - square)
    tl.store(mean_ptr, mean, mask)
    tl.store(square_ptr, square, mask)
    if AMSGRAD:
        most_ptr = _pointers(addresses[3], offset, DTYPE, ALIGNED)
        square = tl.maximum(square, tl.load(most_ptr, mask).to(tl.float32))
        tl.store(most_ptr, square, mask)
    change = tl.div_rn(step_size * mean, tl.sqrt_rn(square) * root_correction + eps)
    tl.store(param_ptr, param - decay * param - change, mask)


@triton.jit
def adamw_update(
    table_ptr,
    factors_ptr,
    scale_ptr,
    found_inf_ptr,
    rate1,
    rate2,
    eps,
    count,
    DTYPE: tl.constexpr,
    GRAD_DTYPE: tl.constexpr,
    AMSGRAD: tl.constexpr,
    MAXIMIZE: tl.constexpr,
    SEARCH: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED_BLOCK: tl.constexpr,
):
    """A program updates a block of one tensor. SEARCH is at least `count`."""
    if found_inf_ptr is not None:
        if tl.load(found_inf_ptr) != 0:
            return
    program = tl.program_id(0)
    candidate = tl.arange(0, SEARCH)
    firsts = tl.load(table_ptr + count * TABLE_WIDTH + candidate, candidate < count, 2**31)
    tensor = tl.sum((firsts <= program).to(tl.int32), 0) - 1
    row = table_ptr + tensor * TABLE_WIDTH
    addresses = (
        tl.load(row),
        tl.load(row + 1),
        tl.load(row + 2),
        tl.load(row + 3),
        tl.load(table_ptr + count * (TABLE_WIDTH + 1) + tensor),
    )
    start = (program - tl.load(row + 6)) * BLOCK
    left = tl.minimum(tl.load(row + 5) - start, BLOCK).to(tl.int32)
    factors = factors_ptr + 3 * tensor
    numbers = (tl.load(factors), tl.load(factors + 1), tl.load(factors + 2), rate1, rate2, eps)
    aligned = (addresses[0] | addresses[1] | addresses[2] | addresses[3] | addresses[4]) % 16 == 0
    if aligned & (left == BLOCK):
        whole = start + tl.arange(0, BLOCK)
        _update(addresses, whole, None, numbers, scale_ptr, DTYPE, GRAD_DTYPE, AMSGRAD, MAXIMIZE)
    else:
        for first in range(0, left, RAGGED_BLOCK):
            index = first + tl.arange(0, RAGGED_BLOCK)
            some, mask = start + index, index < left
            _update(addresses, some, mask, numbers, scale_ptr, DTYPE, GRAD_DTYPE, AMSGRAD, MAXIMIZE)
