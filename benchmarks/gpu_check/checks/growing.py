"""Does unedited PyTorch wait and grow in the middle of real work, through the real hook?

That is the work of the patch to its allocator. Before each step the lease is filled, and a
neighbour takes the rest of the card.
"""

import os

from gpu_arbiter import current_lease
from gpu_arbiter._allocators.torch_patch import patch_for
from gpu_arbiter._worker.hook import state
from gpu_check import steps
from gpu_check.assumed import MIB
from gpu_check.java import BUNDLE

BLOCK_MB = 16
# A step's first kernels load their libraries before it can meet its limit.
MEETS_LIMIT_S = 20
# Long enough for a reading of the card, which surveys the worker while it waits.
KEPT_WAITING_S = 0.7


def check(bench):
    neighbour, worker = bench.warm_task(), start_hooked(bench)
    fault = worker(find_fault)
    bench.note(patched=not fault)
    if fault:
        bench.expect(False, fault)
        return
    for step in (transformer, convolution, capture):
        _run_on_a_full_card(bench, worker, neighbour, step)
    lease_mb, held_mb = worker(fill_lease), worker(steps.use, "held_mb")
    bench.note(lease_mb=lease_mb, held_mb=held_mb)
    bench.expect(held_mb <= lease_mb, "PyTorch holds more than the lease")
    bench.expect_charged()
    bench.expect(not worker(find_fault), "the hook met a fault on the way")


def start_hooked(bench):
    # The hook treats a task's child as it does a worker, and a child needs no PySpark.
    path = f"{BUNDLE}/lib/spark-gpu-arbiter.jar/startup{os.pathsep}{os.environ['PYTHONPATH']}"
    worker = bench.task("torch", PYTHONPATH=path, GPU_ARBITER_PARENT=str(os.getpid()))
    worker(steps.use, "start")
    return worker


def run_until_it_waits(bench, worker, neighbour):
    """Starts the prepared step on a full card, and says whether it waits. `receive` must follow."""
    neighbour(take_the_rest, bench.spare_mb())
    worker.send(run)
    bench.books_show(lambda books: books["waiters"] or worker.answers_within(0), MEETS_LIMIT_S)
    return not worker.answers_within(KEPT_WAITING_S) and bench.server.books()["waiters"]


def _run_on_a_full_card(bench, worker, neighbour, step):
    name, before_mb = step.__name__, worker(prepare, step, bench.rehearsal)
    waited = run_until_it_waits(bench, worker, neighbour)
    neighbour(steps.leave)
    bench.expect(waited, f"the {name} did not wait for room")
    outcome, after_mb = worker.receive()
    bench.note(**{f"{name}_lease_mb": [before_mb, after_mb]})
    bench.expect(after_mb > before_mb, f"the lease did not grow during the {name}")
    bench.expect(outcome == "right", f"the {name} {outcome}")


def take_the_rest(mb):
    """Where pids are hidden, the ledger adds the excess of a large context to each request."""
    while steps.try_to_enter(mb, "neighbour", 0.3):
        mb -= BLOCK_MB


def find_fault():
    lease = current_lease()
    if lease is None or state.failed:
        return "the hook took no lease"
    if "torch" not in lease.enforced:
        return f"PyTorch could not be patched: {patch_for(steps.library.module).obstacle}"
    return None


def fill_lease():
    """Leaves the lease too little room for any step, and returns its size."""
    steps.library.module.cuda.empty_cache()
    lease_mb = current_lease().mb
    # One by one, since the first blocks may come out of cache that a workspace has pinned.
    while steps.library.held_mb() + BLOCK_MB <= lease_mb and steps.keep(BLOCK_MB):
        pass
    return current_lease().mb


_prepared = []


def prepare(step, toy):
    """A step puts its inputs on the card, and returns its work: that says whether it was right."""
    _prepared.append(step(steps.library.module, toy))
    return fill_lease()


def run():
    try:
        outcome = "right" if _prepared.pop()() else "gave a wrong result"
    except steps.library.module.cuda.OutOfMemoryError:
        outcome = "ran out of memory"
    return outcome, current_lease().mb


def transformer(torch, toy):
    layers, width, heads, shape = (1, 64, 4, (4096, 32)) if toy else (12, 768, 12, (32, 512))
    layer = torch.nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True)
    return _infer(torch, torch.nn.TransformerEncoder(layer, layers), torch.randn(*shape, width))


def convolution(torch, toy):
    torch.backends.cudnn.benchmark = True
    channels, batch = (3, 8) if toy else (64, 32)
    return _infer(torch, torch.nn.Conv2d(channels, 64, 5), torch.randn(batch, channels, 256, 256))


def _infer(torch, model, inputs):
    right = model.eval().requires_grad_(False)(inputs[:1])
    model, inputs = model.cuda(), inputs.cuda()
    return lambda: torch.allclose(model(inputs)[:1].cpu(), right, atol=0.02)


def capture(torch, toy):
    source, graph = torch.zeros(1024).cuda(), torch.cuda.CUDAGraph()
    # A rehearsal's graph can hold only copies.
    operate = torch.clone if toy else torch.abs
    operate(source)  # Loads its kernel, as a warm-up before any capture does.

    def work():
        with torch.cuda.graph(graph):
            first = operate(source)
            result = torch.empty(64 * MIB, device="cuda")[:1024]
            result.copy_(operate(first))
        source.copy_(torch.arange(1024.0))
        graph.replay()
        return result.cpu().equal(torch.arange(1024.0))

    return work
