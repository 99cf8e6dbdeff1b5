"""A network that holds only loopback. Ray and S3 clients probe cloud metadata addresses, so they run in one."""

import fcntl
import os
import secrets
import socket
import struct
import subprocess
import sys


def available():
    try:
        return subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def inside():
    return os.environ.get("MIMO_LOADER_ISOLATED") == os.readlink("/proc/self/ns/net")


def command(*arguments):
    """The command that runs Python with these arguments inside a new namespace."""
    return ["unshare", "-rn", sys.executable, __file__, *map(str, arguments)]


def enter():
    """Start the running script again inside a namespace, unless it is in one."""
    if not inside():
        if not available():
            sys.exit("Skipped: this needs a loopback-only network namespace (unshare -rn).")
        os.execvp("unshare", command(*sys.argv))


if __name__ == "__main__":
    set_flags, up_and_running = 0x8914, 0x41
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up_and_running))
    marks = {"MIMO_LOADER_ISOLATED": os.readlink("/proc/self/ns/net"), "HF_HUB_OFFLINE": "1"}
    ray = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | marks | ray)
