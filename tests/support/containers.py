"""Runs a command where the files of cgroups give the limits of a container."""

import shlex
import shutil
import subprocess

import pytest

_PRIVATE_MOUNTS = ["unshare", "--mount", "--map-root-user"]

needs_private_mounts = pytest.mark.skipif(
    not shutil.which("unshare") or bool(subprocess.run([*_PRIVATE_MOUNTS, "true"]).returncode),
    reason="no mount namespace can be made",
)


def limited_to(folder, mib, cores):
    """The words that start such a command. Both versions of cgroups say the same."""
    files = {
        "memory.max": mib << 20,
        "cpu.max": f"{int(cores * 100_000)} 100000",
        "memory/memory.limit_in_bytes": mib << 20,
        "cpu/cpu.cfs_quota_us": int(cores * 100_000),
        "cpu/cpu.cfs_period_us": 100_000,
    }
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")
    script = f'mount --bind {shlex.quote(str(folder))} /sys/fs/cgroup && exec "$@"'
    return [*_PRIVATE_MOUNTS, "sh", "-c", script, "sh"]
