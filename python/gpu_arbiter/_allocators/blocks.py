"""The stack of this process's open leases, as the caps see them."""

from __future__ import annotations

import os
import threading
from typing import Literal, Protocol

# How an automatic lease starts: for a library that is only measured, or for one that can ask.
Start = Literal["auto", "grow"]

# What follows if an allocation is refused: its error goes to the user's code; a library does
# without, as cuDNN does; or a library tries a smaller size, as an RMM pool does.
Need = Literal["firm", "optional", "flexible"]

# Oldest first. The start-up hook's lease is at the bottom, and closes before any other opens.
stack: list[Block] = []

os.register_at_fork(after_in_child=stack.clear)


class Block:
    """Only its cap puts it on the stack, resizes it there, and takes it off."""

    grows = False

    # Nobody asked for it, so whether and where CUDA starts is left to the job.
    passive = False

    def __init__(self, cap: object, size_bytes: int = 0) -> None:
        self.cap = cap
        self.size_bytes = size_bytes
        # The part that is kept from the capped libraries.
        self.withheld_bytes = 0
        self.peak_bytes = 0
        self.ran_out = False
        # The thread that opened it. The hook's lease is every thread's, and has none.
        self.thread: int | None = threading.get_ident()

    def give_way(self) -> None:
        """Gives up what it can, for a recall."""


class Grower(Protocol):
    """A block that ``grows``. Each call may wait."""

    def start(self, size: Start) -> None: ...

    def allocates(self) -> None:
        """Comes before the first allocation that follows a library's ``expect_use``."""

    def grow(self, size_bytes: int, need: Need = "firm", refused: bool = False) -> bool:
        """Waits until there is room for an allocation. Returns false if there cannot be.

        ``refused`` says that the card has just refused it, whatever room the cap has.
        """

    def free_bytes(self, card_bytes: int) -> int:
        """How much more it could have at once, given what the card has free."""
