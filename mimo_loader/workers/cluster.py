"""Joins a Ray cluster. That comes before `service` imports Ray, which reads its token as it is imported."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from ..errors import ConfigError, WorkerError

_CONNECT_TIMEOUT = 20.0
_LOCAL_CPUS = 256  # nominal: on a private node, num_workers alone decides how many run
_connected: list[str] = []


def connect(address: str, timeout: float) -> Any:
    """Join the cluster, or start a private one for "local". Returns the `ray` module."""
    joined = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if joined and _connected[-1:] not in ([], [address]):
        raise ConfigError(
            f"service={address!r}, but this process has joined {_connected[-1]!r}, and Ray allows one cluster "
            "for each process; use that address."
        )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local" and not joined:
        # Ray listens on every interface, so a token that only this process and its children know guards it.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    try:
        import ray
    except ImportError as error:
        raise ConfigError(f"service={address!r} needs Ray; install mimo-loader's extra `ray`.") from error
    if joined:
        return ray
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == "local":
        options |= {"include_dashboard": False, "num_cpus": _LOCAL_CPUS, "num_gpus": 0}
    elif address != "auto":
        _wait_for_port(address, min(timeout, _CONNECT_TIMEOUT))
    try:
        with _signal_handler_kept():
            ray.init(address, **options)
    except Exception as error:  # Ray has many kinds
        raise WorkerError(
            f"Cannot join the Ray cluster {address!r}: {error} Check the address and RAY_AUTH_TOKEN, and that "
            "this machine is one of the cluster's nodes."
        ) from None
    _check_token(ray, address)
    _connected.append(address)
    return ray


@contextlib.contextmanager
def _signal_handler_kept() -> Iterator[None]:
    """Ray makes SIGTERM exit at once, which would keep a trainer from saving on it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler not in (None, signal.SIG_DFL) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _check_token(ray: Any, address: str) -> None:
    """Our workers listen on the network as all of Ray's do, and only the cluster's token guards them."""
    guarded = os.environ.get("RAY_AUTH_MODE", "disabled").lower() != "disabled"
    one_machine = ray.get_runtime_context().gcs_address.startswith(("127.", "[::1]"))
    if not (guarded or one_machine):
        ray.shutdown()
        raise ConfigError(
            f"The Ray cluster {address!r} was joined without token authentication, so anyone who reaches it could "
            "run code in the loader's workers. Set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN on every node."
        )


def _wait_for_port(address: str, timeout: float) -> None:
    """Ray itself would keep trying for many minutes."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or "/" in host:
        raise ConfigError(f"service={address!r} is not valid; use 'local', 'auto' or the head node's HOST:PORT.")
    deadline = time.monotonic() + timeout
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout).close()
            return
        except (OSError, OverflowError) as error:
            if time.monotonic() >= deadline:
                raise WorkerError(
                    f"No Ray cluster answered at {address} within {timeout:g} s ({error}). Check the address, "
                    "and that `ray start --head` runs there."
                ) from None
        time.sleep(0.25)
