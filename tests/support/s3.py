"""A real S3 server on the loopback interface: SeaweedFS."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

from pyarrow.fs import S3FileSystem

KEYS = {"accessKey": "tests", "secretKey": "tests-secret"}


def _free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def serve_s3(program, folder):
    """Yields the environment variables that reach it. It has one bucket, ``pages``."""
    identity = {"name": "tests", "credentials": [KEYS], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    options = [f"{name}={port}" for name, port in ports.items()]
    options += [f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", f"-s3.config={folder / 's3.json'}"]
    options += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=0", "-s3.port.iceberg=0"]
    endpoint = f"http://127.0.0.1:{ports['-s3.port']}"
    with (folder / "log").open("wb") as log, subprocess.Popen([program, "server", *options], stderr=log) as server:
        try:
            _make_bucket(endpoint, server, folder)
            yield {
                "AWS_ENDPOINT": endpoint,
                "AWS_ACCESS_KEY_ID": KEYS["accessKey"],
                "AWS_SECRET_ACCESS_KEY": KEYS["secretKey"],
                "AWS_REGION": "us-east-1",
                "AWS_ALLOW_HTTP": "true",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            server.kill()


def _make_bucket(endpoint, server, folder):
    deadline = time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            access = {"access_key": KEYS["accessKey"], "secret_key": KEYS["secretKey"], "region": "us-east-1"}
            S3FileSystem(**access, endpoint_override=endpoint, allow_bucket_creation=True).create_dir("pages/ready")
            return
        time.sleep(0.5)
    raise AssertionError((folder / "log").read_text()[-2000:])
