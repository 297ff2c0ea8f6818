"""Measure one commit's cases in one worker, into the journal."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

from asv import util
from asv.console import log

from ...measure import peer_choice
from ...report import tables
from ...schema import derive
from ...schema.effort import QUICK, TRACKED
from ...schema.records import Conditions, Measurement
from ...schema.timing_warnings import run_warnings
from ...schema.units import counted
from ...store.journal import Journal
from ...suite.runner import CaseRunner
from ..environment import Layered
from ..progress import Progress
from .cells import Cell
from .earlier_peers import EarlierPeers


def measure_cases(
    cells: Sequence[Cell],
    waited: Collection[str],
    runner: CaseRunner,
    env: Any,
    results: Any,
    journal: Journal,
    options: dict[str, Any],
    progress: Progress,
) -> dict[str, Measurement]:
    """The cases in `waited` also get the samples of `time_call`."""
    timeout = (options.get("extra_params") or {}).get("timeout")
    conditions = runner.start()
    _check_worker(conditions, env, results)
    journal.add_run(conditions)
    progress.once(tables.describe(conditions))
    early_warnings = run_warnings(conditions, [])
    for warning in early_warnings:
        log.warning(warning)
    if peer_choice.choice() == "all":
        with progress.stage("Tuning the peers of", len(cells)):
            for cell in cells:
                assert cell.case
                progress.doing(f"tuning the peers of {cell.case}")
                runner.tune(cell.case, timeout_seconds=timeout or cell.timeout)
                progress.step()
    earlier, measured = EarlierPeers(journal, conditions), {}
    with progress.stage("Measuring", len(cells)):
        for number, cell in enumerate(cells, 1):
            assert cell.case
            progress.doing(f"measuring {cell.case}")
            measure = partial(
                runner.measure,
                cell.case,
                timeout_seconds=timeout or cell.timeout,
                effort=QUICK if options.get("quick") else TRACKED,
                waited=str(cell.case) in waited,
            )
            measurement = measure(peers=not earlier.has(cell.case))
            if earlier.has(cell.case) and measurement.status == "ok":
                measurement = earlier.added_to(measurement) or measure()
            journal.add_case(measurement)
            measured[str(cell.case)] = measurement
            progress.step()
            progress.measured(measurement, results.commit_hash, f"{number}/{len(cells)}")
            if options.get("show_stderr") and runner.output:
                progress.once(runner.output, log.error)
    for line in _absences(measured.values()):
        progress.once(line)
    for warning in run_warnings(conditions, list(measured.values())):
        if warning not in early_warnings:
            log.warning(warning)
    return measured


def _absences(measurements: Collection[Measurement]) -> Iterator[str]:
    """Name the cases that lack a peer, unless all do."""
    ran = {peer for measurement in measurements for peer in derive.peers(measurement)}
    for peer in dict.fromkeys(peer for m in measurements for peer in m.absent_peers):
        first, *others = (m for m in measurements if peer in m.absent_peers)
        more = f" and {counted(len(others), 'other case')}" if others else ""
        where = f" in {first.case}{more}" if peer in ran else ""
        yield f"Peer {peer} skipped{where}: {first.absent_peers[peer]}"


def _check_worker(conditions: Conditions, env: Any, results: Any) -> None:
    """Results are stored under a commit and a device, so prove that the worker has both."""
    if conditions.device != results.params["device"]:
        raise util.UserError(
            f"{env.name} would measure on {conditions.device}, but this machine's results are of "
            f"{results.params['device']}. Check that the environment's torch can use that device."
        )
    if isinstance(env, Layered):
        if conditions.package_digest != env.package_digest:
            raise util.UserError(
                f"`import {env.package}` in {env.name} does not load the code of commit "
                f"{results.commit_hash[:8]}. Look for something that edits sys.path, such as a "
                "benchmark module or ASV_PYTHONPATH."
            )
        log.info(f"Verified: {env.package} is commit {results.commit_hash[:8]}'s")
