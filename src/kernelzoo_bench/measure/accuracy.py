"""Is a result right? The rule that both the benchmarks and the tests apply."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..case import Outputs

USUAL_SLACK = 2
_REPEATS_WITHIN = 1e-5


class WrongResult(AssertionError):
    pass


class Oracle:
    """Judges outputs against a reference run in fp64.

    Each output may be off by `slack` times the error of the same reference run in the inputs' own
    dtypes, or times one rounding if that is more. The rule is applied to the L2 error, which sees
    a slight bias, and to the largest error, which sees one bad element.
    """

    _tolerance: float | None = None

    def __init__(
        self,
        reference: Callable[..., Outputs],
        inputs: Sequence[Any],
        tolerance: float | None = None,
    ) -> None:
        """A `tolerance` takes the place of the usual limit, and a larger slack still widens it."""

        def run(exact: bool) -> Outputs:
            return reference(*[_copy(value, exact=exact) for value in inputs])

        exact, eager = run(exact=True), run(exact=False)
        # Its randomness would pass for rounding, and allow any result. Atomics also differ from
        # run to run, but hardly in fp64. That is slow, so it runs again only to tell the two apart.
        if _differ(eager, run(exact=False), 0) and _differ(exact, run(exact=True), _REPEATS_WITHIN):
            raise ValueError(
                "the reference gives another result each time, as dropout does, so it cannot judge "
                "one; make its randomness an input, or declare reference=None"
            )
        self._tolerance = tolerance
        self._calibrate(exact, eager)

    @classmethod
    def from_outputs(cls, exact: Outputs, eager: Outputs) -> Self:
        """For a reference that is more than a function of tensors."""
        oracle = cls.__new__(cls)
        oracle._calibrate(exact, eager)
        return oracle

    def _calibrate(self, exact: Outputs, eager: Outputs) -> None:
        self._exact = exact
        self._dtypes = [output.dtype for output in eager]
        self._allowances = [
            [max(error, _rounding(output.dtype)) for error in _errors(output, exact)]
            for output, exact in zip(eager, self._exact, strict=True)
        ]
        if not all(math.isfinite(error) for pair in self._allowances for error in pair):
            raise ValueError(
                "the reference overflows or gives NaN in the inputs' dtype but not in fp64, so it "
                "cannot set a tolerance; scale the inputs down"
            )

    def judge(self, outputs: Outputs, slack: float = USUAL_SLACK) -> float:
        """Return the largest relative L2 error, or raise `WrongResult`."""
        if len(outputs) != len(self._exact):
            raise WrongResult(f"{len(outputs)} outputs came; expected {len(self._exact)}")
        worst = 0.0
        for index, (output, exact) in enumerate(zip(outputs, self._exact, strict=True)):
            if (output.shape, output.dtype) != (exact.shape, self._dtypes[index]):
                raise WrongResult(
                    f"output {index} is {output.dtype} {list(output.shape)}; "
                    f"expected {self._dtypes[index]} {list(exact.shape)}"
                )
            errors = _errors(output, exact)
            for kind, error, allowance in zip(
                ("L2", "largest"), errors, self._allowances[index], strict=True
            ):
                limit = slack * allowance
                if self._tolerance is not None:
                    limit = self._tolerance if slack <= USUAL_SLACK else max(limit, self._tolerance)
                if not error <= limit:
                    raise WrongResult(
                        f"output {index} has a relative {kind} error of {error:.3g}; "
                        f"at most {limit:.3g} is allowed"
                    )
            worst = max(worst, errors[0])
        return worst


class NoOracle:
    """Stands in where a case has no reference. It sees only an output that was never written."""

    def judge(self, outputs: Outputs, slack: float = USUAL_SLACK) -> float:
        for index, output in enumerate(outputs):
            if output.is_floating_point() and output.numel() and output.float().isnan().all():
                raise WrongResult(f"output {index} is all NaN")
        return 0.0


def _differ(first: Outputs, second: Outputs, by: float) -> bool:
    pairs = zip(first, second, strict=True)
    return any(a.shape != b.shape or _errors(a, b)[0] > by for a, b in pairs)


def _copy(value: Any, *, exact: bool) -> Any:
    if not isinstance(value, Tensor):
        return value
    dtype = torch.float64 if exact and value.is_floating_point() else value.dtype
    return value.detach().to(dtype, copy=True).requires_grad_(value.requires_grad)


def _rounding(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0.0


def _errors(output: Tensor, exact: Tensor) -> tuple[float, float]:
    """Return the L2 and the largest error, each relative to the same norm of `exact`."""
    if exact.numel() == 0:
        return 0.0, 0.0
    got, exact = output.detach().double(), exact.detach().double()
    errors, sizes = _norms(got - exact), _norms(exact)
    if not all(map(math.isfinite, errors)):
        # Where the truth is NaN or infinite, the only right answer is the same one.
        agreed = (got == exact) | (got.isnan() & exact.isnan())
        difference = (got - exact).masked_fill_(agreed, 0)
        errors = _norms(difference.nan_to_num_(math.inf, math.inf, -math.inf))
        sizes = _norms(exact.nan_to_num(0, 0, 0))
    return errors[0] / (sizes[0] or 1.0), errors[1] / (sizes[1] or 1.0)


def _norms(values: Tensor) -> list[float]:
    return [torch.linalg.vector_norm(values, order).item() for order in (2, math.inf)]
