"""The FP8 feed-forward module, and its calibration."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..fp8.arguments import FP8, UNIT, checked_scales
from ..fp8.ops import fp8_ffn_residual
from ..fp8.quantize_ops import quantize_fp8
from ..runtime import checks

# Activations may be this many times the amax of the calibration batch before they saturate.
# That costs no precision until values fall below the normal range, which spans 2**15.
_HEADROOM = 16


class FP8FeedForward(torch.nn.Module):
    """down(gelu_tanh(up(x))) in FP8, for inference, with scales found from a calibration batch.

    `calibration` is [..., in_features], and should be like the inputs to come. The module takes
    the layers' dtype and device, and keeps no reference to them.
    """

    up_weight: Tensor
    up_bias: Tensor
    up_inverse_scale: Tensor
    down_weight: Tensor
    down_bias: Tensor
    down_inverse_scale: Tensor
    _no_residual: Tensor

    def __init__(self, up: torch.nn.Linear, down: torch.nn.Linear, calibration: Tensor) -> None:
        super().__init__()
        _check(up, down, calibration)
        dtype = up.weight.dtype
        with torch.no_grad(), torch.autocast(calibration.device.type, enabled=False):
            x = calibration.reshape(-1, up.in_features).float()
            projected = x @ up.weight.float().T + _bias(up).float()
            hidden = torch.nn.functional.gelu(projected, approximate="tanh")
            first, second = _calibrated(up.weight, x), _calibrated(down.weight, hidden)
            for name, layer, found in (("up", up, first), ("down", down, second)):
                # As bytes, since `Module.to(dtype)` would convert float8 too.
                self.register_buffer(f"{name}_weight", found.weight.view(torch.uint8))
                self.register_buffer(f"{name}_bias", _bias(layer).to(dtype, copy=True))
                self.register_buffer(f"{name}_inverse_scale", found.inverse_scale.to(dtype))
        self.register_buffer("_no_residual", torch.zeros_like(self.down_bias), persistent=False)
        self.scales = checked_scales(first.alpha, second.alpha, first.scale, second.scale)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Adding a `residual` here saves a kernel and a rounding."""
        up_bias = self.up_bias
        if isinstance(x, Tensor):
            checks.dtype("x", x, up_bias.dtype, "like the module")
        return fp8_ffn_residual(
            x,
            self.up_inverse_scale,
            self.up_weight.view(FP8),
            up_bias,
            self.down_inverse_scale,
            self.down_weight.view(FP8),
            self.down_bias,
            self._no_residual if residual is None else residual,
            *self.scales,
        )

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.scales, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        checks.shape("the stored scales", state, (4,), "as this module writes them")
        self.scales = checked_scales(*state.tolist())

    def extra_repr(self) -> str:
        width, k = self.up_weight.shape
        return f"{k} -> {width} -> {len(self.down_weight)}"


class _Calibrated(NamedTuple):
    weight: Tensor
    inverse_scale: Tensor
    alpha: float
    scale: float


def _calibrated(weight: Tensor, inputs: Tensor) -> _Calibrated:
    """Move half of each channel's excess, in bits, from the inputs into the weights.

    That is SmoothQuant's rule. Here the factors are powers of two, so that they round nothing.
    """
    input_amax = _channel_amax(inputs)
    excess = torch.log2(input_amax / _channel_amax(weight))
    factors = torch.exp2(((excess - excess.median()) / 2).round().clamp(-12, 12))
    quantized, weight_scale = quantize_fp8(weight.float() * factors)
    scale = (input_amax / factors).max().item() * _HEADROOM / torch.finfo(FP8).max
    return _Calibrated(quantized, 1 / factors, scale * weight_scale.item(), scale)


def _channel_amax(rows: Tensor) -> Tensor:
    """A quiet channel counts as a typical one, since it may only be quiet in this batch."""
    amax = rows.abs().amax(0).float()
    used = amax[amax > 0]
    return amax.clamp(min=used.median()) if len(used) else torch.ones_like(amax)


def _bias(layer: torch.nn.Linear) -> Tensor:
    return layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias.detach()


def _check(up: torch.nn.Linear, down: torch.nn.Linear, calibration: Tensor) -> None:
    for name, layer in (("up", up), ("down", down)):
        if not isinstance(layer, torch.nn.Linear):
            raise TypeError(f"{name} is a {type(layer).__name__}; expected a torch.nn.Linear")
        if any(size == 0 or size % UNIT for size in layer.weight.shape):
            raise ValueError(
                f"{name} maps {layer.in_features} features to {layer.out_features}; expected "
                f"positive multiples of {UNIT}"
            )
    tensors = {"up.weight": up.weight, "down.weight": down.weight, "calibration": calibration}
    tensors |= {"up.bias": _bias(up), "down.bias": _bias(down)}
    checks.float_tensors(**tensors)
    checks.dtype("down.weight", down.weight, up.weight.dtype, "like up.weight")
    checks.shape("down.weight", down.weight, (down.out_features, up.out_features), "to follow up")
    if calibration.shape[-1:] != (up.in_features,) or calibration.numel() == 0:
        raise ValueError(
            f"calibration has shape {list(calibration.shape)}; expected at least one row of "
            f"{up.in_features} values"
        )
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device; expected values to calibrate with")
        if not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or an infinity; expected finite values")
    if not calibration.any():
        raise ValueError("calibration is all zeros; expected inputs like those to come")
