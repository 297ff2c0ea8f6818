import gc
from dataclasses import dataclass, replace

import pytest
import torch
import triton
import triton.language as tl
from filelock import FileLock
from triton.runtime import interpreter

import kernelzoo  # noqa: F401 (defines the kernels before any test unsets TRITON_INTERPRET)
from kernelzoo.norm import tiles as norm_tiles
from kernelzoo.runtime.plans import forget_plans
from kernelzoo_bench.case import Draw


@pytest.fixture(autouse=True)
def interpreted_loops(monkeypatch):
    """Triton 3.6's interpreter reads a loop bound with int(array), which numpy 2.4 refuses."""
    if not triton.__version__.startswith("3.6."):
        return
    stock = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        stock(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """It patches `triton.language` again for each device function, which is half of its time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None  # Only a launch's first call uses the result.
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
    # It also repeats all 32-bit arithmetic in 64 bits, for an assertion that only `debug` makes.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


@pytest.fixture(autouse=True, scope="session")
def remembered_types():
    """The interpreter works out each operand's types anew, which is a quarter of its time."""
    numpy_type, make_block = interpreter._get_np_dtype, tl.block_type.__init__
    numpy_types, blocks = {}, {}

    def known_numpy_type(own):
        if own.name not in numpy_types:
            numpy_types[own.name] = numpy_type(own)
        return numpy_types[own.name]

    def known_block(self, element_ty, shape):
        key = element_ty.name, *tl.core._unwrap_shape(shape)
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key], element_ty=element_ty)

    with pytest.MonkeyPatch.context() as patch:
        if triton.knobs.runtime.interpret:
            patch.setattr(interpreter, "_get_np_dtype", known_numpy_type)
            patch.setattr(tl.block_type, "__init__", known_block)
        yield


@dataclass(frozen=True)
class Backend:
    name: str
    device: torch.device

    @property
    def dtypes(self):
        # The interpreter's casts to bf16 do not round as a GPU's do.
        bf16 = [] if self.name == "interpreter" else [torch.bfloat16]
        return [torch.float32, torch.float16, *bf16]

    def draw(self, seed=0):
        return Draw(self.device, seed)


@pytest.fixture(params=["cuda" if torch.cuda.is_available() else "interpreter", "portable"])
def backend(request, monkeypatch):
    """The real kernels, on a GPU or else in Triton's interpreter, and the portable path."""
    if request.param == "portable":
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    if request.param == "interpreter":  # It takes milliseconds for each program, however narrow.
        stock = norm_tiles.weight_grad
        monkeypatch.setattr(norm_tiles, "weight_grad", lambda n: replace(stock(n), block=256))
    forget_plans()
    yield Backend(request.param, torch.device("cuda" if request.param == "cuda" else "cpu"))
    forget_plans()


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request, backend):
    if request.param not in backend.dtypes:
        pytest.skip("the interpreter rounds to bf16 differently")
    return request.param


@pytest.fixture
def cuda():
    forget_plans()
    yield Backend("cuda", torch.device("cuda"))
    forget_plans()


@pytest.fixture
def whole_card(cuda, tmp_path_factory):
    """Parallel tests take turns at inputs of tens of gigabytes."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "whole-card.lock"):
        gc.collect()
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 36 << 30:
            pytest.skip("needs 36 GiB of free GPU memory")
        yield cuda
        torch.cuda.empty_cache()


@pytest.fixture(params=["cuda" if torch.cuda.is_available() else "cpu"])
def device(request, monkeypatch):
    """A CPU takes the portable path, since whole models are slow in Triton's interpreter."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    forget_plans()
    yield torch.device(request.param)
    forget_plans()
