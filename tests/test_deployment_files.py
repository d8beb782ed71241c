"""The Dockerfile, the Compose file and the manifests, through the tools that know their forms."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

from graphwright._cli.commands import app
from graphwright._server.capacity import sizes_within_limits
from graphwright_rewriters.support import container
from tests.support.containers import limited_to

ROOT, TOOLS = Path(__file__).parent.parent, Path(sys.executable).parent
COMPOSE, KUBERNETES = ROOT / "deploy/compose.yaml", ROOT / "deploy/kubernetes.yaml"

needs_compose = pytest.mark.skipif(not shutil.which("docker-compose"), reason="no docker-compose")


@pytest.mark.parametrize(
    ("command", "file", "right", "wrong"),
    [
        ([TOOLS / "hadolint"], ROOT / "Dockerfile", "EXPOSE 50051", "EXPOSE 500510"),
        ([TOOLS / "kubernetes-validate", "--strict"], KUBERNETES, "startupProbe", "startProbe"),
        pytest.param(
            ["sh", "-c", 'docker-compose --file "$0" config'],
            *(COMPOSE, "mem_limit", "memory_limit"),
            marks=needs_compose,
        ),
    ],
)
def test_a_file_passes_a_check_that_a_slip_fails(command, file, right, wrong, tmp_path):
    checked = subprocess.run([*command, file], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    (tmp_path / file.name).write_text(file.read_text().replace(right, wrong))
    assert subprocess.run([*command, tmp_path / file.name], capture_output=True).returncode


def compose_settings():
    command = ["docker-compose", "--file", COMPOSE, "config", "--format", "json"]
    [service] = json.loads(subprocess.check_output(command))["services"].values()
    grace = 60 * int(service["stop_grace_period"].partition("m")[0])
    return service["environment"], int(service["mem_limit"]) >> 20, service["cpus"], grace


def kubernetes_settings():
    pod = next(yaml.safe_load_all(KUBERNETES.read_text()))["spec"]["template"]["spec"]
    [server] = pod["containers"]
    limits = server["resources"]["limits"]
    assert server["resources"]["requests"]["memory"] == limits["memory"]
    mib, cores = 1024 * int(limits["memory"].removesuffix("Gi")), int(limits["cpu"])
    environment = {variable["name"]: variable["value"] for variable in server["env"]}
    return environment, mib, cores, pod["terminationGracePeriodSeconds"]


@pytest.mark.parametrize(
    "settings", [pytest.param(compose_settings, marks=needs_compose), kubernetes_settings]
)
def test_a_deployment_leaves_the_server_the_memory_and_time_that_it_may_take(
    settings, tmp_path, monkeypatch
):
    environment, mib, cores, grace = settings()
    limited_to(tmp_path, mib, cores)
    monkeypatch.setattr(container, "_GROUPS", tmp_path)
    names = ("WORKERS", "WORKER_MEMORY", "MAX_REQUEST", "CACHE")
    given = [environment.get(f"GRAPHWRIGHT_{name}") for name in names]
    assert sizes_within_limits(*(value and int(value) for value in given)).total_mib <= mib
    assert float(environment["GRAPHWRIGHT_MAX_SECONDS"]) < grace


def test_every_variable_that_they_set_is_one_that_the_server_reads():
    known = {flag.envvar for flag in typer.main.get_command(app).commands["serve"].params}
    texts = (file.read_text() for file in (ROOT / "Dockerfile", COMPOSE, KUBERNETES))
    used = set(re.findall(r"GRAPHWRIGHT_\w+", "".join(texts)))
    assert used and used <= known
