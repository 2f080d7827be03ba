"""Several made-up peers in one process, each with its own daemon. A line of JSON on stdin starts or ends one."""

import json
import logging
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import torch

from dalle_collab.swarm.net.channel import Channel
from dalle_collab.util.waiting import wait_out
from tests.support.synthetic import SyntheticPeer


def count_bulk():
    """The bytes of contributions, updates and states that this process has sent and received."""
    counts, send, receive = Counter(), Channel.send_bulk, Channel.receive_bulk

    async def send_bulk(self, data):
        await send(self, data)
        counts["sent"] += len(data)

    async def receive_bulk(self, size):
        data = await receive(self, size)
        counts["received"] += size
        return data

    Channel.send_bulk, Channel.receive_bulk = send_bulk, receive_bulk
    return counts


def main(folder):
    torch.set_num_threads(1)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("dalle_collab").setLevel("INFO")
    peers, bulk = {}, count_bulk()

    def say(**facts):
        sys.stdout.write(f"{json.dumps(facts)}\n")
        sys.stdout.flush()

    def start(name, options):
        peer = SyntheticPeer(Path(folder, name), **options)
        peer.on_outcome = lambda it: say(step=it.head.step, name=name, trainers=it.trainers, time=time.time(), **bulk)
        peers[name] = wait_out(peer.start)
        say(address=peer.address, name=name)

    for line in sys.stdin:
        match json.loads(line):
            case ["start", name, options]:
                threading.Thread(target=start, args=(name, options), daemon=True).start()
            case ["kill", name]:
                (peer := peers.pop(name)).signal(signal.SIGKILL)
                threading.Thread(target=peer.stop, daemon=True).start()
            case ["pause"]:
                for peer in list(peers.values()):
                    peer.optimizer.pause(True)
            case ["states"]:
                say(states={name: peer.replica.head.digest for name, peer in list(peers.items())})
    for peer in list(peers.values()):
        peer.signal(signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
