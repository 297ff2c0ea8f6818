"""A TMA pipeline and `wgmma` main loop in PTX, for tiles of 128 rows by any multiple of 8 columns.

The hardware has such MMAs, and can multicast a load to both CTAs of a cluster. But Gluon's shapes
are powers of two, and its multicast changes between releases. So these functions are inline PTX, on
the shared memory that a `PipelineLaunch` adds. A stage holds 128 bytes of K for each row of the
left operand, then for each column of the right one. After the stages come their barriers, in
pairs: full and empty.

A `pipeline` is the address of that memory, and a `position` is a stage and its phase. `acc` is a
tuple of accumulators of 64 rows, side by side. A TILE has `stages`, `stage_bytes` and `cluster`.
A descriptor is named by its KERNEL, and by its PLACE among that kernel's first arguments.
"""

from ..gluon import constexpr_function, gl, jit
from .gemm_pipeline import WARPGROUP_ROWS, advance
from .layouts import accumulator_layout

BOX_BYTES = gl.constexpr(WARPGROUP_ROWS * 128)
"""A warp group's rows of a stage. A transposed operand comes in boxes of this size too."""


@jit
def run_ptx(PTX: gl.constexpr, a=0, b=0, c=0, d=0):
    """The numbers are $1 to $4, and $0 is returned."""
    numbers = gl.to_tensor(a), gl.to_tensor(b), gl.to_tensor(c), gl.to_tensor(d)
    return gl.inline_asm_elementwise(PTX, "=r,r,r,r,r", numbers, gl.int32, False, 1)


@jit
def _barrier(pipeline, stage, EMPTIED: gl.constexpr, TILE: gl.constexpr):
    return pipeline + TILE.stages * TILE.stage_bytes + 16 * stage + 8 * EMPTIED


@jit
def new_pipeline(TILE: gl.constexpr, ARRIVALS: gl.constexpr = 1, CONSUMERS: gl.constexpr = 2):
    """A stage is full after so many of the producer's ARRIVALS. CONSUMERS are warp groups."""
    return run_ptx(
        """{
        .reg .pred wanted;
        .reg .b32 thread, size, barriers;
        mov.u32 $0, global_smem;
        mov.u32 size, %dynamic_smem_size;
        add.u32 $0, $0, size;
        sub.u32 $0, $0, $1;
        mad.lo.s32 $0, $2, -16, $0;
        and.b32 $0, $0, -1024;
        mov.u32 thread, %tid.x;
        setp.lt.u32 wanted, thread, $2;
        mad.lo.u32 barriers, thread, 16, $1;
        add.u32 barriers, barriers, $0;
        @wanted mbarrier.init.shared::cta.b64 [barriers], $4;
        @wanted mbarrier.init.shared::cta.b64 [barriers + 8], $3;
        fence.mbarrier_init.release.cluster;
        }""",
        TILE.stages * TILE.stage_bytes,
        TILE.stages,
        4 * CONSUMERS * TILE.cluster,
        ARRIVALS,
    )


@jit
def cluster_sync(TILE: gl.constexpr):
    """Every thread must call this before it uses the pipeline."""
    if TILE.cluster > 1:
        run_ptx("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")


@jit
def thread_index():
    return run_ptx("mov.u32 $0, %tid.x;")


@jit
def wait_barrier(barrier, phase):
    run_ptx(
        """{
        .reg .pred passed;
        again:
        mbarrier.try_wait.parity.shared::cta.b64 passed, [$1], $2;
        @!passed bra again;
        }""",
        barrier,
        phase,
    )


@constexpr_function
def with_descriptor(kernel: str, place: int, instruction: str, rank: int = 2) -> str:
    """A descriptor takes one of a kernel's parameters, and two more for each of its axes."""
    return f"""{{
    .reg .b64 matrix;
    .reg .b16 both;
    cvta.param.u64 matrix, {kernel}_param_{(1 + 2 * rank) * place};
    mov.b16 both, 3;
    {instruction};
    }}"""


@constexpr_function
def _load(cluster: int, once: bool) -> str:
    load = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    arguments = "[$1], [matrix, {$2, $3}], [$4]"
    if cluster > 1:
        load, arguments = f"{load}.multicast::cluster", f"{arguments}, both"
    if once:
        policy = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy"
        load, arguments = f"{policy}; {load}.L2::cache_hint", f"{arguments}, policy"
    return f"{load} {arguments}"


@jit
def prefetch_descriptors(KERNEL: gl.constexpr, COUNT: gl.constexpr):
    for place in gl.static_range(COUNT):
        run_ptx(with_descriptor(KERNEL, place, "prefetch.tensormap [matrix]"))


@jit
def wait_until_empty(pipeline, position, TILE: gl.constexpr):
    """Return the stage's address and its full barrier."""
    stage, phase = position
    wait_barrier(_barrier(pipeline, stage, True, TILE), phase ^ 1)  # A new barrier is past phase 1.
    return pipeline + stage * TILE.stage_bytes, _barrier(pipeline, stage, False, TILE)


@jit
def wait_until_full(pipeline, position, TILE: gl.constexpr):
    wait_barrier(_barrier(pipeline, position[0], False, TILE), position[1])


@jit
def acquire(pipeline, position, TILE: gl.constexpr, BYTES: gl.constexpr = None):
    """For one thread. `wait_until_empty`, and expect TMA to fill the stage, or BYTES of it."""
    address, full = wait_until_empty(pipeline, position, TILE)
    run_ptx(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", full, BYTES or TILE.stage_bytes
    )
    return address, full


@jit
def load_box(
    KERNEL: gl.constexpr,
    PLACE: gl.constexpr,
    row,
    column,
    address,
    full,
    CLUSTER: gl.constexpr = 1,
    ONCE: gl.constexpr = False,
):
    """For one thread. The box arrives at that address in each of CLUSTER CTAs.

    What is read only ONCE is the first to leave L2.
    """
    run_ptx(with_descriptor(KERNEL, PLACE, _load(CLUSTER, ONCE)), address, column, row, full)


@jit
def prefetch_box(KERNEL: gl.constexpr, PLACE: gl.constexpr, row, column):
    """For one thread. Into L2, which is safe before `gdc_wait`."""
    PREFETCH: gl.constexpr = "cp.async.bulk.prefetch.tensor.2d.L2.global [matrix, {$1, $2}]"
    run_ptx(with_descriptor(KERNEL, PLACE, PREFETCH), column, row)


@jit
def has_turn(step, TILE: gl.constexpr):
    """The CTAs of a cluster take turns to load the operand that they share."""
    return step % TILE.cluster == gl.program_id(0) % TILE.cluster


@jit
def wait_for_consumers(pipeline, position, TILE: gl.constexpr):
    """For the producer thread. A CTA must not exit while its cluster can still signal to it."""
    if TILE.cluster > 1:
        for _ in range(TILE.stages):
            wait_barrier(_barrier(pipeline, position[0], True, TILE), position[1] ^ 1)
            position = advance(position[0], position[1], TILE.stages)


@jit
def release(pipeline, next_stage, wanted, TILE: gl.constexpr):
    """Hand back the stage before `next_stage`, to each CTA that fills it."""
    empty = _barrier(pipeline, gl.where(next_stage == 0, TILE.stages, next_stage) - 1, True, TILE)
    run_ptx(_arrival(TILE.cluster), empty, gl.where(wanted, TILE.cluster, 0))


@constexpr_function
def _arrival(cluster: int) -> str:
    arrive = "@wanted mbarrier.arrive.shared::cta.b64 _, [$1];"
    if cluster > 1:
        arrive = """@wanted mapa.shared::cluster.u32 lane, $1, lane;
        @wanted mbarrier.arrive.shared::cluster.b64 _, [lane];"""
    return f"""{{
    .reg .pred wanted;
    .reg .b32 lane;
    mov.u32 lane, %laneid;
    setp.lt.u32 wanted, lane, $2;
    {arrive}
    }}"""


@constexpr_function
def _wgmma_ptx(count: int, each: int, element: str, left_transposed: bool, transposed: bool) -> str:
    """One K step, for `count` accumulators of `each` columns.

    Its three scalars follow the accumulators' operands, each as often as one has registers.
    """
    columns, repeats = count * each, each // 2
    registers = ", ".join(f"${place}" for place in range(columns // 2))
    k, flags = (
        (32, "1, 1") if element == "e4m3" else (16, f"1, 1, {left_transposed:d}, {transposed:d}")
    )
    shape = f"m64n{columns}k{k}.f32.{element}.{element}"
    wgmma = f"wgmma.mma_async.sync.aligned.{shape} {{{registers}}}, a, b"
    # In units of 16 bytes. A transposed operand has a line for each K.
    a, b = (8 * k if own else 2 for own in (left_transposed, transposed))
    later = f"add.s64 a, a, {a}; add.s64 b, b, {b}; {wgmma}, 1, {flags};\n"
    # The high half of a matrix's descriptor: lines are swizzled, in groups 1,024 bytes apart.
    return f"""{{
    .reg .pred adding;
    .reg .b64 a, b;
    mov.b64 a, {{${columns}, 0x40000040}};
    mov.b64 b, {{${columns + repeats}, 0x40000040}};
    setp.ne.b32 adding, ${columns + 2 * repeats}, 0;
    wgmma.fence.sync.aligned;
    {wgmma}, adding, {flags};
    {3 * later}
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 1;
    }}"""


@constexpr_function
def _constraints(acc: int, numbers: int) -> str:
    """The registers of the `acc` are both results and inputs."""
    return ",".join(["=f"] * acc + [str(place) for place in range(acc)] + ["r"] * numbers)


@constexpr_function
def repeated(dtype: object, count: int) -> tuple[object, ...]:
    """The dtypes of inline PTX that has several results."""
    return (dtype,) * count


@jit
def update(acc, PTX: gl.constexpr, numbers):
    """PTX gets `acc` twice, and then each of the numbers as often as one of `acc` has registers."""
    EACH: gl.constexpr = acc[0].shape[1] // 2
    RULES: gl.constexpr = _constraints(EACH * len(acc), EACH * len(numbers))
    return gl.inline_asm_elementwise(
        PTX, RULES, acc + numbers, repeated(gl.float32, len(acc)), False, EACH
    )


@jit
def new_accumulators(COLUMNS: gl.constexpr, EACH: gl.constexpr, BITS: gl.constexpr):
    """Split the COLUMNS into accumulators of EACH, for operands of so many BITS."""
    acc = ()
    for _ in gl.static_range(COLUMNS // EACH):
        acc += (gl.zeros((WARPGROUP_ROWS, EACH), gl.float32, accumulator_layout(EACH, BITS)),)
    return acc


@jit
def mma(acc, pipeline, position, first, end, TILE: gl.constexpr, WARPGROUP: gl.constexpr):
    """Issue K steps `first` to `end`, and leave the last one running. Step 0 starts from zero.

    TILE also has the operands' `element` type, `left_transposed`, and `transposed` for the right.
    """
    PTX: gl.constexpr = _wgmma_ptx(
        len(acc), acc[0].shape[1], TILE.element, TILE.left_transposed, TILE.transposed
    )
    # Bit 16 of a descriptor starts the distance between a transposed operand's boxes.
    BOXES: gl.constexpr = (BOX_BYTES // 16 << 16) * TILE.transposed
    stage, phase = position
    for step in range(first, end):
        wait_until_full(pipeline, (stage, phase), TILE)
        start = (pipeline & 0x3FFFF) // 16 + stage * (TILE.stage_bytes // 16)
        left, right = start + WARPGROUP * BOX_BYTES // 16, start + (2 * BOX_BYTES // 16 + BOXES)
        acc = update(acc, PTX, (left, right, step))
        release(pipeline, stage, step > 0, TILE)
        stage, phase = advance(stage, phase, TILE.stages)
    return acc, (stage, phase)


@jit
def drain(acc, pipeline, position, steps, TILE: gl.constexpr):
    acc = update(acc, "wgmma.wait_group.sync.aligned 0;", ())
    release(pipeline, position[0], steps > 0, TILE)
    return acc
