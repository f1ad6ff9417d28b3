"""What one check works with. It plays Spark's part: it starts tasks and closes idle workers."""

import functools
import itertools
import tempfile
import threading
import time

from gpu_check import steps
from gpu_check.assumed import SLACK_MB
from gpu_check.card import Card
from gpu_check.server import Server
from gpu_check.worker import Worker

# Two of the sampler's ticks.
SETTLE_S = 1.1


class Bench:
    """Nothing here needs closing: the supervisor kills all of a check's processes as it ends.

    Attributes:
        rehearsal: Kernels are stand-ins on the CPU, so work should be kept to toy sizes.
    """

    def __init__(self, cuda_uuid, rehearsal, report, node_dir=None):
        self.cuda_uuid = cuda_uuid
        self.card = Card(cuda_uuid)
        self.rehearsal = rehearsal
        self._report = report
        self._node_dir = node_dir or tempfile.mkdtemp()
        self._task_ids = itertools.count()
        self._tasks = {}
        self._idle = {}
        self._idle_lock = threading.Lock()

    def note(self, **figures):
        """Reports figures at once, so that they outlast a crash later in the check."""
        self._report(figures=figures)

    def expect(self, holds, otherwise):
        if not holds:
            self._report(failure=otherwise)

    @functools.cached_property
    def server(self):
        """Started at first use, which must come before anything takes memory."""
        return Server(self._retire, self._node_dir)

    def next_executor(self):
        """Another one on the same card, which meets this one in the reservation files."""
        other = Bench(self.cuda_uuid, self.rehearsal, self._report, self._node_dir)
        other.server.books()
        return other

    @functools.cached_property
    def context_mb(self):
        """The default `contextSize` on this card. It starts the server."""
        return self.server.books()["context_mb"]

    def task(self, library=None, **variables):
        """Starts a task, on an idle worker if there is one, and returns that worker."""
        task_id = next(self._task_ids)
        ticket = self.server.start_task(task_id)
        with self._idle_lock:
            worker = self._idle.popitem()[1] if self._idle else Worker(**variables)
        self._tasks[worker.pid] = task_id
        worker(steps.join_task, task_id, ticket)
        if library:
            worker(steps.load, library)
        return worker

    def warm_task(self):
        """A task whose worker has a context, and so can allocate as soon as it is granted."""
        worker = self.task()
        if not worker(steps.fill_lease, 2).allocated:
            raise RuntimeError("a worker could not allocate its first 2 MiB")
        return worker

    def end_task(self, worker):
        self.server.end_task(self._tasks.pop(worker.pid))
        with self._idle_lock:
            self._idle[worker.pid] = worker

    def settled_books(self):
        """The ledger's books, once the sampler has had time to read the card."""
        time.sleep(SETTLE_S)
        return self.server.books()

    def books_show(self, condition, timeout_s):
        """Waits until the ledger's books meet the condition, and returns whether they did."""
        deadline = time.monotonic() + timeout_s
        while not condition(self.server.books()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def spare_mb(self):
        """What the ledger could grant to a warm worker without taking anything back."""
        books = self.settled_books()
        return books["python_mb"] - books["stranger_mb"] - sum(books["charges_mb"].values())

    def expect_filled(self, attempt, who):
        """For the result of `steps.fill_lease`: a grant means that the memory is there."""
        self.expect(attempt.granted, f"{who} got no lease: {attempt.refusal}")
        self.expect(attempt.allocated or not attempt.granted, f"{who} ran out inside its lease")

    def expect_charged(self):
        books = self.settled_books()
        # Where pids are hidden, use past a lease counts as a stranger's, which is as safe.
        charged_mb = sum(books["charges_mb"].values()) + books["stranger_mb"]
        used_mb = self.card.used_mb()
        self.note(charged_mb=charged_mb, card_with_contexts_mb=used_mb)
        self.expect(charged_mb >= used_mb - SLACK_MB, "the card shows more than the ledger counts")

    def _retire(self, pid):
        with self._idle_lock:
            if pid in self._idle:
                self._idle.pop(pid).kill()
