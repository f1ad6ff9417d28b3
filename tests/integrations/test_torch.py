"""PyTorch's real CUDA build on the simulated card. The conformance suite covers it too."""

import sys

import pytest

from gpu_arbiter import gpu_lease
from integrations.lab import run_example
from integrations.tensors import allocate, needs_torch, refused
from simgpu import Card
from support.sessions import gpu_status, in_background, run_tasks
from support.work import MIB, eventually, hold

pytestmark = needs_torch


@pytest.mark.parametrize("other", ["cupy", "rmm"])
def test_torch_has_all_that_the_other_library_has_not_asked_for(on_gpu, host, other):
    @on_gpu
    def _():
        with gpu_lease(1000) as lease:
            theirs = allocate(300, other)
            tensor = allocate(700, "torch")
            refused(2, "torch")
            refused(1, other)
            assert lease.enforced == (other, "torch")
            del tensor
            more = allocate(299, other)  # This empties PyTorch's cache.
            allocate(400, "torch")
            del theirs, more
            refused(1000, "torch")
        with gpu_lease(1000):
            allocate(1000, "torch")

    assert host.peak_mb() == 600 + 1000


def test_torch_takes_no_room_until_the_user_starts_cuda(on_gpu):
    @on_gpu
    def _():
        with gpu_lease(1000):
            import torch

            allocate(1000, "cupy")
            assert torch.ones(2).sum() == 2 and not torch.cuda.is_initialized()
        torch.cuda.init()
        with gpu_lease(1000):
            allocate(1000, "torch")


def test_a_torch_that_started_earlier_is_capped_and_the_users_fraction_stands(on_gpu):
    @on_gpu
    def _():
        import torch

        if not hasattr(torch.cuda, "get_per_process_memory_fraction"):
            with gpu_lease(1):  # Before 2.6, it can be learned only as it is set.
                torch.cuda.init()
        torch.cuda.set_per_process_memory_fraction(0.1)
        with gpu_lease(2000):
            allocate(1400, "torch")
            refused(1600, "torch")
        with gpu_lease(200):
            refused(202, "torch")
        allocate(1400, "torch")
        refused(1600, "torch")


def test_a_larger_fraction_of_the_users_does_not_lift_the_lease(on_gpu):
    @on_gpu
    def _():
        import torch

        with gpu_lease(500) as lease:
            torch.cuda.set_per_process_memory_fraction(0.9)
            refused(3000, "torch")
            assert lease.enforced == ("torch",)
        allocate(13000, "torch")
        refused(14000, "torch")


def test_a_lease_with_a_size_loads_no_patch(on_gpu):
    @on_gpu
    def _():
        with gpu_lease(500):
            refused(600, "torch")
        assert "gpu_arbiter._allocators.torch_patch" not in sys.modules


each_backend = pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])


@each_backend
@pytest.mark.parametrize("started", ["before", "inside"])
def test_each_backend_is_capped_inside_a_block_and_nowhere_else(on_gpu, backend, started):
    def job():
        import torch

        if started == "before":
            allocate(2, "torch")
        for mb in (1000, 3000, 500):
            with gpu_lease(mb) as lease:
                full = allocate(mb, "torch")
                with pytest.raises(torch.cuda.OutOfMemoryError, match="GPU lease"), gpu_lease(1):
                    allocate(20, "torch")
                assert lease.enforced == ("torch",)
                del full
            allocate(5000, "torch")
        assert torch.cuda.get_allocator_backend() == backend

    on_gpu(job, PYTORCH_CUDA_ALLOC_CONF=f"backend:{backend}")


@each_backend
def test_the_error_says_how_much_the_lease_needed(on_gpu, backend):
    def job():
        import torch

        story = "lease 'score' of 1000 MiB. Ask for more, or hold less at once"
        if backend == "native" or torch.__version__ >= "2.4":  # Otherwise it does not say.
            story += ": it needed 1(49|50)"
        with pytest.raises(RuntimeError, match=story), gpu_lease(1000, name="score"):
            allocate(1500, "torch")

    on_gpu(job, PYTORCH_CUDA_ALLOC_CONF=f"backend:{backend}")


@each_backend
def test_a_peak_counts_after_the_cache_is_emptied(on_gpu, backend):
    def job():
        import torch

        for mb in (1500, 700, 1500, 100):
            with gpu_lease(2000) as lease:
                for _ in range(2):
                    allocate(mb, "torch")
                    torch.cuda.empty_cache()
            assert lease.peak_mb == mb
        assert torch.cuda.max_memory_reserved() == 1500 * MIB  # The user's own figure stands.

    on_gpu(job, PYTORCH_CUDA_ALLOC_CONF=f"backend:{backend}")


def test_a_peak_counts_after_torch_empties_its_cache_to_make_room(on_gpu):
    @on_gpu
    def _():
        import torch

        for _ in range(2):  # The second peak is no record, so PyTorch's own figure misses it.
            with gpu_lease(2000) as lease:
                halves = [allocate(900, "torch"), allocate(900, "torch")]
                del halves
                allocate(1000, "torch")
            assert lease.peak_mb == 1800
            torch.cuda.empty_cache()


def test_a_torch_that_has_left_the_cap_is_not_listed_as_enforced(on_gpu):
    @on_gpu
    def _():
        import torch
        from rmm.allocators.torch import rmm_torch_allocator

        with gpu_lease(1000) as lease:
            torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
            with pytest.warns(RuntimeWarning, match="cannot cap torch.*change_current_allocator"):
                torch.cuda.init()
            assert lease.enforced == ("rmm",)


def test_a_recall_empties_its_cache_and_what_it_keeps_is_charged(sessions, signals):
    spark = sessions.start_with(10000, 2)

    def keep(_):
        with gpu_lease(8000, name="keeper"):
            kept = allocate(1000, "torch")
            allocate(7000, "torch")
        signals.set("left")
        signals.wait("done")
        return kept.numel()

    keeper = in_background(run_tasks, spark, 1, keep)
    signals.wait("left")
    assert sessions.host.used_mb() == Card.context_mb + Card.unowned_mb + 8000
    run_tasks(spark, 1, lambda _: hold(7800, 0, timeout=30))
    eventually(
        lambda: ("keeper", 1600) in [(h.name, h.charge_mb) for h in gpu_status(spark).holders]
    )
    signals.set("done")
    keeper.result(30)
    assert sessions.host.failed_allocations() == 0


def test_the_example(sessions):
    sessions.start()
    assert run_example("torch_udf.py")["rows"] == [(n, "torch") for n in range(4)]
