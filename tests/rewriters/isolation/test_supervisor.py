"""Every process that is killed here was started here."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.supervisor import (
    CrashedError,
    FailedError,
    FairSemaphore,
    MemoryLimitError,
    Pool,
    Process,
    Role,
    TimeLimitError,
    child,
)
from tests.support import child_calls
from tests.support.servers import wait_until

MIB = 1 << 20
ROLE = Role("gw-test", max_growth_bytes=64 * MIB)


@pytest.fixture
def faults():
    return []


@pytest.fixture
def pool(faults):
    pool = Pool(lambda: Process(ROLE), 1, lambda *fault: faults.append(fault))
    yield pool
    pool.close()


def call(pool, *request, **limits):
    with pool.borrowed() as process:
        process.submit(*request, **limits)
        # The pause has the next note always waiting.
        return process.result(on_note=lambda note: time.sleep(0.001))


def test_a_process_is_kept_after_an_error_of_its_own(pool, faults):
    pid = call(pool, os.getpid)
    with pytest.raises(FailedError, match="ValueError"):
        call(pool, int, "x")
    assert (call(pool, os.getpid), faults) == (pid, [])


@pytest.mark.parametrize(
    ("errand", "limits", "error", "fault"),
    [
        ([os.abort], {}, CrashedError, ("crashed", -signal.SIGABRT)),
        ([child_calls.crash_and_leave_a_fork], {}, CrashedError, ("crashed", -signal.SIGABRT)),
        ([time.sleep, 60], {"seconds": 0.1}, TimeLimitError, ("stopped", -signal.SIGKILL)),
        ([child_calls.chatter], {"seconds": 0.1}, TimeLimitError, ("stopped", -signal.SIGKILL)),
    ],
)
def test_a_process_with_a_fault_goes_with_its_folder(pool, faults, errand, limits, error, fault):
    pid, folder = call(pool, os.getpid), Path(call(pool, tempfile.gettempdir))
    (folder / "draft").touch()
    with pytest.raises(error):
        call(pool, *errand, **limits)
    assert (faults, psutil.pid_exists(pid), folder.exists()) == ([fault], False, False)
    assert call(pool, os.getpid) != pid


def test_a_crash_names_the_stage_of_its_own_call(pool):
    with pytest.raises(CrashedError) as crash:
        call(pool, child_calls.crash_in, "größe")
    assert crash.value.mark == "größe"
    call(pool, f"{child.__name__}:mark", "earlier")
    with pytest.raises(CrashedError) as crash:
        call(pool, os.abort)
    assert crash.value.mark is None


def test_a_setup_may_take_more_than_a_socket_holds():
    with Process(Role("gw-test", "builtins:len"), bytes(16 * MIB)) as process:
        assert process.call(abs, -1) == 1


def test_places_go_in_order_and_past_one_that_gave_up():
    places, served = FairSemaphore(1), []

    def wait(number, waiting):
        def watch():
            waiting.set()
            if number == 1:
                raise TimeoutError

        with contextlib.suppress(TimeoutError), places.held(watch):
            served.append(number)

    with ThreadPoolExecutor(4) as threads, places.held():
        for number in range(4):
            threads.submit(wait, number, waiting := threading.Event())
            assert waiting.wait(60)
    assert served == [0, 2, 3]


def test_a_caller_that_blocks_signals_still_stops_its_processes():
    script = f"""
import signal
from {Process.__module__} import Process, Role
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGTERM])
with Process(Role("gw-test")) as process:
    assert process.call(abs, -1) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_a_forked_copy_does_not_wait_for_its_parents_threads():
    places = FairSemaphore(1)

    with places.held():
        if not (pid := os.fork()):
            signal.alarm(60)
            with places.held():
                os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def test_a_process_that_stays_large_answers_and_is_replaced(pool, faults):
    call(pool, child_calls.keep, 16 * MIB)
    assert not faults
    call(pool, child_calls.keep, 100 * MIB)
    assert faults == [("grown", -signal.SIGKILL)]


def test_spools_count_against_the_memory_cap(pool):
    idle = psutil.Process(call(pool, os.getpid)).memory_info()
    with pytest.raises(MemoryLimitError):
        cap = idle.rss - idle.shared + 50 * MIB
        call(pool, child_calls.spool_and_wait, 100 * MIB, memory_bytes=cap)


def test_helpers_end_with_the_process_that_they_work_for(pool):
    sandbox.start_fork_servers()
    pids = call(pool, child_calls.in_checker, child_calls.here_and_in_partner, os.getpid)
    assert all(map(psutil.pid_exists, pids))
    os.kill(call(pool, os.getpid), signal.SIGKILL)
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))


def test_a_checker_runs_plain_kernels_and_its_partner_those_of_onednn():
    off, on = child_calls.in_checker(child_calls.here_and_in_partner, child_calls.kernels)
    assert (off, on) == ((False, ["Conv2D"]), (True, ["_MklNativeConv2D"]))


def test_fork_servers_have_one_thread():
    servers = child_calls.in_checker(child_calls.here_and_in_partner, os.getppid)
    assert [psutil.Process(pid).num_threads() for pid in set(servers)] == [1, 1]


def test_a_call_starts_again_and_goes_round_a_step_that_crashed():
    assert child_calls.in_checker(child_calls.crash_once) == "went round it"
