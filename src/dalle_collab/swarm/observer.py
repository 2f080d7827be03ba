"""Reading the swarm's records without taking part, and without a model."""

import asyncio
import time
from collections import Counter
from contextlib import ExitStack
from typing import Self

from dalle_collab.config.peer import PeerSettings
from dalle_collab.config.run import RunSettings
from dalle_collab.records import Evaluation, Metrics, Notice, Snapshot, Status
from dalle_collab.swarm.branches import agreed_head
from dalle_collab.swarm.joining import join
from dalle_collab.swarm.roster import latest_notice, plausible

_SEARCH_SECONDS = 1.5


class Observer:
    def __init__(self, settings: PeerSettings, experiment_prefix: str) -> None:
        self._settings, self._experiment_prefix = settings, experiment_prefix
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        own = RunSettings(experiment_prefix=self._experiment_prefix)
        membership = self._cleanup.enter_context(join(self._settings, "monitor", own))
        self._node = membership.node
        self._board = self._node.board(membership.run.experiment_prefix)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def snapshot(self) -> Snapshot:
        return self._node.run(self._read())

    async def _read(self) -> Snapshot:
        board = self._board
        # A frozen node must not hold the reading up; what the others sent has already arrived.
        await asyncio.wait(
            [asyncio.create_task(board.search(Status, Metrics, Notice, Evaluation))], timeout=_SEARCH_SECONDS
        )
        notice, entries = latest_notice(board, self._node.gate), board.read(Status)
        fingerprints = Counter(entry.record.fingerprint for entry in entries.values())
        fingerprint = notice.fingerprint if notice else max(fingerprints, key=fingerprints.__getitem__, default="")
        statuses = plausible(entries, fingerprint, notice.settings.optimizer.total_steps if notice else 10**9)
        return Snapshot(
            time=time.time(),
            head=agreed_head(statuses),
            notice=notice,
            statuses=statuses,
            metrics={author: entry.record for author, entry in board.read(Metrics).items()},
            evaluations={
                author: entry.record
                for author, entry in board.read(Evaluation).items()
                if author.role == "auxiliary" or (notice and author.name == notice.settings.evaluator)
            },
        )
