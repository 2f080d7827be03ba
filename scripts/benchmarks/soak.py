"""Memory, open files and shared memory over a long run with failed rounds and a throttled peer."""

import argparse
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.support.report import report, require
from tests.support.instrumented import TINY, InstrumentedSwarm
from tests.support.processes import family, kilobytes, last_step, until

WARM_UP_STEPS = 300
WINDOW_STEPS = 100
LEAK = 0.05


def usage(peer):
    """Over the peer and its daemon. Mapped libraries are left out, since the kernel may drop those at any time."""
    return {
        "memory_mb": kilobytes(peer, "RssAnon") / 1e3,
        "open_files": sum(process.num_fds() for process in family(peer)),
        "shared_memory_kb": kilobytes(peer, "RssShmem"),
    }


def least_usage(peers, first_step):
    """The least over a window of steps. Calls in flight hold buffers and sockets, and a leak raises the floor."""
    readings = {peer.name: [] for peer in peers}

    def read():
        with suppress(psutil.Error):
            for peer in peers:
                readings[peer.name].append(usage(peer))
        return last_step(peers[0]) >= first_step + WINDOW_STEPS

    until(lambda: last_step(peers[0]) >= first_step, peers, period=1)
    until(read, peers, period=0.13)
    return {(name, key): min(row[key] for row in rows) for name, rows in readings.items() for key in rows[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="after warm-up")
    steps = parser.parse_args().steps
    shared = [*TINY, "--target_batch_size", 8, "--overlap", True, "--total_steps", 10**5, "--learning_rate", 0.002]
    with (
        tempfile.TemporaryDirectory() as folder,
        InstrumentedSwarm(Path(folder), shared, forked=False, pace=0.12, failed_round_period=25) as swarm,
    ):
        auxiliary = swarm.start_auxiliary("--save_checkpoint_step_interval", 100)
        common = ["--per_device_train_batch_size", 4, "--backup_every_steps", 100]
        swarm.start_trainer("trainer", *common)
        swarm.start_trainer("client", *common, "--client_mode")
        swarm.start_trainer("throttled", *common, "--max_upload_mbps", 1.5)
        before = least_usage(swarm.peers, WARM_UP_STEPS - WINDOW_STEPS)
        after = least_usage(swarm.peers, WARM_UP_STEPS + steps - WINDOW_STEPS)
        failed_rounds = auxiliary.output().count("will be done again")
    rows = [
        {
            "peer": name,
            "of": key,
            "before": value,
            "after": after[name, key],
            "growth": (after[name, key] - value) / max(value, 1),
        }
        for (name, key), value in before.items()
    ]
    growth = {f"{key}_growth": max(row["growth"] for row in rows if row["of"] == key) for _, key in before}
    report(rows, **growth, failed_rounds=failed_rounds)
    require(rounds_failed=failed_rounds > 0, nothing_leaks=max(growth.values()) < LEAK)


if __name__ == "__main__":
    main()
