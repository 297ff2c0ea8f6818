"""Split-K within a cluster: its CTAs add up their accumulators in distributed shared memory.

Each CTA owns an equal share of the rows, a multiple of 16. Every CTA writes those rows of its tile
straight into the owner's receive buffer, and the owner adds them in a fixed order. The kernel must
be launched by a `ClusterLaunch`.
"""

from ..gluon import gl, jit

_BARRIER_BYTES = gl.constexpr(16)


def receive_bytes(rows: int, columns: int) -> int:
    size: int = 4 * rows * columns + _BARRIER_BYTES.value
    return size


@jit
def open_receive_buffer(ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """Tell the cluster that this CTA is ready to receive, and return its buffer's address."""
    return gl.inline_asm_elementwise(
        """{
        .reg .pred first;
        .reg .b32 thread, start, size, barrier;
        mov.u32 thread, %tid.x;
        setp.eq.u32 first, thread, 0;
        mov.u32 start, global_smem;
        mov.u32 size, %dynamic_smem_size;
        add.u32 barrier, start, size;
        sub.u32 barrier, barrier, $2;
        @first mbarrier.init.shared::cta.b64 [barrier], 1;
        fence.mbarrier_init.release.cluster;
        barrier.cluster.arrive.relaxed.aligned;
        sub.u32 $0, barrier, $1;
        }""",
        "=r,r,r",
        [gl.to_tensor(4 * ROWS * COLUMNS), gl.to_tensor(_BARRIER_BYTES)],
        gl.int32,
        False,
        1,
    )


@jit
def wait_for_receive_buffers():
    """Wait until every CTA of the cluster has opened its receive buffer."""
    gl.inline_asm_elementwise("barrier.cluster.wait.aligned;", "=r", [], gl.int32, False, 1)


@jit
def _places(ROWS: gl.constexpr, COLUMNS: gl.constexpr, SHARE: gl.constexpr, LAYOUT: gl.constexpr):
    """Return each value's owner, and where in a share the four values of its thread begin.

    A warp's 16 by 8 values lie in the order of its lanes, which avoids bank conflicts.
    """
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    block = column // 8 * (SHARE // 16) + row % SHARE // 16
    return row // SHARE, (block * 32 + row % 8 * 4 + column % 8 // 2) * 16


@jit
def reduce_scatter(tile, receive_buffer, CLUSTER: gl.constexpr, LAYOUT: gl.constexpr):
    """Return this CTA's rows of the sum of all the cluster's tiles, in the MMA layout LAYOUT.

    `tile` is an fp32 accumulator in which no two threads hold the same value.
    """
    ROWS: gl.constexpr = tile.shape[0]
    COLUMNS: gl.constexpr = tile.shape[1]
    SHARE: gl.constexpr = ROWS // CLUSTER
    SHARE_BYTES: gl.constexpr = 4 * SHARE * COLUMNS
    barrier = receive_buffer + CLUSTER * SHARE_BYTES
    MMA_LAYOUT: gl.constexpr = tile.type.layout
    owner, offset = _places(ROWS, COLUMNS, SHARE, MMA_LAYOUT)
    gl.inline_asm_elementwise(
        """{
        .reg .b32 place, barrier;
        mapa.shared::cluster.u32 place, $8, $12;
        mapa.shared::cluster.u32 barrier, $16, $12;
        st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32
            [place], {$4, $5, $6, $7}, [barrier];
        }""",
        "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r,r,r,r,r,r,r,r",
        [tile, receive_buffer + gl.program_id(0) % CLUSTER * SHARE_BYTES + offset, owner, barrier],
        gl.int32,
        False,
        4,
    )
    gl.inline_asm_elementwise(
        """{
        .reg .pred first, arrived;
        .reg .b32 thread;
        mov.u32 thread, %tid.x;
        setp.eq.u32 first, thread, 0;
        @first mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;
        again:
        mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 arrived, [$1], 0;
        @!arrived bra again;
        }""",
        "=r,r,r",
        [barrier, gl.to_tensor(CLUSTER * SHARE_BYTES)],
        gl.int32,
        False,
        1,
    )
    place = receive_buffer + _places(SHARE, COLUMNS, SHARE, LAYOUT)[1]
    total = _received(place)
    for sender in gl.static_range(1, CLUSTER):
        total += _received(place + sender * SHARE_BYTES)
    return total


@jit
def _received(place):
    return gl.inline_asm_elementwise(
        "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];",
        "=r,=r,=r,=r,r,r,r,r",
        [place],
        gl.float32,
        False,
        4,
    )
