"""Child processes that do not outlive their parent."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

_PR_SET_PDEATHSIG = 1


def command_line(name: str) -> list[str]:
    """Runs one of the package's commands with this interpreter, whether or not its scripts are on PATH."""
    return [sys.executable, "-m", "dalle_collab.cli", name]


def spawn(command: Sequence[object], **options: Any) -> "subprocess.Popen[Any]":
    """On Linux the kernel ends the child when the calling thread dies, even by SIGKILL."""
    prctl, parent = ctypes.CDLL(None).prctl if sys.platform == "linux" else None, os.getpid()

    def follow_parent() -> None:
        if prctl:
            prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        if os.getppid() != parent:
            os._exit(1)

    return subprocess.Popen([str(part) for part in command], preexec_fn=follow_parent, **options)


def stop(children: Iterable["subprocess.Popen[Any]"], grace: float) -> None:
    """Ask all of them to end, and kill those that have not within `grace` seconds."""
    running, deadline = [child for child in children if child.poll() is None], time.monotonic() + grace
    for child in running:
        child.terminate()
        child.send_signal(signal.SIGCONT)
    for child in running:
        try:
            child.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
