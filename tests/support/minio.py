"""A real MinIO on loopback, with credentials that exist nowhere else."""

import contextlib
import json
import os
import shutil
import subprocess
import urllib.request

import pytest
import s3fs

from tests.support.servers import closed_port, wait_until

needs_minio = pytest.mark.skipif(
    not (shutil.which("minio") and shutil.which("mc")), reason="MinIO is not installed"
)

_ROOT, _SECRET = "root-of-the-test", "secret-of-the-test"


class Minio:
    def __init__(self, folder):
        with closed_port() as self.address:
            self._folder = folder
        self.endpoint = f"http://{self.address}"
        self.fs = s3fs.S3FileSystem(
            key=_ROOT, secret=_SECRET, endpoint_url=self.endpoint, use_listings_cache=False
        )

    def start(self):
        settings = {"ROOT_USER": _ROOT, "ROOT_PASSWORD": _SECRET, "UPDATE": "off", "BROWSER": "off"}
        self._process = subprocess.Popen(
            ["minio", "server", "--address", self.address, self._folder / "data"],
            env={"PATH": os.environ["PATH"], "HOME": str(self._folder)}
            | {f"MINIO_{name}": value for name, value in settings.items()},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until(self._is_ready)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def environment(self, user=_ROOT):
        """As a user of S3 would set it."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }

    def add_user(self, name, bucket, *, reads, writes):
        """One who may list and read under some prefixes, and also write under others."""

        def objects(prefixes):
            return [f"arn:aws:s3:::{bucket}/{prefix}/*" for prefix in prefixes]

        listing = {"StringLike": {"s3:prefix": [f"{prefix}/*" for prefix in (*reads, *writes)]}}
        rules = [
            {"Action": "s3:ListBucket", "Resource": f"arn:aws:s3:::{bucket}", "Condition": listing},
            {"Action": "s3:GetObject", "Resource": objects([*reads, *writes])},
            {"Action": ["s3:PutObject", "s3:DeleteObject"], "Resource": objects(writes)},
        ]
        policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow"} | r for r in rules]}
        (self._folder / "policy.json").write_text(json.dumps(policy))
        self._admin("user", "add", "test", name, _SECRET)
        self._admin("policy", "create", "test", name, self._folder / "policy.json")
        self._admin("policy", "attach", "test", name, "--user", name)

    def put(self, prefix, files):
        for name, content in files.items():
            self.fs.pipe_file(f"{prefix}/{name}", content)

    def objects(self, prefix):
        names = self.fs.find(prefix)
        return {name.removeprefix(f"{prefix}/"): self._content(name) for name in names}

    def _content(self, name):
        return b"" if name.endswith("/") else self.fs.cat_file(name)

    def _admin(self, *arguments):
        host = f"http://{_ROOT}:{_SECRET}@{self.address}"
        environment = {"PATH": os.environ["PATH"], "HOME": str(self._folder), "MC_HOST_test": host}
        subprocess.run(
            ["mc", "admin", *arguments], env=environment, check=True, capture_output=True
        )

    def _is_ready(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), direct.open(f"{self.endpoint}/minio/health/cluster"):
            return True
        return False


@contextlib.contextmanager
def running_minio(folder):
    minio = Minio(folder)
    minio.start()
    try:
        yield minio
    finally:
        minio.kill()
