"""Device functions for one row of logits.

A row is read as a body of whole 16-byte vectors and a few elements at either edge, so that an odd
vocabulary such as GPT-2's still gets wide loads. Elements are fp32, and a row's scalars are fp64.
`weight_ptr`, `smoothing`, `softcap` and `z_loss` are None where the option is off.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a lane that has seen only -inf never computes inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def load_record(records_ptr, row):
    ptr = records_ptr + 4 * (row + 1)
    return tl.load(ptr), tl.load(ptr + 1), tl.load(ptr + 2), tl.load(ptr + 3)


@triton.jit
def store_record(records_ptr, row, record):
    for field in tl.static_range(4):
        tl.store(records_ptr + 4 * (row + 1) + field, record[field])


@triton.jit
def loss_scales(records_ptr, grad_ptr, row, REDUCTION: tl.constexpr):
    """Return the gradients of a row's loss and of its penalty."""
    if grad_ptr is None:
        grad = tl.full((), 1.0, tl.float64)
    elif REDUCTION == "none":
        grad = tl.load(grad_ptr + row).to(tl.float64)
    else:
        grad = tl.load(grad_ptr).to(tl.float64)
    if REDUCTION == "mean":
        return grad * tl.load(records_ptr), grad * tl.load(records_ptr + 1)
    else:
        return grad, grad


@triton.jit
def locate(ptr, row, stride, CLASSES: tl.constexpr, VECTOR: tl.constexpr, EDGES: tl.constexpr):
    """Return a pointer to a row's body, the number of classes before it, and the number in it."""
    start = (row * stride + (VECTOR - 1)) // VECTOR * VECTOR
    if EDGES:
        head = (start - row * stride).to(tl.int32)
        return ptr + start, head, tl.maximum(CLASSES - head, 0) // VECTOR * VECTOR
    else:
        return ptr + start, 0, CLASSES


@triton.jit
def edges(place, CLASSES: tl.constexpr, VECTOR: tl.constexpr):
    """Return the offsets, from the body's start, of what lies outside it, and their mask."""
    _, head, body = place
    index = tl.arange(0, 2 * VECTOR) - VECTOR
    offset = tl.where(index < 0, index, index + body)
    return offset, (offset + head >= 0) & (offset + head < CLASSES)


@triton.jit
def _exp(values):
    return tl.exp2(values * LOG2_E)


@triton.jit
def capped_with_slope(logits, softcap):
    """Return softcap * tanh(logits / softcap), and its slope. The GPU's own tanh has 11 bits."""
    if logits.dtype == tl.float32:  # Its results are fine enough to show a few roundings.
        cap = tl.cast(softcap, tl.float64)
        tanh = 1 - 2 / (1 + tl.exp(logits.to(tl.float64) * (2 / cap)))
        return (cap * tanh).to(tl.float32), (1 - tanh * tanh).to(tl.float32)
    else:
        ratio = logits.to(tl.float32) * (1.0 / softcap)
        square = ratio * ratio
        # A minimax fit of tanh(u) / u - 1 up to 0.6, below which the other form cancels.
        fit = square * -5.905856717e-03 + 2.080537449e-02
        fit = fit * square - 5.378668054e-02
        fit = fit * square + 1.333195821e-01
        fit = fit * square - 3.333329927e-01
        near = logits.to(tl.float32) * (fit * square) + logits.to(tl.float32)
        far = softcap - (2.0 * softcap) / (1.0 + tl.exp2(ratio * (2 * LOG2_E)))
        capped = tl.where(square < 0.36, near, far)
        return capped, (softcap - capped) * (softcap + capped) * (1.0 / (softcap * softcap))


@triton.jit
def _load(ptr, offset, mask, softcap):
    logits = tl.load(ptr + offset, mask, float("-inf"))
    if softcap is None:
        return logits.to(tl.float32)
    else:
        return tl.where(mask, capped_with_slope(logits, softcap)[0], float("-inf"))


@triton.jit
def _class_weights(weight_ptr, column, mask):
    if weight_ptr is None:
        return tl.where(mask, 1.0, 0.0)
    else:
        return tl.load(weight_ptr + column, mask, 0.0).to(tl.float32)


@triton.jit
def label_weight(weight_ptr, label, CLASSES: tl.constexpr):
    """Return the weight of a label's class, or NaN if there is no such class."""
    known = (label >= 0) & (label < CLASSES)
    return tl.where(known, _class_weights(weight_ptr, label, known), float("nan")).to(tl.float64)


@triton.jit
def _by_lane(values, LANES: tl.constexpr, VECTOR: tl.constexpr):
    """Show a tile as threads hold it. The first and last axes reduce without any exchange."""
    return tl.reshape(values, (values.shape[0] // (LANES * VECTOR), LANES, VECTOR))


@triton.jit
def _lane_sums(values, LANES: tl.constexpr, VECTOR: tl.constexpr):
    return tl.sum(tl.sum(_by_lane(values, LANES, VECTOR), 2), 0)


@triton.jit
def label_logit(place, label, softcap, CLASSES: tl.constexpr):
    """Return the capped logit of a label's class, or -inf if there is no such class."""
    return _load(place[0], label - place[1], (label >= 0) & (label < CLASSES), softcap)


@triton.jit
def row_sums(
    place,
    weight_ptr,
    softcap,
    WEIGHTED: tl.constexpr,
    CLASSES: tl.constexpr,
    VECTOR: tl.constexpr,
    EDGES: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
):
    """Read a row once, with an online softmax in each thread.

    Return its largest logit and the sum of exp(logit - largest). With WEIGHTED, the sums of the
    classes' weights and of their logits times those follow, and otherwise zeros.
    """
    ptr, head, body = place
    tops = tl.full((LANES,), LOWEST, tl.float32)
    totals = tl.zeros((LANES,), tl.float32)
    weights, weighted = tl.zeros((LANES,), tl.float64), tl.zeros((LANES,), tl.float64)
    for start in range(0, body, BLOCK):
        offset = start + tl.arange(0, BLOCK)
        mask = offset < body
        logits = _load(ptr, offset, mask, softcap)
        lanes = _by_lane(logits, LANES, VECTOR)
        higher = tl.maximum(tops, tl.max(tl.max(lanes, 2), 0))
        powers = _exp(lanes - higher[None, :, None])
        totals = totals * _exp(tops - higher) + tl.sum(tl.sum(powers, 2), 0)
        tops = higher
        if WEIGHTED:
            logits = tl.where(mask, logits, 0.0)
            if weight_ptr is not None:
                weight = _class_weights(weight_ptr, head + offset, mask)
                weights += _lane_sums(weight, LANES, VECTOR).to(tl.float64)
                logits *= weight
            weighted += _lane_sums(logits, LANES, VECTOR).to(tl.float64)

    top = tl.max(tops, 0)
    if EDGES:
        edge_offset, edge_mask = edges(place, CLASSES, VECTOR)
        edge = _load(ptr, edge_offset, edge_mask, softcap)
        top = tl.maximum(top, tl.max(edge, 0))
    total = tl.sum((totals * _exp(tops - top)).to(tl.float64), 0)
    if EDGES:
        total += tl.sum(_exp(edge - top).to(tl.float64), 0)

    all_weight, all_weighted = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    if WEIGHTED:
        all_weight, all_weighted = tl.sum(weights, 0), tl.sum(weighted, 0)
        if EDGES:
            edge_weight = _class_weights(weight_ptr, head + edge_offset, edge_mask).to(tl.float64)
            all_weight += tl.sum(edge_weight, 0)
            all_weighted += tl.sum(tl.where(edge_mask, edge, 0.0).to(tl.float64) * edge_weight, 0)
        if weight_ptr is None:
            all_weight = tl.full((), CLASSES, tl.float64)
    return top, total, all_weight, all_weighted


@triton.jit
def scan(
    place,
    label,
    weight_ptr,
    smoothing,
    softcap,
    CLASSES: tl.constexpr,
    VECTOR: tl.constexpr,
    EDGES: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
):
    """Read a row once, and return its record."""
    picked = label_logit(place, label, softcap, CLASSES)
    top, total, all_weight, all_weighted = row_sums(
        place, weight_ptr, softcap, smoothing is not None, CLASSES, VECTOR, EDGES, BLOCK, LANES
    )
    log_total = tl.log(total)
    mass = label_weight(weight_ptr, label, CLASSES)
    loss = mass * (top.to(tl.float64) - picked.to(tl.float64) + log_total)
    if smoothing is not None:
        share = tl.cast(smoothing, tl.float64)
        spread = (top.to(tl.float64) + log_total) * all_weight - all_weighted
        loss = (1 - share) * loss + share / CLASSES * spread
        mass = (1 - share) * mass + share / CLASSES * all_weight
    return top.to(tl.float64), log_total, mass / total, loss


@triton.jit
def penalty(top, log_total, z_loss):
    return tl.cast(z_loss, tl.float64) * (top + log_total) * (top + log_total)


@triton.jit
def gradient_terms(
    record, scales, label, counted, weight_ptr, smoothing, z_loss, CLASSES: tl.constexpr
):
    """Return what `write_gradient` needs. `scales` are the gradients of the loss and penalty."""
    top, log_total, slope, _ = record
    scale, penalty_scale = scales
    on_power = scale * slope
    if z_loss is not None:
        rate = 2 * tl.cast(z_loss, tl.float64) * (top + log_total)
        on_power += penalty_scale * rate * tl.exp(-log_total)
    share = tl.cast(0.0 if smoothing is None else smoothing, tl.float64)
    on_label = scale * (1 - share) * label_weight(weight_ptr, label, CLASSES)
    return (
        label,
        counted,
        top.to(tl.float32),
        tl.where(counted, on_power, 0.0).to(tl.float32),
        tl.where(counted, on_label, 0.0).to(tl.float32),
        tl.where(counted, scale * share * (1 / CLASSES), 0.0).to(tl.float32),
    )


@triton.jit
def write_gradient(place, out_ptr, offset, mask, terms, weight_ptr, smoothing, softcap):
    """`out_ptr` and `offset` count from the row's body. A row that is ignored is not read."""
    ptr, head, _ = place
    label, counted, top, on_power, on_label, on_class = terms
    logits = tl.load(ptr + offset, tl.where(counted, mask, False), float("-inf"))
    if softcap is not None:
        logits, slope = capped_with_slope(logits, softcap)
    gradient = _exp(logits.to(tl.float32) - top) * on_power
    if smoothing is not None:
        gradient -= on_class * _class_weights(weight_ptr, head + offset, mask)
    gradient = tl.where(offset == (label - head).to(tl.int32), gradient - on_label, gradient)
    if softcap is not None:
        gradient *= slope
    tl.store(out_ptr + offset, gradient, mask)
