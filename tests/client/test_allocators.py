"""One conformance suite for every library whose cap can move, run on the real libraries.

PyTorch joins in where it is installed: see `make test-torch`.
"""

import gc
import importlib
import threading

import pytest

from gpu_arbiter import LeaseTooLargeError, gpu_lease
from integrations.tensors import TORCH, allocate, out_of_memory, refused
from simgpu import exact_card
from support.work import MIB

each_library = pytest.mark.parametrize("library", ["cupy", "rmm", TORCH])


@each_library
@pytest.mark.parametrize("imported", ["before", "inside"])
def test_the_cap_holds_inside_a_block_and_nowhere_else(on_gpu, host, library, imported):
    @on_gpu
    def _():
        if imported == "before":
            importlib.import_module(library)
        for mb in (1000, 3000, 500):
            with gpu_lease(mb) as lease:
                full = allocate(mb, library)
                refused(1, library)
                assert (lease.enforced, lease.peak_mb) == ((library,), mb)
                del full
            assert lease.enforced == ()
            allocate(5000, library)

    assert host.failed_allocations() == 0


@each_library
def test_nested_and_concurrent_leases_add_up(on_gpu, library):
    @on_gpu
    def _():
        inside, done = threading.Event(), threading.Event()

        def beside():
            with gpu_lease(300):
                inside.set()
                done.wait(30)

        thread = threading.Thread(target=beside)
        with gpu_lease(1000):
            with gpu_lease(500):
                thread.start()
                inside.wait(30)
                allocate(1800, library)
                refused(1801, library)
                done.set()
                thread.join()
                refused(1801, library)
            allocate(1000, library)
            refused(1801, library)


@each_library
def test_kept_memory_counts_and_a_lease_below_it_is_refused(on_gpu, library):
    @on_gpu
    def _():
        with gpu_lease(2000):
            kept = allocate(1500, library)
        with gpu_lease(2000):
            allocate(500, library)
            refused(501, library)
        with pytest.raises(LeaseTooLargeError, match="still holds 1500 MiB"), gpu_lease(1000):
            pass
        cycle = [kept]
        cycle.append(cycle)
        gc.disable()
        del kept, cycle
        with gpu_lease(1000):
            allocate(1000, library)


@each_library
def test_the_librarys_error_names_the_lease_once(on_gpu, library):
    @on_gpu
    def _():
        with pytest.raises(Exception) as caught:  # noqa: SIM117
            with gpu_lease(100, name="outer"), gpu_lease(200, name="score"):
                allocate(400, library)
        assert caught.type is out_of_memory(library)
        text = str(caught.value)
        assert "GPU lease 'score' of 200 MiB (300 MiB with the other open leases)" in text
        assert "outer" not in text and "PiB" not in text

        with pytest.raises(MemoryError, match="^on the host$"), gpu_lease(100):
            raise MemoryError("on the host")


@each_library
def test_a_lease_that_the_card_refuses_is_not_told_to_ask_for_more(on_gpu, host, library):
    with host.stranger(14000):

        @on_gpu
        def _():
            with pytest.raises(Exception, match="GPU refused the memory") as caught, gpu_lease(900):
                allocate(500, library)
            assert "Ask for more" not in str(caught.value)


@each_library
def test_free_memory_is_the_leases_inside_a_block_and_the_cards_outside(on_gpu, library):
    @on_gpu
    def _():
        module = importlib.import_module(library)
        memory_info = {
            "cupy": lambda: module.cuda.Device().mem_info,
            "rmm": lambda: module.mr.available_device_memory(),
            "torch": lambda: module.cuda.mem_get_info(),
        }[library]
        with gpu_lease(2000):
            kept = allocate(500, library)
            assert memory_info() == (1500 * MIB, 14972 * MIB)
        assert memory_info()[0] == (14972 - 600 - 500) * MIB
        del kept


@each_library
def test_a_recall_empties_the_cache_and_reports_what_is_kept(on_gpu, library):
    @on_gpu
    def _():
        with gpu_lease(2000) as lease:
            kept = allocate(500, library)
            allocate(1500, library)
        lease._gpu.cap.trim()
        assert lease._gpu.cap.usage() == (500 * MIB, 500 * MIB)
        del kept


@each_library
def test_no_more_is_live_than_is_held_though_a_thread_allocates_meanwhile(on_gpu, library):
    """The difference is sent to the executor, which hangs up on a negative figure."""

    @on_gpu
    def _():
        with gpu_lease(2000) as lease:
            cap, kept = lease._gpu.cap, [allocate(100, library)]
            held_bytes = cap.held_bytes

            def read_and_be_overtaken():
                del cap.held_bytes
                before_bytes = held_bytes()
                kept.append(allocate(500, library))
                return before_bytes

            cap.held_bytes = read_and_be_overtaken
            assert cap.usage() == (600 * MIB, 600 * MIB)


@each_library
def test_it_allocates_on_the_leases_device(on_gpu, host, library):
    host.reset(cards=[exact_card(), exact_card()])

    @on_gpu
    def _():
        from gpu_arbiter._allocators import Block, cap_for

        cap_for(1).enter(Block(cap_for(1), 1000 * MIB))
        allocate(1000, library)
        refused(1002, library)

    assert (host.peak_mb(0), host.peak_mb(1)) == (0, 600 + 1000)


@pytest.mark.parametrize("first, second", [("cupy", "rmm"), ("rmm", "cupy")])
def test_one_cap_covers_both_libraries(on_gpu, host, first, second):
    @on_gpu
    def _():
        with gpu_lease(1000) as lease:
            one = allocate(700, first)
            two = allocate(300, second)
            refused(1, first)
            refused(1, second)
            assert lease.enforced == ("cupy", "rmm")
            del one, two
            for library in (second, first, second):
                allocate(1000, library)

    assert host.peak_mb() == 600 + 1000


def test_threads_in_both_libraries_share_the_cap_without_false_errors(on_gpu, host):
    @on_gpu
    def _():
        from concurrent.futures import ThreadPoolExecutor

        def churn(library):
            for step in range(200):
                allocate(1 + step * 37 % 100, library)

        with gpu_lease(1000), ThreadPoolExecutor(4) as pool:
            allocate(1, "cupy"), allocate(1, "rmm")
            list(pool.map(churn, ["cupy", "rmm"] * 2))

    assert host.peak_mb() <= 600 + 1000


def test_the_cap_survives_importing_cudf(on_gpu, host):
    @on_gpu
    def _():
        with gpu_lease(1000) as lease:
            before = allocate(400, "cupy")
            import cudf  # noqa: F401
            import cupy

            assert cupy.cuda.get_allocator().__name__ == "rmm_cupy_allocator"
            assert lease.enforced == ("cupy", "rmm")
            after = allocate(600, "cupy")
            refused(1, "cupy")
            refused(1, "rmm")
            del before, after
            allocate(1000, "cupy")

    assert host.peak_mb() == 600 + 1000


def test_the_users_own_cupy_limit_stands(on_gpu):
    @on_gpu
    def _():
        import cupy

        pool = cupy.get_default_memory_pool()
        pool.set_limit(300 * MIB)
        with gpu_lease(1000):
            refused(301, "cupy")
        with gpu_lease(200):
            refused(201, "cupy")
        assert pool.get_limit() == 300 * MIB


def test_cupy_is_not_listed_as_enforced_once_its_limit_is_raised(on_gpu):
    @on_gpu
    def _():
        import cupy

        with gpu_lease(1000) as lease:
            cupy.get_default_memory_pool().set_limit(2000 * MIB)
            assert lease.enforced == ()


def test_a_library_that_has_left_the_cap_is_not_listed_as_enforced(on_gpu):
    @on_gpu
    def _():
        import cupy
        import rmm

        plain = rmm.mr.get_current_device_resource()
        with gpu_lease(1000) as lease:
            kept = allocate(400, "rmm")
            cupy.cuda.set_allocator(None)
            rmm.pylibrmm.memory_resource.set_current_device_resource(plain)  # Behind rmm.mr.
            assert lease.enforced == ()
        with gpu_lease(1000) as lease:
            assert lease.enforced == ("rmm",)
            allocate(600, "rmm")
            refused(601, "rmm")
        del kept


def test_an_rmm_pool_is_held_whole(on_gpu):
    @on_gpu
    def _():
        import rmm

        pool = rmm.mr.PoolMemoryResource(rmm.mr.get_current_device_resource(), 2000 * MIB)
        rmm.mr.set_current_device_resource(pool)
        with pytest.raises(LeaseTooLargeError, match="still holds 2000 MiB"), gpu_lease(1000):
            pass
        with gpu_lease(2000):
            allocate(2000, "rmm")
            refused(2001, "rmm")


def test_outside_spark_all_is_the_current_card(on_gpu, host):
    host.reset(cards=[exact_card(), exact_card(total_mb=8000, reserved_mb=0)])
    uuid = host.uuid(1)

    @on_gpu
    def _():
        import cupy

        cupy.cuda.Device(1).use()
        with gpu_lease("all") as lease:
            assert (lease.mb, lease.device, lease.uuid) == (8000, 1, uuid)

    assert host.peak_mb(0) == 0
