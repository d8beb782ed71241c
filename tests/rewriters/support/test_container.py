import os
import time

import psutil
import pytest

from graphwright_rewriters.support import container
from graphwright_rewriters.tune.timing.machine import LoadMeter
from graphwright_rewriters.tune.timing.stopwatch import Turn

MACHINE = psutil.virtual_memory().total


@pytest.fixture
def inside(tmp_path, monkeypatch):
    """Puts this process into groups that have these files."""

    def enter(groups, files):
        for name, text in {"own": groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(container, "_GROUPS", tmp_path)
    monkeypatch.setattr(container, "_OWN_GROUPS", tmp_path / "own")
    return enter


@pytest.mark.parametrize(
    ("groups", "files", "memory", "quota"),
    [
        ("0::/", {"memory.max": "max", "cpu.max": "max 100000"}, MACHINE, None),
        ("0::/", {"memory.max": 2 * MACHINE}, MACHINE, None),
        ("0::/pod/a", {"pod/memory.max": "5", "pod/a/memory.max": "9"}, 5, None),
        ("0::/pod/a", {"pod/a/cpu.max": "999950000 100000"}, MACHINE, 10_000),
        ("4:memory:/docker/a", {"memory/memory.limit_in_bytes": "7"}, 7, None),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, MACHINE, None),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "9"}, MACHINE, None),
        ("1:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 4, "cpu/cpu.cfs_period_us": 9}, MACHINE, 1),
    ],
)
def test_limits_are_read_from_both_versions_of_cgroups(inside, groups, files, memory, quota):
    inside(groups, files)
    assert (container.memory_limit(), container.core_quota()) == (memory, quota)
    assert container.usable_cores() == (1 if quota == 1 else len(os.sched_getaffinity(0)))


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (
            "0::/",
            {
                "memory.max": 1000,
                "memory.current": 900,
                "memory.stat": "anon 600\ninactive_file 200\nactive_file 100",
            },
        ),
        (
            "4:memory:/",
            {
                "memory/memory.limit_in_bytes": 1000,
                "memory/memory.usage_in_bytes": 900,
                "memory/memory.stat": "inactive_file 5\ntotal_inactive_file 300",
            },
        ),
    ],
)
def test_free_memory_is_what_the_container_does_not_hold(inside, groups, files):
    inside(groups, files)
    assert container.free_memory() == 400


def test_other_work_in_the_container_counts_against_its_quota(inside):
    def take_turn():
        inside("0::/", {"cpu.stat": "usage_usec 900000000"})
        time.sleep(0.01)
        return Turn(*[0] * len(Turn._fields))

    inside("0::/", {"cpu.max": "1 1", "cpu.stat": "usage_usec 0"})
    meter = LoadMeter()
    meter.around(take_turn)
    machine = meter.describe([])
    assert (machine.cores, machine.other_load) == (1, 1)
