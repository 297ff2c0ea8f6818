"""On a GPU: unchanged code raises no alarm, planted slowdowns do, and causes are named."""

import json
import re
from collections import Counter

from kernelzoo_bench.schema.records import CaseId

from . import plants
from .checks import REPOSITORY, Runner

FAMILIES = ("norm", "fp8", "mlp", "loss", "moe")
UNCHANGED = {
    **{family: ("-b", f"bench_{family}") for family in FAMILIES},
    "others": ("-b", "bench_optim|bench_rope"),
    # 384 cases at once.
    "grid": (
        "-b",
        r"FusedAddRMSNorm\(",
        "-p",
        f"rows={','.join(str(n * n) for n in range(2, 34))}",
    ),
}
_SMALL = r"FusedAddRMSNorm\(|FP8Gated|FP8Residual"
# Cycles to idle for, and the cases in which that should come to about 4%.
SPINS = {
    "small": (70, _SMALL),
    "medium": (500, r"FusedAddRMSNorm\(989|Training\(512|GEGLUMLP\((1|16|32|128),|Kernels\(32"),
    "large": (7000, r"GEGLUMLP\((1024|8192)|GEGLUMLPTraining|GEGLUMLPLarge\(8192|FP8Large"),
}
_RMS_NORM = r"\.RMSNorm\("
CAUSES = {
    "spill": (plants.SPILL, r"\.RMSNormTraining", r"rms_norm_bwd.*spills 0 → \d+ B"),
    "extra launch": (plants.EXTRA_LAUNCH, _RMS_NORM, "one more launch: a copy"),
    "host delay": (plants.HOST_DELAY, _RMS_NORM, r"a host delay.*norm/ops\.py:rms_norm"),
    "extra buffer": (plants.EXTRA_BUFFER, _RMS_NORM, "one more buffer"),
    "wrong result": (plants.WRONG_RESULT, _RMS_NORM, "a wrong result.*rms_norm_fwd"),
}


def unchanged(runner: Runner, names: list[str]) -> bool:
    """A family's time is that of a whole command. It includes compiling what is not yet cached."""
    base = REPOSITORY.commit("HEAD")
    head = plants.plant(REPOSITORY, base, plants.COMMENT)
    outcomes: Counter[str] = Counter()
    for name in names:
        options = UNCHANGED[name]
        check = runner.check(f"unchanged-{name}", base, head, *options, fresh=name in FAMILIES)
        outcomes.update(case["outcome"] for case in check.compared)
        print(*[f"  {finding}\n" for finding in check.findings()], sep="", end="")
    alarms = outcomes.total() - outcomes["unchanged"] - outcomes["undecided"]
    print(f"Unchanged code: {alarms} alarms in {outcomes.total()} comparisons: {dict(outcomes)}")
    return not alarms


def slowdowns(runner: Runner, sizes: list[str]) -> bool:
    from .truth import slowdowns as true_slowdowns
    from .truth import summarize

    base = REPOSITORY.commit("HEAD")
    heads = {size: plants.plant(REPOSITORY, base, plants.spin(SPINS[size][0])) for size in sizes}
    checks = {
        size: runner.check(f"slowdown-{size}", base, head, "-b", SPINS[size][1])
        for size, head in heads.items()
    }
    results = []
    for size, check in checks.items():  # After all checks, since this process then holds the card.
        judgements = check.judgements("device_time")
        timed = [CaseId(**case["case"]) for case in check.compared if case["name"] in judgements]
        truth = true_slowdowns(base, heads[size], timed)
        if runner.keep:
            (runner.keep / f"slowdown-{size}-truth.json").write_text(json.dumps(truth))
        results += [(truth[name], j["verdict"] == "slower") for name, j in judgements.items()]
    return summarize(results, least_share=0.95)


def causes(runner: Runner) -> bool:
    base = REPOSITORY.commit("HEAD")
    named = []
    for name, (edit, cases, expected) in CAUSES.items():
        head = plants.plant(REPOSITORY, base, edit)
        check = runner.check(f"cause-{name.replace(' ', '-')}", base, head, "-b", cases)
        print(*[f"  {finding}" for finding in check.findings()], sep="\n")
        found = any(re.search(expected, finding) for finding in check.findings())
        named.append(found and check.report["exit_code"] == 1)
    print(f"Planted causes: {sum(named)} of {len(named)} named.")
    return all(named)
