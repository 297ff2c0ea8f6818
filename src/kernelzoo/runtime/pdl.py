"""Device functions for programmatic dependent launch (PDL), on sm_90 and later.

With PDL a kernel starts while the one before it is still finishing. It may compute addresses and
prefetch into L2 at once, but must call `gdc_wait` before it reads what that kernel may write.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def gdc_wait(PDL: tl.constexpr, LAUNCH_DEPENDENTS: tl.constexpr = True):
    """Wait until all earlier kernels have finished, then let the next kernel start."""
    if PDL:
        cuda.gdc_wait()
    if PDL and LAUNCH_DEPENDENTS:
        # Not before the wait: the next kernel may assume that all but this one are complete.
        cuda.gdc_launch_dependents()


@triton.jit
def gdc_wait_as_last(PDL: tl.constexpr):
    """For an op's last kernel: let the next start, then wait. Every op's first kernel waits too."""
    if PDL:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()


@triton.jit
def prefetch_rows(first_ptr, stride, count, width):
    """Ask for `count` rows, at most one for each thread, to be brought into L2.

    This is safe before `gdc_wait`. L2 is where the GPU's writes become coherent, so a line
    fetched early still receives whatever an earlier kernel has yet to store in it.
    """
    ITEM_BYTES: tl.constexpr = first_ptr.dtype.element_ty.primitive_bitwidth // 8
    # The instruction takes whole 16-byte units. Rounding outward never leaves the row's pages.
    tl.inline_asm_elementwise(
        """{
        .reg .pred wanted;
        .reg .b32 row, size;
        .reg .b64 start, end;
        mov.u32 row, %tid.x;
        setp.lt.s32 wanted, row, $3;
        cvt.u64.u32 start, row;
        mad.lo.s64 start, start, $2, $1;
        add.s64 end, start, $4;
        and.b64 start, start, -16;
        and.b64 end, end, -16;
        sub.s64 end, end, start;
        cvt.u32.u64 size, end;
        @wanted cp.async.bulk.prefetch.L2.global [start], size;
        mov.u32 $0, 0;
        }""",
        "=r,l,l,r,l",
        [
            first_ptr.to(tl.int64),
            tl.cast(stride, tl.int64) * ITEM_BYTES,
            tl.cast(count, tl.int32),
            tl.cast(width * ITEM_BYTES + 15, tl.int64),
        ],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_span(ptr, start, size, end):
    """Prefetch `size` elements from `start` into L2, stopping at `end`. Safe before `gdc_wait`."""
    prefetch_rows(ptr + start, 0, start < end, tl.minimum(end - start, size))


@triton.jit
def prefetch_lines(pointers):
    """Prefetch each pointer's 128-byte line into L2. Safe before `gdc_wait`."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def scheduling_barrier():
    """Stop ptxas from moving instructions past this point, with a loop that never repeats.

    Otherwise it moves address arithmetic to after a wait, and delays loads to save registers.
    """
    tl.inline_asm_elementwise(
        """{
        .reg .pred never;
        .reg .b32 size;
        mov.u32 size, %dynamic_smem_size;
        setp.eq.u32 never, size, -1;
        again:
        @never pmevent 0;
        @never bra.uni again;
        }""",
        "=r",
        [],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
