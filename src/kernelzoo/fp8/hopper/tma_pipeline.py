"""A TMA pipeline and `wgmma` main loop for FP8 tiles of any multiple of 8 tokens, in PTX.

The hardware has such loads and MMAs, but Gluon's shapes are powers of two. So these functions are
inline PTX, on the shared memory that a `PipelineLaunch` adds. A stage holds 128 bytes of K for each
channel and each token. After the stages come their barriers, in pairs: full and empty.

A `pipeline` is the address of that memory, and a `position` is a stage and its phase. The weights
are the MMA's first operand, and `acc` is a tuple of accumulators of 64 channels by 8 tokens.
"""

from ...runtime.gluon import constexpr_function, gl, jit
from ...runtime.hopper.gemm_pipeline import WARPGROUP_ROWS, advance
from ...runtime.hopper.layouts import accumulator_layout

_READING_WARPS = gl.constexpr(8)


@jit
def _run(PTX: gl.constexpr, a=0, b=0, c=0, d=0):
    """The numbers are $1 to $4, and $0 is returned."""
    numbers = gl.to_tensor(a), gl.to_tensor(b), gl.to_tensor(c), gl.to_tensor(d)
    return gl.inline_asm_elementwise(PTX, "=r,r,r,r,r", numbers, gl.int32, False, 1)


@jit
def _barrier(pipeline, stage, EMPTIED: gl.constexpr, TILE: gl.constexpr):
    return pipeline + TILE.stages * TILE.stage_bytes + 16 * stage + 8 * EMPTIED


@jit
def new_pipeline(TILE: gl.constexpr):
    return _run(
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
        @wanted mbarrier.init.shared::cta.b64 [barriers], 1;
        @wanted mbarrier.init.shared::cta.b64 [barriers + 8], $3;
        fence.mbarrier_init.release.cluster;
        }""",
        TILE.stages * TILE.stage_bytes,
        TILE.stages,
        _READING_WARPS * TILE.cluster,
    )


@jit
def cluster_sync(TILE: gl.constexpr):
    """Every thread must call this before it uses the pipeline."""
    if TILE.cluster > 1:
        _run("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")


@jit
def is_first_thread():
    return _run("mov.u32 $0, %tid.x;") % 128 == 0


@jit
def _wait(barrier, phase):
    _run(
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
def _with_descriptors(kernel: str, instructions: str) -> str:
    """The kernel's first arguments describe x and the weights, in five parameters each."""
    return f"""{{
    .reg .b64 x, weights;
    .reg .b16 both;
    cvta.param.u64 x, {kernel}_param_0;
    cvta.param.u64 weights, {kernel}_param_5;
    mov.b16 both, 3;
    {instructions};
    }}"""


@constexpr_function
def _load(operand: str, cluster: int) -> str:
    load = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    arguments = f"[$1], [{operand}, {{$2, $3}}], [$4]"
    load += f".multicast::cluster {arguments}, both" if cluster > 1 else f" {arguments}"
    return load


@jit
def prefetch_descriptors(KERNEL: gl.constexpr):
    _run(_with_descriptors(KERNEL, "prefetch.tensormap [x]; prefetch.tensormap [weights]"))


@jit
def load_stage(pipeline, position, token, channel, step, KERNEL: gl.constexpr, TILE: gl.constexpr):
    """For one thread. The CTAs of a cluster take turns to load x for both."""
    stage, phase = position
    _wait(_barrier(pipeline, stage, True, TILE), phase ^ 1)  # A new barrier is past phase 1.
    full, weights = _barrier(pipeline, stage, False, TILE), pipeline + stage * TILE.stage_bytes
    _run("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", full, TILE.stage_bytes)
    k = step * TILE.block_k
    _run(_with_descriptors(KERNEL, _load("weights", 1)), weights, k, channel, full)
    if step % TILE.cluster == gl.program_id(0) % TILE.cluster:
        x = weights + TILE.channels * TILE.block_k
        _run(_with_descriptors(KERNEL, _load("x", TILE.cluster)), x, k, token, full)
    return advance(stage, phase, TILE.stages)


@jit
def wait_for_consumers(pipeline, position, TILE: gl.constexpr):
    """For the producer thread. A CTA must not exit while its cluster can still signal to it."""
    if TILE.cluster > 1:
        for _ in range(TILE.stages):
            _wait(_barrier(pipeline, position[0], True, TILE), position[1] ^ 1)
            position = advance(position[0], position[1], TILE.stages)


@jit
def _release(pipeline, next_stage, wanted, TILE: gl.constexpr):
    """Hand back the stage before `next_stage`, to each CTA that fills it."""
    empty = _barrier(pipeline, gl.where(next_stage == 0, TILE.stages, next_stage) - 1, True, TILE)
    _run(_arrival(TILE.cluster), empty, gl.where(wanted, TILE.cluster, 0))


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
def _wgmma_ptx(tokens: int) -> str:
    """One K step. Its three scalars, each given four times, follow the accumulator operands."""
    registers = ", ".join(f"${place}" for place in range(tokens // 2))
    wgmma = f"wgmma.mma_async.sync.aligned.m64n{tokens}k32.f32.e4m3.e4m3 {{{registers}}}, a, b"
    later = f"add.s64 a, a, 2; add.s64 b, b, 2; {wgmma}, 1, 1, 1;\n"
    # The high half of a matrix's descriptor: lines are swizzled, in groups 1,024 bytes apart.
    return f"""{{
    .reg .pred adding;
    .reg .b64 a, b;
    mov.b64 a, {{${tokens}, 0x40000040}};
    mov.b64 b, {{${tokens + 4}, 0x40000040}};
    setp.ne.b32 adding, ${tokens + 8}, 0;
    wgmma.fence.sync.aligned;
    {wgmma}, adding, 1, 1;
    {3 * later}
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 1;
    }}"""


@constexpr_function
def _constraints(acc: int, numbers: int) -> str:
    """The registers of the `acc` are both results and inputs."""
    return ",".join(["=f"] * acc + [str(place) for place in range(acc)] + ["r"] * numbers)


@constexpr_function
def _floats(count: int) -> tuple[object, ...]:
    return (gl.float32,) * count


@jit
def _update(acc, PTX: gl.constexpr, numbers):
    RULES: gl.constexpr = _constraints(4 * len(acc), 4 * len(numbers))
    return gl.inline_asm_elementwise(PTX, RULES, acc + numbers, _floats(len(acc)), False, 4)


@jit
def new_accumulators(TILE: gl.constexpr):
    acc = ()
    for _ in gl.static_range(TILE.tokens // 8):
        acc += (gl.zeros((WARPGROUP_ROWS, 8), gl.float32, accumulator_layout(8, 8)),)
    return acc


@jit
def mma(acc, pipeline, position, first, end, TILE: gl.constexpr, WARPGROUP: gl.constexpr):
    """Issue K steps `first` to `end` since the last promotion, and leave the last one running."""
    stage, phase = position
    for step in range(first, end):
        _wait(_barrier(pipeline, stage, False, TILE), phase)
        start = (pipeline & 0x3FFFF) // 16 + stage * (TILE.stage_bytes // 16)
        weight = start + WARPGROUP * WARPGROUP_ROWS * TILE.block_k // 16
        x = start + TILE.channels * TILE.block_k // 16
        acc = _update(acc, _wgmma_ptx(TILE.tokens), (weight, x, step))
        _release(pipeline, stage, step > 0, TILE)
        stage, phase = advance(stage, phase, TILE.stages)
    return acc, (stage, phase)


@jit
def drain(acc, pipeline, position, steps, TILE: gl.constexpr):
    acc = _update(acc, "wgmma.wait_group.sync.aligned 0;", ())
    _release(pipeline, position[0], steps > 0, TILE)
    return acc


@jit
def added(totals, acc):
    """Promote `acc` into `totals`. As PTX, since LLVM would delay it until `acc` is reused."""
    ADD: gl.constexpr = "add.f32 $0, $1, $2;"
    result = ()
    for i in gl.static_range(len(acc)):
        pair = totals[i], acc[i]
        result += (gl.inline_asm_elementwise(ADD, "=f,f,f", pair, gl.float32, False, 1),)
    return result
