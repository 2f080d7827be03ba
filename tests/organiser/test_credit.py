"""Real processes, of which each kind is killed once."""

import json
import os
import re
import signal

from dalle_collab.checkpoint import Checkpoint
from dalle_collab.launch.children import command_line
from dalle_collab.monitor.history import History
from tests.monitor.records import logged
from tests.support.processes import last_step, steps_of
from tests.support.runs import until
from tests.support.steering import NAME, SteeredRun

TABLES = "contributors*.table.json"


def test_all_four_places_show_the_same_totals_after_kills_a_fork_and_a_rollback(tmp_path, hub, monkeypatch):
    def watch():
        flags = "--port", "none", "--refresh_period", 0.3, "--wandb_project", "credit"
        return run.start("monitor", command_line("dalle-monitor"), "--join", eyes, *flags)

    def volunteer(name):
        return run.volunteer(name, "--credit", name.title())

    def go_on(*peers, steps=2):
        goal = max(map(last_step, peers)) + steps
        run.until(lambda: min(map(last_step, peers)) >= goal, *peers)

    def send(number, *peers):
        for peer in peers:
            os.killpg(peer.process.pid, number)

    monkeypatch.setenv("WANDB_MODE", "offline")
    with SteeredRun(tmp_path, hub, "--total_steps", 10**6, "--target_batch_size", 16, "--learning_rate", 0.002) as run:
        eyes = run.authority.invite("eyes", "monitor").encode()
        run.serve("--save_checkpoint_step_interval", 2, "--keep_checkpoints", 1000)
        ada, bo = volunteer("ada"), volunteer("bo")
        run.auxiliary.wait_for("Serving the run")  # which a trainer waits for, but a monitor does not
        monitor = watch()
        run.until_counted(ada, bo)
        monitor.wait_for(r"step 2 ")
        send(signal.SIGKILL, monitor, bo, run.auxiliary)
        go_on(ada)
        run.serve("--save_checkpoint_step_interval", 2, "--keep_checkpoints", 1000)
        bo = volunteer("bo")
        run.until_counted(ada, bo)
        go_on(ada, bo, run.auxiliary)

        send(signal.SIGSTOP, bo, run.auxiliary)
        go_on(ada)
        send(signal.SIGSTOP, ada)
        send(signal.SIGCONT, bo, run.auxiliary)
        go_on(bo, run.auxiliary, steps=6)
        send(signal.SIGCONT, ada)
        run.until_counted(ada, bo)
        assert {step["digest"] for step in steps_of(ada)} - {step["digest"] for step in steps_of(run.auxiliary)}

        monitor, back_to = watch(), Checkpoint.open(run.root).step
        go_on(run.auxiliary)
        run.order("rollback", "--step", back_to)
        run.until(lambda: Checkpoint.open(run.root).generation == 1, run.auxiliary)
        run.until_counted(ada, bo)
        run.order("finish")
        last = run.ends_alike(ada, bo)
        until(lambda: "The run has finished" in monitor.output())
        until(lambda: any(monitor.folder.rglob(TABLES)))  # a monitor that is stopped does not wait for wandb to start
        monitor.process.terminate()
        monitor.process.wait(30)

    agreed = {name: samples for _, name, samples, _ in last.extra["progress"]["credit"]}
    assert agreed.keys() == {"ada", "bo"} and sum(agreed.values()) > last.samples
    terminals = {peer.name: re.search(r"You contributed ([\d,]+)", peer.output())[1] for peer in (ada, bo)}
    card = re.findall(r"` (\w+) ` \(([\d,]+) samples\)", hub.repos["model", NAME].files["README.md"].decode())
    for shown in (terminals.items(), card):
        assert {name.lower(): int(total.replace(",", "")) for name, total in shown} == agreed
    assert {one.name: one.samples for one in History(monitor.folder).leaderboard()} == agreed
    table = max(monitor.folder.rglob(TABLES), key=lambda file: file.stat().st_mtime)
    assert {name: samples for name, samples, _ in json.loads(table.read_text())["data"]} == agreed
    assert {row["generation"] for row in logged(monitor.folder)} == {0, 1}
