"""Gluon device functions for a ring of FP8 operands, whose tiles take any multiple of 8 tokens.

The hardware has such loads and products, but Gluon's shapes are powers of two. So these are PTX,
on the memory that a `RingLaunch` adds. A stage holds a line of each channel and of each token.
After the stages come their barriers, in pairs: filled and emptied.

A `ring` is an address, and a `position` is a stage and its phase. The weights are the product's
first operand, and its `sums` are a tuple of tiles of 64 channels by 8 tokens.
"""

from ..runtime.gluon import constexpr_function, gl, jit
from ..runtime.group_layouts import of_sums
from ..runtime.pipeline import GROUP_ROWS, advance

_READING_WARPS = gl.constexpr(8)


@jit
def _run(PTX: gl.constexpr, a=0, b=0, c=0, d=0):
    """The numbers are $1 to $4, and $0 is returned."""
    numbers = gl.to_tensor(a), gl.to_tensor(b), gl.to_tensor(c), gl.to_tensor(d)
    return gl.inline_asm_elementwise(PTX, "=r,r,r,r,r", numbers, gl.int32, False, 1)


@jit
def _barrier(ring, stage, EMPTIED: gl.constexpr, TILE: gl.constexpr):
    return ring + TILE.stages * TILE.stage_bytes + 16 * stage + 8 * EMPTIED


@jit
def new_ring(TILE: gl.constexpr):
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
def await_cluster(TILE: gl.constexpr):
    """Every thread must call this before it uses the ring."""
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
def fill(ring, position, token, channel, step, KERNEL: gl.constexpr, TILE: gl.constexpr):
    """For one thread. The programs of a cluster take turns to load x for both."""
    stage, phase = position
    _wait(_barrier(ring, stage, True, TILE), phase ^ 1)  # A new barrier is past phase 1.
    filled, weights = _barrier(ring, stage, False, TILE), ring + stage * TILE.stage_bytes
    _run("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", filled, TILE.stage_bytes)
    depth = step * TILE.step
    _run(_with_descriptors(KERNEL, _load("weights", 1)), weights, depth, channel, filled)
    if step % TILE.cluster == gl.program_id(0) % TILE.cluster:
        x = weights + TILE.channels * TILE.step
        _run(_with_descriptors(KERNEL, _load("x", TILE.cluster)), x, depth, token, filled)
    return advance(stage, phase, TILE.stages)


@jit
def outlast_readers(ring, position, TILE: gl.constexpr):
    """For that thread. A program may not end while the other of its cluster can signal to it."""
    if TILE.cluster > 1:
        for _ in range(TILE.stages):
            _wait(_barrier(ring, position[0], True, TILE), position[1] ^ 1)
            position = advance(position[0], position[1], TILE.stages)


@jit
def _release(ring, next_stage, wanted, TILE: gl.constexpr):
    """Hand back the stage before `next_stage`, to each program that fills it."""
    emptied = _barrier(ring, gl.where(next_stage == 0, TILE.stages, next_stage) - 1, True, TILE)
    _run(_arrival(TILE.cluster), emptied, gl.where(wanted, TILE.cluster, 0))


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
def _products(tokens: int) -> str:
    """One step. Its three numbers, each given four times, follow the sums' results and inputs."""
    sums = ", ".join(f"${place}" for place in range(tokens // 2))
    product = f"wgmma.mma_async.sync.aligned.m64n{tokens}k32.f32.e4m3.e4m3 {{{sums}}}, a, b"
    later = f"add.s64 a, a, 2; add.s64 b, b, 2; {product}, 1, 1, 1;\n"
    # The high half of a matrix's descriptor: lines are swizzled, in groups 1,024 bytes apart.
    return f"""{{
    .reg .pred adding;
    .reg .b64 a, b;
    mov.b64 a, {{${tokens}, 0x40000040}};
    mov.b64 b, {{${tokens + 4}, 0x40000040}};
    setp.ne.b32 adding, ${tokens + 8}, 0;
    wgmma.fence.sync.aligned;
    {product}, adding, 1, 1;
    {3 * later}
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 1;
    }}"""


@constexpr_function
def _constraints(sums: int, numbers: int) -> str:
    """The registers of the `sums` are both results and inputs."""
    return ",".join(["=f"] * sums + [str(place) for place in range(sums)] + ["r"] * numbers)


@constexpr_function
def _floats(count: int) -> tuple[object, ...]:
    return (gl.float32,) * count


@jit
def _update(sums, PTX: gl.constexpr, numbers):
    RULES: gl.constexpr = _constraints(4 * len(sums), 4 * len(numbers))
    return gl.inline_asm_elementwise(PTX, RULES, sums + numbers, _floats(len(sums)), False, 4)


@jit
def new_sums(TILE: gl.constexpr):
    sums = ()
    for _ in gl.static_range(TILE.tokens // 8):
        sums += (gl.zeros((GROUP_ROWS, 8), gl.float32, of_sums(8, 8)),)
    return sums


@jit
def multiply(sums, ring, position, first, end, TILE: gl.constexpr, GROUP: gl.constexpr):
    """Issue steps `first` to `end` of a run, and leave the last one running."""
    stage, phase = position
    for step in range(first, end):
        _wait(_barrier(ring, stage, False, TILE), phase)
        start = (ring & 0x3FFFF) // 16 + stage * (TILE.stage_bytes // 16)
        weight = start + GROUP * GROUP_ROWS * TILE.step // 16
        x = start + TILE.channels * TILE.step // 16
        sums = _update(sums, _products(TILE.tokens), (weight, x, step))
        _release(ring, stage, step > 0, TILE)
        stage, phase = advance(stage, phase, TILE.stages)
    return sums, (stage, phase)


@jit
def end_run(sums, ring, position, steps, TILE: gl.constexpr):
    sums = _update(sums, "wgmma.wait_group.sync.aligned 0;", ())
    _release(ring, position[0], steps > 0, TILE)
    return sums


@jit
def added(totals, sums):
    """LLVM would put plain additions off until their use, by when the next run has the sums."""
    ADD: gl.constexpr = "add.f32 $0, $1, $2;"
    result = ()
    for i in gl.static_range(len(sums)):
        pair = totals[i], sums[i]
        result += (gl.inline_asm_elementwise(ADD, "=f,f,f", pair, gl.float32, False, 1),)
    return result
