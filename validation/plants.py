"""Deliberate faults, as edits to a copy of the package."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kernelzoo_bench.store.git import Repository


@dataclass(frozen=True)
class Edit:
    file: str
    old: str
    new: str


def plant(repository: Repository, commit: str, *edits: Edit) -> str:
    """Return a child of `commit` with the edits. No branch holds it, so git will collect it."""
    with tempfile.TemporaryDirectory() as scratch:
        names = {f"GIT_{who}_NAME": "validation" for who in ("AUTHOR", "COMMITTER")}
        emails = {f"GIT_{who}_EMAIL": "" for who in ("AUTHOR", "COMMITTER")}
        environ = os.environ | names | emails | {"GIT_INDEX_FILE": str(Path(scratch, "index"))}

        def git(*arguments: str, text: str = "") -> str:
            command = ["git", "-C", str(repository.path), *arguments]
            return subprocess.check_output(command, input=text, env=environ, text=True)

        git("read-tree", commit)
        for edit in edits:
            path = f"src/kernelzoo/{edit.file}"
            source = git("show", f":{path}")
            if edit.old not in source:
                raise ValueError(f"{path} no longer has {edit.old!r}; update {__file__}")
            blob = git("hash-object", "-w", "--stdin", text=source.replace(edit.old, edit.new, 1))
            git("update-index", "--cacheinfo", f"100644,{blob.strip()},{path}")
        return git("commit-tree", git("write-tree").strip(), "-p", commit, "-m", "Planted").strip()


COMMENT = Edit("norm/kernels.py", "import triton\n", "# Every line moves down.\nimport triton\n")


def spin(cycles: int) -> Edit:
    """Every program of every kernel idles for that long, once its inputs are ready."""
    loop = (
        "{ .reg .pred more; .reg .b32 start, now; mov.u32 start, %clock; "
        "spin: mov.u32 now, %clock; sub.u32 now, now, start; "
        f"setp.lt.u32 more, now, {cycles}; @more bra spin; mov.u32 $0, 0; }}"
    )
    anchor = "        cuda.gdc_launch_dependents()\n"
    asm = f'        tl.inline_asm_elementwise("{loop}", "=r", [], tl.int32, False, 1)\n'
    return Edit("runtime/pdl.py", anchor, anchor + asm)


def _in_rms_norm(line: str) -> Edit:
    anchor = "    result: Tensor = _rms_norm("
    return Edit("norm/ops.py", anchor, f"    {line}\n{anchor}")


SPILL = Edit(
    "runtime/launcher.py",
    '{"num_warps": warps, "enable_fp_fusion": True}\n',
    '{"num_warps": warps, "enable_fp_fusion": True}\n'
    '        if kernel.__name__ == "rms_norm_bwd":\n'
    '            self._options["maxnreg"] = 48\n',
)
EXTRA_LAUNCH = _in_rms_norm("weight = weight.clone()")
HOST_DELAY = _in_rms_norm("sum(range(1000))")
EXTRA_BUFFER = _in_rms_norm("scratch = torch.empty_like(x)")
WRONG_RESULT = Edit("norm/kernels.py", "(1.0 / WIDTH) + eps", "(1.0 / WIDTH) + 0.1")
TWICE = _in_rms_norm("forward_plans.run((x, weight), eps, weight_offset)")
SMALL_PREFETCH = Edit("norm/tiles.py", "_PREFETCH_BYTES = 4 << 20", "_PREFETCH_BYTES = 1 << 20")
TWO_STAGES = Edit("norm/tiles.py", "stages=3 if fits else 2", "stages=2")
