"""Takes cases through workers, and reports the results as they arrive."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby

from treadle.bench import tables
from treadle.bench.cases import Case
from treadle.bench.progress import Progress
from treadle.bench.results import Results
from treadle.bench.runner import Runner, Setting, UnavailableError, blank_row
from treadle.bench.worker import Worker, WorkerLostError

_CASE_SECONDS = {"cuda": 30.0, "cpu": 300.0}  # after which a case counts as hung
_MOST_LOSSES = 2  # of workers in one group: each costs seconds, and the cause is probably the same


@dataclass
class Sweep:
    results: Results
    setting: Setting  # each case brings its own device and instruction set
    timeout: float | None
    markdown: bool
    show: Callable[[str], None]
    save: Callable[[], None]

    def measure(self, cases: list[Case]) -> None:
        with closing(Progress(len(cases))) as progress:
            for (device, isa), members in groupby(cases, lambda case: (case.device, case.isa)):
                setting = replace(self.setting, device=device, isa=isa)
                with closing(Worker(setting, self.timeout or _CASE_SECONDS[device])) as worker:
                    self._measure_machine(worker, list(members), progress)

    def _measure_machine(self, worker: Worker, cases: list[Case], progress: Progress) -> None:
        results, machine = self.results, blank_row(cases[0]).machine
        finish = progress.done + len(cases)
        progress.begin(f"the limits of {machine}")
        try:
            device = results.devices[machine] = worker.call(Runner.measure_device)
        except UnavailableError as error:
            self._note(str(error))
        except WorkerLostError as error:
            results.failures.append(f"{machine} could not be measured: {error}")
        else:
            progress.clear()
            self.show(tables.describe_device(device))
            for group, members in groupby(cases, lambda case: case.group):
                progress.begin(group)
                self._measure_group(worker, members, progress)
                progress.clear()
                if rows := results.groups().get(group):
                    self.show(tables.group_table(rows, device.limits, markdown=self.markdown))
        progress.done = finish

    def _measure_group(self, worker: Worker, cases: Iterable[Case], progress: Progress) -> None:
        losses = 0
        for case in cases:
            progress.show(f"{case.group}  {case.name}  {case.dtype}")
            try:
                if losses < _MOST_LOSSES:
                    grace = case.workload.setup_seconds
                    self.results.rows += worker.call(Runner.run, case, grace=grace)
                else:
                    self.results.rows.append(blank_row(case, "not tried, after the faults before"))
            except UnavailableError as error:
                self._note(str(error))
            except WorkerLostError as error:
                self.results.rows.append(blank_row(case, str(error)))
                losses += 1
            progress.done += 1
            self.save()

    def _note(self, note: str) -> None:
        if note not in self.results.notes:
            self.results.notes.append(note)
