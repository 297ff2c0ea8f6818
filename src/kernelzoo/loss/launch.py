"""The steps of the losses on a GPU. `portable.py` has the same steps for a CPU.

Each method takes examples, and returns a function of tensors that writes the last of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..runtime import layout
from ..runtime.device import Device
from ..runtime.launcher import Launch
from ..runtime.sizes import ceil_div
from . import kernels, statistics_kernels, tiles
from .arguments import Options

Step = Callable[..., None]


def _nothing(*tensors: Tensor | None) -> None:
    pass


@dataclass(frozen=True)
class Steps:
    device: Device
    classes: int
    options: Options

    def forward(self, logits: Tensor, first: int = 0) -> Step:
        """Of the logits, target, class weights, records and unreduced losses."""
        return self._by_row(kernels.cross_entropy_fwd, logits, first)

    def statistics(self, logits: Tensor, first: int = 0) -> Step:
        """Of the logits, labels, class weights and statistics."""
        return self._by_row(statistics_kernels.row_statistics_fwd, logits, first)

    def reduce(self, rows: int) -> Step:
        """Of the target, class weights, records and loss. Without a loss it only counts.

        Like every step, it must be given None in the same places at each call.
        """
        block = min(tiles.REDUCE_BLOCK, max(512, 1 << rows.bit_length()))
        return self._bind(
            kernels.cross_entropy_reduce, 1, warps=tiles.REDUCE_WARPS, rows=rows, BLOCK=block
        )

    def backward(self, logits: Tensor, out_stride: int) -> Step:
        """Of the logits, target, class weights, records, loss's gradient and logits' gradient."""
        alike = (layout.dense_row_stride(logits) - out_stride) % _vector(logits) == 0
        return self._by_block(kernels.cross_entropy_bwd, logits, alike, out_stride=out_stride)

    def statistics_backward(self, logits: Tensor, first: int = 0) -> Step:
        """Of the logits, labels, class weights, statistics, their gradient and the logits'."""
        return self._by_block(statistics_kernels.row_statistics_bwd, logits, True, first=first)

    def both(self, logits: Tensor, first: int) -> Step:
        """Of the logits, which become their gradient, the target, records and loss's gradient."""
        rows, vector = layout.row_count(logits), _vector(logits)
        shape = self._row_shape(logits, vector, tiles.both(self.classes, vector))
        return self._bind(kernels.cross_entropy_fwd_bwd, rows, first=first, **shape)

    def _by_row(self, kernel: Any, logits: Tensor, first: int) -> Step:
        rows, vector = layout.row_count(logits), _vector(logits)
        if not rows:
            return _nothing
        tile = tiles.forward(self.device, rows, self.classes, vector)
        return self._bind(kernel, rows, first=first, **self._row_shape(logits, vector, tile))

    def _by_block(self, kernel: Any, logits: Tensor, vectors: bool, **arguments: int) -> Step:
        if not logits.numel():
            return _nothing
        tile = tiles.backward(self.classes, _vector(logits))
        programs = layout.row_count(logits) * ceil_div(self.classes, tile.block)
        shape = self._row_shape(logits, _vector(logits) if vectors else 1, tile)
        return self._bind(kernel, programs, **arguments, **shape)

    def _row_shape(self, logits: Tensor, vector: int, tile: tiles.Tile) -> dict[str, Any]:
        stride = layout.dense_row_stride(logits)
        return {
            "warps": tile.warps,
            "stride": stride,
            "VECTOR": vector,
            "EDGES": bool(stride % vector or self.classes % vector),
            "BLOCK": tile.block,
            "LANES": tile.lanes,
        }

    def _bind(self, kernel: Any, programs: int, *, warps: int, **arguments: object) -> Step:
        options = self.options
        arguments |= {
            "ignore_index": options.ignore_index,
            "smoothing": float(options.label_smoothing) or None,
            "softcap": options.softcap and float(options.softcap),
            "z_loss": float(options.z_loss) or None,
            "CLASSES": self.classes,
            "REDUCTION": options.reduction,
        }
        taken = {name: value for name, value in arguments.items() if name in kernel.arg_names}
        return Launch(kernel, (programs,), self.device, warps=warps, **taken).run


def rescale(device: Device, size: int) -> Step:
    """Of a dense gradient, the loss's gradient, and the one that it was computed for."""
    if not size:
        return _nothing
    most = device.sm_count * tiles.RESCALE_PROGRAMS_PER_SM
    return Launch(
        kernels.rescale_gradient,
        (min(most, ceil_div(size, tiles.RESCALE_BLOCK)),),
        device,
        warps=tiles.RESCALE_WARPS,
        size=size,
        BLOCK=tiles.RESCALE_BLOCK,
    ).run


def _vector(logits: Tensor) -> int:
    return tiles.VECTOR_BYTES // logits.element_size()
