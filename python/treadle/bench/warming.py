"""Fills PyTorch's compile cache on disk, so that a later run spends its time on timing."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

from treadle.bench.cases import Case
from treadle.bench.runner import Runner, Setting, UnavailableError
from treadle.bench.worker import Worker, WorkerLostError

_MOST_WORKERS = 8  # each holds a few GB of the GPU's memory


def warm(cases: list[Case], setting: Setting) -> list[str]:
    """Calls the peers of GPU cases once, in a process for each thread. Returns the failures."""
    count = min(setting.threads, len(cases), _MOST_WORKERS)
    shares = [cases[first::count] for first in range(count)]
    with ThreadPoolExecutor(count) as pool:
        outcomes = pool.map(partial(_warm_share, replace(setting, device="cuda")), shares)
        return list(dict.fromkeys(failure for failures in outcomes for failure in failures))


def _warm_share(setting: Setting, cases: list[Case]) -> list[str]:
    failures = []
    with closing(Worker(setting, timeout=0)) as worker:
        for case in cases:
            try:
                worker.call(Runner.call_peers, case, grace=case.workload.setup_seconds)
            except UnavailableError as error:
                return [str(error)]
            except WorkerLostError as error:
                failures.append(f"a peer failed on {case.group} {case.name}: {error}")
    return failures
