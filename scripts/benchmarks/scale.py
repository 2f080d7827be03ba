"""What a round costs a volunteer and the organiser as the swarm grows. Needs root.

The peers are real, each with its own daemon, several to a process and host. Their model and computing are made up.
"""

import argparse
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.support.report import report, require
from dalle_collab.launch.children import spawn, stop
from dalle_collab.organiser import cost_model
from dalle_collab.replica.layout import Layout
from dalle_collab.swarm.averaging.wire import Wire
from tests.support.network import Network
from tests.support.processes import until

SHAPES = [(256, 128), (100,)]
DELAY_SECONDS, ROUND_SECONDS, HEARTBEAT_SECONDS = 0.01, 16, 3
ARRIVAL_SECONDS = 0.6
CLIENT_HOSTS, SERVER_HOSTS = 3, 4  # reachable peers do most of the work, and would queue for one interpreter


class Crowd:
    """One process on a host of its own."""

    def __init__(self, folder, host):
        folder.mkdir(parents=True)
        self.host, self._log = host, folder / "log.txt"
        command = [*host.enter, sys.executable, "-m", "benchmarks.support.crowd", folder]
        with self._log.open("w") as log:
            self.process = spawn(command, stdin=subprocess.PIPE, stdout=log, stderr=log, text=True, bufsize=1)
        self.names = []

    def tell(self, *order):
        print(json.dumps(order), file=self.process.stdin, flush=True)

    def said(self, key):
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1] if line.startswith(f'{{"{key}"')]

    def traffic(self):
        """All the bytes on its cable so far, and those of them that were contributions, updates and states."""
        last = (self.said("step") or [{}])[-1]
        return self.host.bytes_sent() + self.host.bytes_received(), last.get("sent", 0) + last.get("received", 0)

    def close(self):
        self.process.stdin.close()
        self.process.wait(30)


class Swarm:
    def __init__(self, folder, network, cleanup, peers):
        hosts = (network.host(delay=DELAY_SECONDS) for _ in range(1 + SERVER_HOSTS + CLIENT_HOSTS))
        self.crowds = [Crowd(folder / str(number), host) for number, host in enumerate(hosts)]
        cleanup.callback(stop, [crowd.process for crowd in self.crowds], 1)
        for crowd in self.crowds:
            cleanup.callback(crowd.close)
        self.auxiliary, self.servers, self.clients = (
            self.crowds[0],
            self.crowds[1:-CLIENT_HOSTS],
            self.crowds[-CLIENT_HOSTS:],
        )
        self._names, self._address = map(str, itertools.count()), None
        self._run = {"target_batch_size": 4 * peers, "overlap": True, "heartbeat_period": HEARTBEAT_SECONDS}
        self._run |= {"matchmaking_time": 15, "allreduce_timeout": 20}  # as `paper` has them
        self.add(self.auxiliary, role="auxiliary")
        until(lambda: self.auxiliary.said("address"), [], 120)
        self._address = self.auxiliary.said("address")[0]["address"]

    def add(self, crowd, **options):
        crowd.names.append(name := next(self._names))
        options |= {"shapes": SHAPES, "run": self._run, "batch": 1, "seconds": ROUND_SECONDS / 4, "authorize": False}
        options |= {"initial_peers": [self._address] if self._address else []}
        listening = {"host_maddrs": [f"/ip4/{crowd.host.address}/tcp/{20_000 + int(name)}"]}
        crowd.tell("start", name, options | ({"client_mode": True} if crowd in self.clients else listening))

    def next_step(self):
        taken = len(self.auxiliary.said("step"))
        until(lambda: len(self.auxiliary.said("step")) > taken, [], 300)
        return self.auxiliary.said("step")[-1]

    def are_identical(self):
        """A digest covers the weights and the optimizer's state."""
        for crowd in self.crowds:
            crowd.tell("states")
        time.sleep(3)
        states = [digest for crowd in self.crowds for digest in crowd.said("states")[-1]["states"].values()]
        return len(states) == sum(len(crowd.names) for crowd in self.crowds) and len(set(states)) == 1


def measure(folder, peers, rounds):
    chance = random.Random(0)
    with Network() as network, ExitStack() as cleanup:
        swarm, started = Swarm(folder, network, cleanup, peers), time.monotonic()
        homes = [home for server in swarm.servers for home in (server, *swarm.clients)]
        for number in range(peers):  # as after a public post, and as fast as one machine can start them
            swarm.add(homes[number % len(homes)])
            time.sleep(ARRIVAL_SECONDS)
        while (first := swarm.next_step())["trainers"] < 0.9 * peers:
            assert time.monotonic() - started < 600, "the crowd never got in"
        joining, before = time.monotonic() - started, [crowd.traffic() for crowd in swarm.clients]
        departures, steps = chance.choices(range(rounds - 3), k=round(peers / 10)), [first]
        for number in range(rounds):
            for _ in range(departures.count(number)):
                crowd = chance.choice(homes)
                crowd.tell("kill", crowd.names.pop(0))
                swarm.add(crowd)
            steps.append(swarm.next_step())
        after = [crowd.traffic() for crowd in swarm.clients]
        for crowd in set(homes):
            crowd.tell("pause")
        identical = any(swarm.are_identical() for _ in range(40))
    control = sum((now[0] - then[0]) - (now[1] - then[1]) for then, now in zip(before, after, strict=True))
    seconds, update = (steps[-1]["time"] - first["time"]) / rounds, Wire(Layout(dict(enumerate(SHAPES))), 4).size
    return {
        "peers": peers,
        "identical": identical,
        "joining, s": joining,
        "round, s": seconds,
        "counted": sum(step["trainers"] for step in steps[1:]) / rounds / peers,
        "control": control / rounds / sum(len(crowd.names) for crowd in swarm.clients),
        "control, model": cost_model.control_bytes(peers, 1, seconds, HEARTBEAT_SECONDS),
        "egress": (steps[-1]["sent"] - first["sent"]) / rounds,
        "egress, model": cost_model.auxiliary_egress(update, peers, reachable=peers // 4),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, nargs="+", default=[16, 64, 128])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the peers' logs")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for peers in options.peers:
            rows.append(measure((options.keep or Path(folder)) / str(peers), peers, options.rounds))
            print(rows[-1], file=sys.stderr)
    identical = all(row["identical"] for row in rows)
    growth = {f"{name}_growth": rows[-1][name] / rows[0][name] for name in ("control", "egress")}
    error = max(abs(row[f"{name}, model"] / row[name] - 1) for row in rows for name in ("control", "egress"))
    report(rows, peers=rows[-1]["peers"], identical=identical, **growth, model_error=error)
    require(replicas_are_identical=identical)


if __name__ == "__main__":
    main()
