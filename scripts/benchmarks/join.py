"""How soon a volunteer trains after `dalle-train --join`, and what admission costs a step, beside an open run.

Each run has the demo's model, an auxiliary peer and two trainers. The second joins with an empty cache while the first
is training. Step times differ by more than 3% from run to run, so the cost of admission is also clocked directly: the
CPU time that all three peers spend on passes, orders and signatures, as if none of it overlapped.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.support.report import report
from dalle_collab.launch.children import command_line
from dalle_collab.launch.local import LocalSwarm
from tests.support.presets import GRADIENTS


def measure(folder, by_invite, steps):
    def start(name, command, *flags):
        quiet = "--threads", 1, "--evaluation_interval", "none", "--cache_dir", folder / name
        return swarm.start(name, [sys.executable, "-m", "benchmarks.join", command], *quiet, *flags)

    def collab(verb, *flags):
        command = [*command_line(f"dalle-collab {verb}"), str(folder / "run"), *flags]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    with LocalSwarm(folder, []) as swarm:
        if by_invite:
            collab("init", "--config", GRADIENTS, "--cache_dir", str(folder / "organiser"))
            start("auxiliary", "dalle-aux", "--run", folder / "run").wait_for("Serving the run")
            ways_in = [("--join", invite) for invite in collab("invite", "--name", "first", "second").split()]
        else:
            address = start("auxiliary", "dalle-aux", "--config", GRADIENTS).wait_for(r"--initial_peers (\S+)\s")[1]
            ways_in = 2 * [("--config", GRADIENTS, "--initial_peers", address)]
        start("first", "dalle-train", *ways_in[0]).wait_for("step 2/")
        typed = time.time()
        second = start("second", "dalle-train", *ways_in[1])
        first_batch = float(second.wait_for(r"first batch (\S+)\n")[1]) - typed
        since = int(second.wait_for(r"step (\d+)/.*your \d+ counted")[1]) + 2
        for peer in swarm.peers:
            peer.wait_for(rf'"step": {since + steps},.*\n')
    clocks = [{tick["step"]: tick for tick in ticks(peer)} for peer in swarm.peers]
    times = [clocks[0][step]["time"] for step in range(since, since + steps + 1)]
    spent = sum(clock[since + steps]["spent"] - clock[since]["spent"] for clock in clocks)
    return {
        "run": "by invite" if by_invite else "open",
        "first_batch_s": first_batch,
        "median_step_s": statistics.median(later - earlier for earlier, later in pairwise(times)),
        "admission_ms_a_step": 1000 * spent / steps,
        "admission_share": spent / (times[-1] - times[0]),
    }


def ticks(peer):
    return [json.loads(line) for line in peer.output().splitlines() if line.startswith("{")]


def clocked_peer(command, arguments):
    """The real command, with stopwatches on the way."""
    from dalle_collab.cli.main import run_and_exit
    from dalle_collab.runtime.event_log import EventLog
    from dalle_collab.swarm.admission import standing_orders
    from dalle_collab.swarm.optimizer import SwarmOptimizer
    from dalle_collab.trust.keys import Key, Signed
    from dalle_collab.trust.passes import Gate

    spent, inside = 0.0, threading.local()

    def clocked(function):
        def timed(*arguments):
            nonlocal spent
            if getattr(inside, "one", False):
                return function(*arguments)
            inside.one, began = True, time.thread_time()
            try:
                return function(*arguments)
            finally:
                inside.one, spent = False, spent + time.thread_time() - began

        return timed

    def before(owner, name, note):
        function = getattr(owner, name)
        setattr(owner, name, lambda *arguments: note(*arguments[1:]) or function(*arguments))

    def say(line):
        sys.stdout.write(f"{line}\n")
        sys.stdout.flush()

    for owner, names in {
        Gate: "admit own_pass obey",
        Key: "sign",
        Signed: "open",
        standing_orders: "obey_file",
    }.items():
        for name in names.split():
            setattr(owner, name, clocked(getattr(owner, name)))
    first_batch = functools.cache(lambda: say(f"first batch {time.time()}"))
    before(SwarmOptimizer, "claim", lambda *_: first_batch())
    before(
        EventLog, "record", lambda o, *_: say(json.dumps({"step": o.head.step, "time": time.time(), "spent": spent}))
    )
    run_and_exit(command, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as scratch:
        invited, opened = (measure(Path(scratch, str(by_invite)), by_invite, steps) for by_invite in (True, False))
    report(
        [invited, opened],
        first_batch_s=invited["first_batch_s"],
        admission_share=invited["admission_share"],
        step_ratio=invited["median_step_s"] / opened["median_step_s"],
    )


if __name__ == "__main__":
    if sys.argv[1:2] in (["dalle-aux"], ["dalle-train"]):
        clocked_peer(sys.argv[1], sys.argv[2:])
    main()
