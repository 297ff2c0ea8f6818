"""Gluon device functions with which the programs of a `ClusterLaunch` add up their tiles.

Each program owns an equal share of the rows, a multiple of 16. It receives those rows of every
program's tile straight into its shared memory, and adds them in a fixed order.
"""

from .gluon import gl, jit

_BARRIER_BYTES = gl.constexpr(16)


def inbox_bytes(rows: int, columns: int) -> int:
    size: int = 4 * rows * columns + _BARRIER_BYTES.value
    return size


@jit
def open_inbox(ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """Tell the cluster that this program is ready to receive, and return its inbox's address."""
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
def await_inboxes():
    """Wait until all the cluster's inboxes are open."""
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
def own_share_of_sum(tile, inbox, CLUSTER: gl.constexpr, LAYOUT: gl.constexpr):
    """Takes an fp32 product, of which no two threads hold the same value. LAYOUT is a product's."""
    ROWS: gl.constexpr = tile.shape[0]
    COLUMNS: gl.constexpr = tile.shape[1]
    SHARE: gl.constexpr = ROWS // CLUSTER
    SHARE_BYTES: gl.constexpr = 4 * SHARE * COLUMNS
    barrier = inbox + CLUSTER * SHARE_BYTES
    PRODUCT: gl.constexpr = tile.type.layout
    owner, offset = _places(ROWS, COLUMNS, SHARE, PRODUCT)
    gl.inline_asm_elementwise(
        """{
        .reg .b32 place, barrier;
        mapa.shared::cluster.u32 place, $8, $12;
        mapa.shared::cluster.u32 barrier, $16, $12;
        st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32
            [place], {$4, $5, $6, $7}, [barrier];
        }""",
        "=r,=r,=r,=r,r,r,r,r,r,r,r,r,r,r,r,r,r,r,r,r",
        [tile, inbox + gl.program_id(0) % CLUSTER * SHARE_BYTES + offset, owner, barrier],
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
    place = inbox + _places(SHARE, COLUMNS, SHARE, LAYOUT)[1]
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
