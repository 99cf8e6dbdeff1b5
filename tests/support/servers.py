"""Real servers, for use inside a network namespace."""

import contextlib
import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from support import namespace
from support.ranks import ENVIRONMENT, wait_until

SECRET = "s3cr3t-for-tests"
WEED = shutil.which("weed") or shutil.which("weed", path=Path(__file__).parents[2] / ".tools" / "bin")
# Namespaces share /tmp and the list of processes, where Ray and SeaweedFS know their own parts by port. So servers
# that run at the same time need different ports, and take them from the number of their namespace.
_FIRST_PORT = 2000 + 5 * (os.stat("/proc/self/ns/net").st_ino % 1200)
RAY_PORT, S3_PORT, HTTP_PORT, _MASTER_PORT, _VOLUME_PORT = range(_FIRST_PORT, _FIRST_PORT + 5)


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for member in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class S3:
    """SeaweedFS, with one bucket named `data`."""

    def __init__(self, folder):
        assert namespace.inside()
        self.folder = folder
        identity = {"name": "t", "credentials": [{"accessKey": "tests", "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.options = {"key": "tests", "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{S3_PORT}"}
        self.start()

    def start(self):
        import s3fs

        flags = f"server -s3 -s3.config={self.folder}/s3.json -dir={self.folder} -ip=127.0.0.1 -master.peers=none"
        flags += f" -s3.port={S3_PORT} -filer.port={HTTP_PORT} -master.port={_MASTER_PORT} -volume.port={_VOLUME_PORT}"
        flags += " -master.volumeSizeLimitMB=256 -volume.max=32 -volume.preStopSeconds=0"
        self.process = subprocess.Popen([WEED, *flags.split()], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.files = s3fs.S3FileSystem(**self.options, skip_instance_cache=True)

        def writable():
            with contextlib.suppress(Exception):
                self.files.makedirs("data", exist_ok=True)
                return self.files.pipe("data/ready", b"yes") or True

        wait_until(writable)

    def upload(self, folder):
        """Soon after its start, SeaweedFS may close a connection between its own parts and answer "try again"."""

        def uploaded():
            try:
                self.files.put(f"{folder}/", "data", recursive=True)
            except OSError as error:
                if error.errno != errno.EREMOTEIO:
                    raise
                return False
            return True

        wait_until(uploaded)

    def stop(self):
        kill_tree(self.process)


class RayCluster:
    """A head node without CPUs, where trainers run, and worker nodes."""

    address = f"127.0.0.1:{RAY_PORT}"

    def __init__(self, *cpus):
        assert namespace.inside()
        head = f"--head --port {RAY_PORT} --include-dashboard false --num-cpus 0"
        self.nodes = [self._start(head)]
        self.nodes += [self.add_node(count) for count in cpus]

    def add_node(self, cpus):
        return self._start(f"--address {self.address} --num-cpus {cpus}")

    def stop(self):
        for node in reversed(self.nodes):
            kill_tree(node)

    @staticmethod
    def workers(node):
        children = psutil.Process(node.pid).children(recursive=True)
        return [child for child in children if child.is_running() and "ServiceWorker" in " ".join(_command(child))]

    @staticmethod
    def _start(flags):
        flags += " --block --node-ip-address 127.0.0.1 --disable-usage-stats --object-store-memory 500000000"
        quick = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0", "PYTHONUNBUFFERED": "1"}
        command = [Path(sys.executable).with_name("ray"), "start", *flags.split()]
        node = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | ENVIRONMENT | quick)
        assert any("Ray runtime started" in line for line in node.stdout)
        return node


def _command(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []
