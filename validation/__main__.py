"""Each part prints its figures, and exits 1 if one misses the mark that the docs give."""

import argparse
import sys
from pathlib import Path

from kernelzoo_bench.cli import options

from . import comparisons, cpu, gpu, history, models, performance, scale, shapes, stored
from .checks import Runner


def main() -> int:
    parser = argparse.ArgumentParser("python -m validation", description=__doc__)
    parser.add_argument(
        "--keep", metavar="DIR", type=Path, help="keep the reports and results here"
    )
    parts = parser.add_subparsers(required=True, metavar="PART")

    part = parts.add_parser("unchanged", help="GPU: count alarms on unchanged code")
    part.add_argument("--sets", nargs="+", choices=gpu.UNCHANGED, default=list(gpu.UNCHANGED))
    part.set_defaults(run=lambda runner, given: gpu.unchanged(runner, given.sets))

    part = parts.add_parser("slowdowns", help="GPU: count the planted slowdowns that are caught")
    part.add_argument("--sizes", nargs="+", choices=gpu.SPINS, default=list(gpu.SPINS))
    part.set_defaults(run=lambda runner, given: gpu.slowdowns(runner, given.sizes))

    part = parts.add_parser("compare", help="GPU: the last two for `asv run` and `asv compare`")
    part.add_argument("--sizes", nargs="+", choices=gpu.SPINS, default=list(gpu.SPINS))
    part.set_defaults(run=lambda runner, given: comparisons.run(given.sizes, runner.keep))

    part = parts.add_parser("causes", help="GPU: see that five planted faults are named")
    part.set_defaults(run=lambda runner, given: gpu.causes(runner))

    part = parts.add_parser("cpu", help="check on a busy CPU, and find a spill without a GPU")
    part.set_defaults(run=lambda runner, given: cpu.run(runner))

    part = parts.add_parser("shapes", help="time untuned sizes, or without a GPU compile them")
    options.add_patterns(part)
    part.set_defaults(run=lambda runner, given: shapes.run(given.bench))

    part = parts.add_parser("stored", help="judge the pairs of real runs in results/")
    part.set_defaults(run=lambda runner, given: stored.run())

    part = parts.add_parser("synthetic", help="find steps in made-up series")
    part.set_defaults(run=lambda runner, given: history.synthetic())

    part = parts.add_parser("liger", help="find steps put into Liger-Kernel's public history")
    part.add_argument("folder", type=Path, help="holds runs.csv and measurements.csv")
    part.set_defaults(run=lambda runner, given: history.liger(given.folder))

    part = parts.add_parser("scale", help="time `asv publish` on long made-up histories")
    part.add_argument("--commits", nargs="+", type=int, default=[1000, 10_000])
    part.set_defaults(run=lambda runner, given: scale.run(given.commits))

    part = parts.add_parser("figures", help="write docs/performance.md from results/")
    part.set_defaults(run=lambda runner, given: performance.run())

    part = parts.add_parser("models", help="patch each model in transformers; write docs/models.md")
    part.set_defaults(run=lambda runner, given: models.run())

    arguments = parser.parse_args()
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
    return 0 if arguments.run(Runner(arguments.keep and arguments.keep.resolve()), arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
