"""The real account and cap, under seeded random threads, recalls, surveys, forks and hang-ups.

Each seed runs in a new process, since a worker's first lease has races of its own. A seed fixes
what each thread does, but not how the threads interleave.
"""

import contextlib
import faulthandler
import gc
import json
import os
import random
import select
import signal
import socket
import sys
import threading
import time
import traceback
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu_arbiter import GpuLeaseError, LeaseTooLargeError, gpu_lease
from gpu_arbiter._worker.connection import PROTOCOL
from integrations.tensors import allocate, needs_torch
from support.work import MIB, eventually

SEEDS = range(int(os.environ.get("GPU_ARBITER_WORKER_SEEDS", "6")))
THREADS, STEPS = 4, 20


class Executor:
    """Answers at random, and keeps its own record of what each process may use."""

    def __init__(self, seed):
        self.granted, self.reported = {}, {}
        self.calm = False
        self._random = random.Random(seed)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            threading.Thread(target=self._serve, args=self._listener.accept(), daemon=True).start()

    def _serve(self, peer, _):
        def send(**message):
            body = json.dumps(message).encode()
            peer.sendall(len(body).to_bytes(4, "big") + body)

        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ask = pid = None
        with peer, contextlib.suppress(OSError):
            while True:
                if select.select([peer], [], [], 0.001)[0]:
                    if not (length := int.from_bytes(peer.recv(4, socket.MSG_WAITALL), "big")):
                        return
                    message = json.loads(peer.recv(length, socket.MSG_WAITALL))
                    # The real one hangs up on a negative figure.
                    assert all(n >= 0 for n in message.values() if isinstance(n, int)), message
                    if message["type"] == "ask":
                        ask, pid = message, message["pid"]
                        self.granted[pid] = message["inside"]
                    elif message["type"] == "report" and (ask or not message["waiting"]):
                        self.granted[pid], self.reported[pid] = message["inside"], message
                    elif message["type"] == "ranOut":
                        send(type="noted")
                    elif message["type"] == "shortage":
                        send(type="shortage", message="No reason.")
                elif pid:
                    ask = self._act(peer, send, pid, ask)

    def _act(self, peer, send, pid, ask):
        """Returns the request that is still to be answered."""
        choice, chance = self._random.choice, self._random.random()
        if self.calm:
            chance = 0 if ask else 0.7
        if ask and chance < 0.5:
            size = ask["size"] if isinstance(ask["size"], int) else ask["more"] + MIB
            spare = 0 if isinstance(ask["size"], int) else choice([0, 4 * MIB])
            self.granted[pid] += size + spare
            send(type="grant", id=ask["id"], bytes=size + spare, spare=spare, beside=0)
            return None
        if ask and chance < 0.53:
            return send(type="refusal", id=ask["id"], error="timeout", message="Not now.")
        if chance > 0.98:
            peer.shutdown(socket.SHUT_RDWR)
            raise OSError("hung up")
        if chance > 0.85:
            send(type="survey")
        elif chance > 0.6:
            send(type="recall", lingerMs=choice([0, 2]), release=choice(["never", "atRest", "now"]))
        return ask


class Worker:
    """With fixed sizes alone, no allocation may fail. A growing lease can take their room."""

    def __init__(self, seed, mode, uuid, libraries):
        self._grows, self._libraries = seed % 2 == 0, libraries
        self._executor = Executor(seed)
        self._inside, self._finished = [], 0
        ticket = {"protocol": PROTOCOL, "mode": mode, "port": self._executor.port, "token": "task"}
        ticket |= {"uuid": uuid, "ordinal": 0} if libraries else {}
        context = types.SimpleNamespace(getLocalProperty=lambda _: json.dumps(ticket), stageId=int)
        sys.modules["pyspark.taskcontext"] = types.SimpleNamespace(
            TaskContext=types.SimpleNamespace(get=lambda: context)
        )

    def run(self, seed):
        start = threading.Barrier(THREADS)
        with ThreadPoolExecutor(THREADS) as pool:
            seeds = [random.Random(f"{seed} {n}") for n in range(THREADS)]
            list(pool.map(lambda rng: self._thread(rng, start), seeds))
        gc.collect()
        assert self._finished >= THREADS

        self._executor.calm = True
        with gpu_lease(10000):  # It may have been cut off.
            self._executor.reported.clear()
        last = eventually(lambda: self._executor.reported.get(os.getpid()), 10)
        eventually(lambda: self._executor.reported[os.getpid()]["inside"] == 0, 10)
        assert last["live"] == 0

    def churn(self, seed):
        """Its lease can always grow, so no allocation may fail."""
        self._executor.calm = True

        def allocate_and_free(n):
            mb = 100 if seed % 4 < 2 else 1 + n * 37 % 900
            allocate(mb, self._libraries[n % len(self._libraries)])

        if seed % 2:
            sys.setswitchinterval(1e-5)
        with gpu_lease("auto"), ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(allocate_and_free, range(200)))

    def _thread(self, rng, start):
        start.wait()
        for step in range(STEPS):
            try:
                self._block(rng, grows=self._grows and (step == 0 or rng.random() < 0.5))
                self._finished += 1
            except (LeaseTooLargeError, MemoryError):
                if not self._grows:
                    raise
            except GpuLeaseError:
                pass

    def _block(self, rng, grows):
        """Arrays are of one size, since a smaller one could pin a larger block of CuPy's cache."""
        count, chance = rng.randint(1, 3), rng.random()
        mb = 20 * count
        with gpu_lease("auto" if grows else mb, timeout=rng.choice([None, None, None, 0.01])):
            inside = object(), 0 if grows else mb * MIB
            self._inside.append(inside)
            try:
                libraries = rng.choices(self._libraries, k=count) if self._libraries else []
                arrays = [allocate(15, library) for library in libraries]
                time.sleep(rng.random() / 500)
                self._check_grant()
                if chance < 0.2:
                    self._block(rng, grows=False)
                elif chance < 0.4:
                    abandon_a_lease()
                elif chance < 0.43 and not self._libraries:  # CUDA does not survive a fork.
                    assert in_child(lease_once)
            finally:
                arrays = None  # noqa: F841
                self._inside.remove(inside)

    def _check_grant(self):
        """A block that is open both before and after the look must be covered by it."""
        before, granted = self._inside[:], self._executor.granted[os.getpid()]
        assert sum(size for _, size in set(before) & set(self._inside[:])) <= granted


def abandon_a_lease():
    """Garbage collection closes it, in whichever thread and at whatever point."""

    def generator():
        with gpu_lease(1):
            yield

    cycle = [generator()]
    cycle.append(cycle)
    next(cycle[0])


def lease_once():
    with contextlib.suppress(GpuLeaseError), gpu_lease(7) as lease:
        assert lease.mb == 7


def in_child(function):
    """Whether it returns. A child that hangs prints its stacks and exits."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(30)
        threading.excepthook = sys.unraisablehook = fail
        function()
        os._exit(0)
    except BaseException as error:
        fail(types.SimpleNamespace(exc_value=error))


def fail(args):
    traceback.print_exception(None, args.exc_value, args.exc_value.__traceback__)
    os._exit(1)


@pytest.mark.parametrize("mode", ["enforce", "observe"])
@pytest.mark.parametrize("libraries", [(), ("cupy", "rmm")], ids=["forks", "libraries"])
def test_nothing_hangs_and_no_lease_is_open_beyond_its_grant(on_gpu, host, mode, libraries):
    uuid = host.uuid(0)

    @on_gpu
    def _():
        for library in libraries:
            __import__(library)
        gc.freeze()
        gc.set_threshold(20, 2, 2)
        sys.setswitchinterval(1e-5)
        for seed in SEEDS:
            assert in_child(lambda n=seed: Worker(n, mode, uuid, libraries).run(n)), f"seed {seed}"


@pytest.mark.parametrize(
    "libraries",
    ["cupy", "rmm", "cupy rmm"]
    + [pytest.param(names, marks=needs_torch) for names in ("torch", "cupy torch")],
)
def test_threads_that_take_each_others_room_are_not_refused(on_gpu, host, libraries):
    uuid, libraries = host.uuid(0), libraries.split()

    @on_gpu
    def _():
        for library in libraries:
            __import__(library)
        gc.freeze()
        for seed in range(4 * len(SEEDS)):
            assert in_child(lambda n=seed: Worker(n, "enforce", uuid, libraries).churn(n)), seed
