"""A simulated host, as a test sets it up and inspects it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simgpu._account import BREAKS, CHECKPOINTS, MAX_GPUS, PIDS, Account, Gpu, Machine, Usage
from simgpu._paths import LIB, OLD_DRIVER_LIB, SITE, STRANGER

MIB = 1 << 20
MAX_SLICES = 7


@dataclass(frozen=True)
class Card:
    """One GPU, as awkward by default as a real one: see docs/internals/simulated-gpu.md."""

    name: str = "Tesla T4"
    total_mb: int = 15360
    reserved_mb: int = 388  # The driver's. NVML's total includes it, and CUDA's does not.
    context_mb: int = 560
    mig_mb: Sequence[int] = ()  # Its MIG slices, which have no reserve of their own.
    exclusive: bool = False  # A second process cannot open it.
    unified: bool = False  # NVML cannot tell its memory.
    context_start_mb: int = 110  # A context has this until its first allocation.
    return_ms: float = 150  # So long a dead process's memory stays in use, unlisted.
    forks_hold: bool = True  # A forked child keeps that memory until it exits or execs.
    unowned_mb: int = 3  # Use for each context that is in no process's figure.
    page_mb: int = 2  # Allocations of up to half a page share one.
    allocate_ms: float = 2
    free_ms: float = 2
    context_ms: float = 300

    # Other values of these give cards on which the GPU check must fail.
    reading_ms: float = 0  # No process can allocate meanwhile.
    nvml_sees_allocations: bool = True  # Or else only contexts.
    pool_trims: bool = True  # Or else not while any of its blocks lives.
    pool_reuses: bool = True  # Or else only what was freed before the last synchronize.
    free_waits: bool = True  # Or else queued work fails with an illegal address.
    free_breaks_capture: str = "global"  # In that mode of capture, "always" or "never".
    checkpoints: str = "unsupported"  # "free" takes a process's memory off; "keep" does not.

    def __post_init__(self) -> None:
        if len(self.mig_mb) > MAX_SLICES:
            raise ValueError(f"a card has at most {MAX_SLICES} MIG slices: {self}")
        if self.reserved_mb + sum(self.mig_mb) > self.total_mb:
            raise ValueError(f"the reserve and the MIG slices exceed the card: {self}")


def exact_card(name: str = Card.name, **fields: Any) -> Card:
    """A card for tests that need exact sums: its use is what live processes asked for, at once."""
    context_mb = fields.get("context_mb", 600)
    exact: dict[str, Any] = {
        "context_mb": context_mb,
        "context_start_mb": context_mb,
        "return_ms": 0,
        "forks_hold": False,
        "unowned_mb": 0,
        "page_mb": 0,
        "allocate_ms": 0,
        "free_ms": 0,
        "context_ms": 0,
    }
    return Card(name, **exact | fields)


class Host:
    """The GPUs that every process started with `env()` shares. Takes the arguments of `reset`.

    `card` is always NVML's index, and `mig` a slice's place in `mig_mb`. A card's figures include
    its slices'. Sizes are whole MiB: use is rounded up and free memory down.
    """

    def __init__(
        self, directory: str | os.PathLike[str], cards: Sequence[Card] = (Card(),), **options: Any
    ) -> None:
        self.path = Path(directory).resolve() / "simgpu.account"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Hosts that exist side by side must not share UUIDs.
        self._serial = uuid.uuid4().hex
        self._account = Account(self.path)
        self.reset(cards, **options)

    def reset(
        self,
        cards: Sequence[Card] = (Card(),),
        *,
        pids: str = "shown",
        old_driver: bool = False,
        broken_nvml: bool = False,
        wide_records: bool = False,
        cuda_order: Sequence[int] | None = None,
        driver_version: str = "580.65",
        cuda_version: int = 13000,
    ) -> None:
        """Makes this a new, idle host; what is not given goes back to its default.

        Processes that live on lose their contexts and memory, and read CUDA_VISIBLE_DEVICES again
        at their next CUDA call. `cuda_order[n]` is the card that CUDA puts in place n.

        Under `pids="hidden"` NVML lists no processes, and under "host" it gives other numbers. An
        `old_driver` lacks NVML's v2 and MIG calls. `wide_records` are those of the v3 process list
        in drivers 535.43 to 535.86. The versions are only reported.
        """
        indices = list(range(len(cards)))
        order = indices if cuda_order is None else list(cuda_order)
        if sorted(order) != indices:
            raise ValueError(f"cuda_order must be a permutation of {indices}, not {order}")
        if pids not in PIDS:
            raise ValueError(f"pids must be one of {PIDS}, not {pids!r}")
        keys: list[tuple[int, int | None]] = [(card, None) for card in indices]
        keys += [(card, mig) for card in indices for mig in range(len(cards[card].mig_mb))]
        if len(keys) > MAX_GPUS:
            raise ValueError(f"a host has at most {MAX_GPUS} cards and slices, not {len(keys)}")
        self._account.reset(
            Machine(
                gpus=tuple(_describe(self._serial, cards[card], card, mig) for card, mig in keys),
                cuda_order=tuple(order),
                card_count=len(cards),
                gpu_count=len(keys),
                pids=PIDS.index(pids),
                old_driver=old_driver,
                broken_nvml=broken_nvml,
                wide_records=wide_records,
                cuda_version=cuda_version,
                driver_version=driver_version.encode(),
            )
        )
        self.cards = tuple(cards)
        self._keys = keys
        self._old_driver = old_driver

    def env(self) -> dict[str, str]:
        """The variables to add to a process's environment to put it on this host."""
        libraries = [OLD_DRIVER_LIB, LIB] if self._old_driver else [LIB]
        return {
            "SIMGPU_ACCOUNT": str(self.path),
            "LD_LIBRARY_PATH": _prefixed("LD_LIBRARY_PATH", libraries),
            "PYTHONPATH": _prefixed("PYTHONPATH", [SITE]),
            # CuPy's CUB reductions ignore CUDA errors, and would return 0 where no kernel can run.
            "CUPY_ACCELERATORS": "",
        }

    def uuid(self, card: int = 0, mig: int | None = None) -> str:
        self._gpu(card, mig)
        return _uuid(self._serial, card, mig)

    def used_mb(self, card: int = 0, mig: int | None = None) -> int:
        """All but the driver's reserve: also what the dead still hold, and what none owns."""
        return _ceil_mb(self._usage(card, mig).used_bytes)

    def free_mb(self, card: int = 0, mig: int | None = None) -> int:
        return int(self._usage(card, mig).free_bytes // MIB)

    def peak_mb(self, card: int = 0, mig: int | None = None) -> int:
        """The highest `used_mb` since the last reset."""
        return _ceil_mb(self._usage(card, mig).peak_bytes)

    def processes(self, card: int = 0, mig: int | None = None) -> dict[int, int]:
        """MiB of each live process by true pid, whatever NVML is set to show."""
        usage = self._usage(card, mig)
        return {pid: _ceil_mb(size) for pid, size in usage.processes[: usage.process_count]}

    def failed_allocations(self) -> int:
        """How many allocations and contexts any GPU has refused for lack of memory."""
        return int(self._account.usage(0).refusals)

    @contextlib.contextmanager
    def failing_nvml(self) -> Iterator[None]:
        """Makes NVML's memory and process calls fail inside the block, in every process."""
        self._account.set_nvml_failing(True)
        try:
            yield
        finally:
            self._account.set_nvml_failing(False)

    @contextlib.contextmanager
    def stranger(self, mb: int, card: int = 0, mig: int | None = None) -> Iterator[int]:
        """Runs a process whose own figure is exactly `mb`, context included, and yields its pid."""
        with subprocess.Popen(
            [STRANGER, str(self._gpu(card, mig)), str(mb * MIB)],
            env=self.env(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                assert process.stdout
                answer = process.stdout.readline().strip()
                if answer != "ready":
                    raise RuntimeError(f"a stranger cannot take {mb} MiB of card {card}: {answer}")
                yield process.pid
            finally:
                process.kill()

    def _gpu(self, card: int, mig: int | None) -> int:
        if (card, mig) not in self._keys:
            raise ValueError(f"this host has no GPU with card={card}, mig={mig}")
        return self._keys.index((card, mig))

    def _usage(self, card: int, mig: int | None) -> Usage:
        return self._account.usage(self._gpu(card, mig))


def _describe(serial: str, card: Card, index: int, mig: int | None) -> Gpu:
    gpu = Gpu(
        name=card.name.encode(),
        uuid=_uuid(serial, index, mig).encode(),
        total_bytes=card.total_mb * MIB,
        reserved_bytes=card.reserved_mb * MIB,
        context_bytes=card.context_mb * MIB,
        context_start_bytes=min(card.context_start_mb, card.context_mb) * MIB,
        unowned_bytes=card.unowned_mb * MIB,
        page_bytes=card.page_mb * MIB,
        return_us=round(card.return_ms * 1000),
        allocate_us=round(card.allocate_ms * 1000),
        free_us=round(card.free_ms * 1000),
        context_us=round(card.context_ms * 1000),
        reading_us=round(card.reading_ms * 1000),
        parent=-1,
        exclusive=card.exclusive,
        unified=card.unified,
        forks_hold=card.forks_hold,
        nvml_sees_allocations=card.nvml_sees_allocations,
        pool_trims=card.pool_trims,
        pool_reuses=card.pool_reuses,
        free_waits=card.free_waits,
        free_breaks_capture=BREAKS.index(card.free_breaks_capture),
        checkpoints=CHECKPOINTS.index(card.checkpoints),
    )
    if mig is not None:
        gpu.name += b" MIG"
        gpu.total_bytes, gpu.reserved_bytes, gpu.parent = card.mig_mb[mig] * MIB, 0, index
    return gpu


def _uuid(serial: str, card: int, mig: int | None) -> str:
    kind = "GPU" if mig is None else "MIG"
    return f"{kind}-{uuid.uuid5(uuid.NAMESPACE_OID, f'{serial}/{card}/{mig}')}"


def _ceil_mb(size: int) -> int:
    return -(-size // MIB)


def _prefixed(variable: str, folders: Sequence[Path]) -> str:
    """A search path with `folders` first, less what an earlier `env()` put there."""
    ours = {"", str(LIB), str(OLD_DRIVER_LIB), str(SITE)}
    rest = [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry not in ours]
    return os.pathsep.join([*map(str, folders), *rest])
