"""Running a suite: from its settings to its summary and reports."""

import fcntl
import itertools
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from emu.backends.finding import Script, script_of
from emu.check.goldens import DEFAULT_THIRD_PARTY
from emu.errors import BackendError, InputError
from emu.host.files import make_folder
from emu.host.threads import core_count, thread_count
from emu.suite import reports
from emu.suite.attempt import Attempt, Context
from emu.suite.executor import Executor, LocalExecutor
from emu.suite.jobs import Job, Work, read_work
from emu.suite.journal import Entry, Journal, Key
from emu.suite.plugin import Hooks
from emu.suite.reports.tabular import read_failures
from emu.suite.results import Summary
from emu.suite.settings import Settings
from emu.suite.steps import BackendSpec, Setup
from emu.suite.worker import Limits


class Suite:
    """Making one reads and checks all that it can, and changes no result on disk."""

    def __init__(self, settings: Settings, stack: ExitStack) -> None:
        self.settings, self._stack = _with_found_dumps(settings), stack
        reports.check_paths(settings.results)
        self.setup = _setup(settings)
        self._journal: Journal | None = None
        if settings.resume and not settings.prepare and self._journal_path().exists():
            self._journal = stack.enter_context(closing(Journal(self._journal_path())))
            self._journal.load()
        self._only = self._earlier_failures()
        self.work: Work = read_work(self.settings, None if self._only is None else set(self._only))
        self.summary = Summary(len(self.work.jobs), self.work.disabled, list(self.work.notes))

    def entries(self) -> Iterator[Entry]:
        """In the tables' order."""
        return self._journal.entries(job.key for job in self.work.jobs) if self._journal else iter(())

    def run(self, on_result: Callable[[Entry], None]) -> None:
        start = time.monotonic()
        is_resumed = self._journal is not None and bool(self._journal.header)
        if self._journal and is_resumed:
            self._journal.keep({job.key: job.fingerprint for job in self.work.jobs})
        waiting = [job for job in self.work.jobs if not (self._journal and job.key in self._journal)]
        executor = self._stack.enter_context(closing(self._executor(len(waiting))))
        threads = self._stack.enter_context(ThreadPoolExecutor(executor.lanes, "emu-suite"))
        self._stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        self._stack.callback(executor.interrupt)
        is_needed = any(not job.unsupported for job in waiting)
        hooks = _start(self.settings, executor, threads) if is_needed else Hooks()
        journal = self._open_journal(is_resumed)
        for entry in self.entries():
            self.summary.add(entry)
            self.summary.resumed += 1
            on_result(entry)
        headings = list({heading: None for job in self.work.jobs for heading in job.case.cells})
        files = reports.Reports(self.settings.results, self.entries, self.summary, headings)
        files.write()
        context = Context(self.settings, self.setup, hooks, executor)
        try:
            for entry in _attempted(waiting, context, threads):
                journal.add(entry)
                self.summary.add(entry)
                self.summary.seconds = time.monotonic() - start
                files.add(entry)
                on_result(entry)
        finally:
            files.write()

    def _journal_path(self) -> Path:
        results = self.settings.results
        return results[0].with_name(f"{results[0].name}.journal") if results else self.settings.out / "results.journal"

    def _earlier_failures(self) -> list[Key] | None:
        if self._journal and (header := self._journal.header):
            for key, now in self.settings.deciding().items():
                if (before := header["settings"].get(key)) != now:
                    flag = f"--{key.replace('_', '-')}"
                    raise InputError(f"the run to resume had {flag} {before or 'unset'}, not {now or 'unset'}")
            if header["only"] is not None and self.settings.selection.failed_in:  # That file may be rewritten by now.
                return [(name, target) for name, target in header["only"]]
        path = self.settings.selection.failed_in
        return None if path is None else read_failures(path)

    def _open_journal(self, is_resumed: bool) -> Journal:
        path = self._journal_path()
        if folder := self.settings.prepare:  # The goldens' own manifests say what is done.
            path = Path(self._stack.enter_context(tempfile.TemporaryDirectory())) / "journal"
            descriptor = os.open(make_folder(folder), os.O_RDONLY)
            self._stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another run is preparing {folder}") from None
        if self._journal is None:
            make_folder(path.parent)
            self._journal = self._stack.enter_context(closing(Journal(path)))
        if not is_resumed:
            self._journal.restart({"settings": self.settings.deciding(), "only": self._only})
        return self._journal

    def _executor(self, jobs: int) -> Executor:
        settings, cores = self.settings, min(thread_count(), core_count())
        lanes = max(min(settings.workers or cores, cores, jobs), 1)
        limits, setup = Limits(cores // lanes, settings.timeout, settings.memory), pickle.dumps(self.setup)
        if settings.scheduler:
            from emu.suite.cluster import ClusterExecutor

            return ClusterExecutor(settings.scheduler, setup, limits, settings.devices)
        if (settings.workers or 0) > cores:
            self.summary.notes.append(f"--workers {settings.workers} was lowered to {cores}, the number of cores")
        return LocalExecutor(setup, lanes, limits, settings.devices)


def _setup(settings: Settings) -> Setup:
    backend, third_party = settings.backend or "emu", settings.third_party or DEFAULT_THIRD_PARTY
    return Setup(
        BackendSpec(backend, dict(settings.backend_options), script_of(backend)),
        BackendSpec(third_party, {}, script_of(third_party)),
        Script.read(settings.plugin) if settings.plugin else None,
        settings.repeat,
    )


def _with_found_dumps(settings: Settings) -> Settings:
    """Dumps beside the goldens must not be passed over for a run of the model."""
    if settings.replay and not (settings.backend or settings.outputs) and any(settings.replay.glob("*/output[_.]*")):
        return replace(settings, outputs=settings.replay)
    return settings


def _start(settings: Settings, executor: Executor, threads: ThreadPoolExecutor) -> Hooks:
    """A backend or plugin that cannot load is one error, and not one for each case."""

    def call(step: str, on_device: bool) -> Any:
        reply = executor.call(step, None, on_device=on_device)
        if stop := reply.stop:
            message = stop.message if stop.kind == "error" else f"a worker could not start: {stop.message}\n{reply.log}"
            raise (BackendError if stop.exit_status == 3 else InputError)(message.strip())
        return executor.fetch(reply.value)

    steps = {"hooks": False} | ({} if settings.prepare or settings.outputs else {"check_backend": True})
    hooks, *_ = threads.map(call, steps, steps.values())
    assert isinstance(hooks, Hooks)
    return hooks


def _attempted(jobs: list[Job], context: Context, threads: ThreadPoolExecutor) -> Iterator[Entry]:
    """As they finish. Few are submitted ahead, so memory does not grow with the table."""
    waiting, running = iter(jobs), set[Future[Entry]]()
    while True:
        more = itertools.islice(waiting, 2 * context.executor.lanes - len(running))
        running |= {threads.submit(Attempt(job, context).entry) for job in more}
        if not running:
            return
        done, running = wait(running, return_when=FIRST_COMPLETED)
        yield from (future.result() for future in done)
