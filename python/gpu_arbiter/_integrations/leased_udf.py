"""Runs a library's executor closure, an iterator of batches in and out, under leases."""

from __future__ import annotations

import abc
import collections
import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from gpu_arbiter._allocators.base import MIB
from gpu_arbiter._errors import NoGpuError
from gpu_arbiter._worker.account import Size
from gpu_arbiter._worker.diagnosis import ran_out, set_message
from gpu_arbiter._worker.gpus import hand_back_grants, library_mode
from gpu_arbiter._worker.lease import OpenLease
from gpu_arbiter._worker.opening import close_lease, new_lease, open_lease
from gpu_arbiter._worker.task import current_ticket

Closure = Callable[[Iterator[Any]], Iterator[Any]]

_END = object()


def cells(function: Any) -> dict[str, Any]:
    """The cells of a closure's variables. A worker has its own copy of them for each task."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def variable(function: Any, name: str) -> Any:
    """The value of a closure's variable, or ``None`` if this release has none of that name."""
    cell = cells(function).get(name)
    return None if cell is None else cell.cell_contents


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


class LeasedClosure(abc.ABC):
    """Made on the driver and run on a worker. Each library subclasses it.

    It never holds a lease while it waits for Spark, since the UDFs before and after it in the
    same task may need that memory to go on.
    """

    # Whether every worker holds the whole data set, so that more workers would not help.
    replicated = False

    def __init__(self, function: Closure, name: str, size: Size, is_fit: bool) -> None:
        self.function = function
        self.name = name
        self.size = size
        self.is_fit = is_fit
        self.capped = True

    def uses_gpu(self) -> bool:
        return True

    @abc.abstractmethod
    def confine(self, opened: OpenLease, patches: contextlib.ExitStack) -> None:
        """Keeps the library on the lease's GPU and within its size, until ``patches`` closes."""

    def as_function(self) -> Closure:
        """Spark reads the kind of a UDF from the type hints of a plain function."""

        @functools.wraps(self.function)
        def leased(batches: Iterator[Any]) -> Iterator[Any]:
            return self.run(batches)

        return leased

    def run(self, batches: Iterator[Any]) -> Generator[Any, None, None]:
        mode = library_mode() if self.uses_gpu() else "off"
        if mode == "off":
            yield from self.function(batches)
        elif mode == "observe":
            with self._block(confined=False):
                yield from self.function(batches)
        elif self.is_fit:
            yield from self._fit(batches)
        else:
            yield from self._transform(batches)
            # Otherwise a fit of "all" later in this task would be smaller by this worker's grant.
            hand_back_grants()

    @contextlib.contextmanager
    def _block(self, confined: bool = True) -> Iterator[None]:
        size = "fit" if self.is_fit and self.size == "all" else self.size
        opened = new_lease(size, self.name, None, False, self.capped)
        open_lease(opened, size)
        try:
            with contextlib.ExitStack() as patches:
                if confined:
                    self.confine(opened, patches)
                yield
        except BaseException as error:
            close_lease(opened, error)
            raise
        close_lease(opened, None)

    def _fit(self, batches: Iterator[Any]) -> list[Any]:
        """One lease, from the end of the input to the start of the output."""
        self._require_own_gpu()
        waiting = collections.deque(batches)
        rows = sum(map(len, waiting))
        size_bytes = sum(map(_data_bytes, waiting))
        try:
            with self._block():
                # Each batch is freed as the library makes its own copy.
                return list(self.function(waiting.popleft() for _ in range(len(waiting))))
        except Exception as error:
            if ran_out(error):
                set_message(error, f"{error}\n  {self._advice(rows, size_bytes)}")
            raise

    def _require_own_gpu(self) -> None:
        """Left alone, the library would give each rank a card. An executor that chose has one."""
        ticket = current_ticket()
        if ticket and ticket.uuid and ticket.ordinal is None and (ticket.ranks or 0) > 1:
            raise NoGpuError(
                f"{self.name} has {ticket.ranks} workers on one executor, which uses only one of "
                "its host's GPUs, and NCCL needs one for each. Set num_workers=1, or have Spark "
                "assign the GPUs with spark.executor.resource.gpu.amount=1. Local mode assigns "
                "none, so on one machine use a standalone worker or a local-cluster master."
            )

    def _advice(self, rows: int, size_bytes: int) -> str:
        more = "set" if self.size == "all" else "raise fit_mb, if need be with"
        fewer = (
            "It holds the whole data set on each worker, so use fewer rows"
            if self.replicated
            else "Spread the data over more workers (num_workers)"
        )
        return (
            f"{self.name} ran out of GPU memory on a partition of {rows} rows, "
            f"{size_bytes / MIB:.1f} MiB. {fewer}, or {more} a smaller "
            "spark.gpuArbiter.jvmPool. Beside RAPIDS, spark.gpuArbiter.lending=true lets a fit "
            "have nearly the whole GPU."
        )

    def _transform(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Holds a lease while the library's code runs, but not while Spark reads or writes."""
        block = contextlib.ExitStack()

        def feed() -> Iterator[Any]:
            while True:
                block.close()
                batch = next(batches, _END)
                block.enter_context(self._block())
                if batch is _END:
                    return
                yield batch

        results = self.function(feed())
        while True:
            with block:
                block.enter_context(self._block())
                result = next(results, _END)
            if result is _END:
                return
            yield result


def _data_bytes(batch: Any) -> int:
    """pandas counts only the pointers in a column of arrays."""
    return sum(
        sum(getattr(value, "nbytes", 0) for value in column.to_numpy())
        if column.dtype == object
        else column.nbytes
        for _, column in batch.items()
    )
