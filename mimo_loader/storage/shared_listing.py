"""One rank lists a dataset's files and asks for their sizes, and the others take its answers.

They travel through torch.distributed's key-value store. That needs no collective, so any rank may open a dataset alone.
"""

import contextlib
import json
import logging
import os
import socket
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..common.hashing import digest

logger = logging.getLogger("mimo_loader")
_PIECE = 4 << 20  # a TCPStore refuses a value of over 8 MB
_WITHOUT_STORE = ("mpi", "fake")
_BOOT = Path("/proc/sys/kernel/random/boot_id")
_has_inherited_group = False  # whose store is the parent's connection


def _note_fork() -> None:
    global _has_inherited_group
    _has_inherited_group = dist.is_available() and dist.is_initialized()


os.register_at_fork(after_in_child=_note_fork)


def this_host() -> str:
    """With its boot, since the nodes of a cluster may all have one name."""
    return socket.gethostname() + (f" {_BOOT.read_text().strip()}" if _BOOT.exists() else "")


@contextlib.contextmanager
def shared_answers(subject: object, timeout: float) -> Iterator[dict[str, Any]]:
    """Empty for the first rank to come, which fills it with JSON. Others wait for that, and ask for what it lacks."""
    has_group = dist.is_available() and dist.is_initialized() and not _has_inherited_group
    if not has_group or dist.get_world_size() == 1 or dist.get_backend() in _WITHOUT_STORE:
        yield {}
        return
    store = dist.distributed_c10d._get_default_store()
    name = "mimo_loader/" + digest(subject, dist.get_world_size(), os.environ.get("TORCHELASTIC_RESTART_COUNT"))
    # Each opening looks anew. The store counts them, since it may outlive the processes.
    name += f"/{store.add(f'{name}/rank {dist.get_rank()}', 1)}"
    if store.add(f"{name}/ranks", 1) > 1:
        yield _wait_for(store, name, timeout)
        return
    answers: dict[str, Any] = {}
    try:
        yield answers
    finally:  # also after an error, which may be this rank's alone
        data = zlib.compress(json.dumps(answers).encode(), 1)
        starts = range(0, len(data), _PIECE)
        for number, start in enumerate(starts):
            store.set(f"{name}/{number}", data[start : start + _PIECE])  # type: ignore[arg-type]
        store.set(f"{name}/pieces", str(len(starts)))


def _wait_for(store: Any, name: str, timeout: float) -> dict[str, Any]:
    began = time.monotonic()
    while not store.check([f"{name}/pieces"]):  # its own `wait` would hold the connection, which other threads use
        if (waited := time.monotonic() - began) > timeout:
            logger.warning(
                "Another rank has not listed a dataset's files in %g s (WorkerConfig's timeout), so this one does.",
                timeout,
            )
            return {}
        time.sleep(min(0.005 + waited / 8, 1))
    pieces = (store.get(f"{name}/{number}") for number in range(int(store.get(f"{name}/pieces"))))
    return json.loads(zlib.decompress(b"".join(pieces)))
