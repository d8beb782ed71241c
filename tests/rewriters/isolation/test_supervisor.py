"""Every process that is killed here was started here."""

import os
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from graphwright_rewriters.isolation import sandbox
from graphwright_rewriters.isolation.supervisor.child import Outcome, UnexpectedError
from graphwright_rewriters.isolation.supervisor.fork_server import Role
from graphwright_rewriters.isolation.supervisor.pool import Pool
from graphwright_rewriters.isolation.supervisor.process import DiedError, Process
from tests.support import child_calls
from tests.support.servers import wait_until

MIB = 1 << 20
ROLE = Role("gw-test", f"{child_calls.__name__}:set_up", max_growth_bytes=64 * MIB)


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
        while not isinstance(message := process.receive(), Outcome):
            time.sleep(0.001)  # So the next note is always waiting.
        return message.value


def test_a_process_is_kept_after_an_error_of_its_own(pool, faults):
    pid = call(pool, os.getpid)
    with pytest.raises(UnexpectedError, match="ValueError"):
        call(pool, int, "x")
    assert (call(pool, os.getpid), faults) == (pid, [])


@pytest.mark.parametrize(
    ("errand", "limits", "error", "fault"),
    [
        ([os.abort], {}, DiedError, ("crashed", -signal.SIGABRT)),
        ([time.sleep, 60], {"seconds": 0.1}, TimeoutError, ("stopped", -signal.SIGKILL)),
        ([child_calls.chatter], {"seconds": 0.1}, TimeoutError, ("stopped", -signal.SIGKILL)),
    ],
)
def test_a_process_with_a_fault_goes_with_its_folder(pool, faults, errand, limits, error, fault):
    pid, folder = call(pool, os.getpid), Path(call(pool, tempfile.gettempdir))
    (folder / "draft").touch()
    with pytest.raises(error):
        call(pool, *errand, **limits)
    assert (faults, psutil.pid_exists(pid), folder.exists()) == ([fault], False, False)
    assert call(pool, os.getpid) != pid


def test_a_process_that_stays_large_answers_and_is_replaced(pool, faults):
    call(pool, child_calls.keep, 16 * MIB)
    assert not faults
    call(pool, child_calls.keep, 100 * MIB)
    assert faults == [("grown", -signal.SIGKILL)]


def test_spools_count_against_the_memory_cap(pool):
    idle = psutil.Process(call(pool, os.getpid)).memory_info()
    with pytest.raises(MemoryError):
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
