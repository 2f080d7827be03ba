"""Waiting on real processes."""

import sysconfig
import time
from pathlib import Path

import psutil


def script(name):
    return str(Path(sysconfig.get_path("scripts")) / name)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_gone(processes):
    assert processes
    until(lambda: all(map(is_gone, processes)), 60)
