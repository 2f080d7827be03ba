"""What peers say of themselves and of the run. Each record is checked against these schemas."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import msgpack
from pydantic import BaseModel, ConfigDict, Field

from dalle_collab.config.run import RunSettings

LINEAGE_LENGTH = 8
MAX_ACCOUNTS = 2**13
MAX_CLAIMS = 64
MAX_LOSS = 1e4
MAX_PICTURE_BYTES = 256 * 1024
MEMORISING = "The model is memorising: it draws near copies of training pictures. Give it more data, or train less."

Count = Annotated[int, Field(ge=0, lt=2**53)]
Rate = Annotated[float, Field(ge=0, le=1e12)]
Loss = Annotated[float, Field(ge=0, le=MAX_LOSS)]
Share = Annotated[float, Field(ge=0, le=1)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Label = Annotated[str, Field(max_length=64)]

Role = Literal["trainer", "auxiliary", "monitor"]
Activity = Literal["syncing", "training", "serving", "paused", "leaving", "finished", "halted"]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    tag: ClassVar[str]
    """For kinds that are signed or posted: the name that they go by there, which must never change."""

    def to_bytes(self) -> bytes:
        return msgpack.packb(self.model_dump())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises ValueError for anything but a well-formed record of this kind."""
        return cls.model_validate(msgpack.unpackb(data))


class Head(Record):
    """Names one state of the model and its optimizer."""

    generation: Count
    """How many times the run has been rolled back."""
    step: Count
    samples: Count
    """Samples applied since step 0."""
    digest: Digest


class Status(Record):
    """A peer's heartbeat."""

    tag = "Status"

    role: Role
    activity: Activity
    device: Label
    fingerprint: Digest
    head: Head
    lineage: Annotated[tuple[Digest, ...], Field(max_length=LINEAGE_LENGTH)] = ()
    """The digests before `head`, latest first."""
    reachable: bool = False
    bandwidth: Rate = 0.0
    """Measured upload speed in bytes a second, or 0 before the first round."""
    pending_samples: Count = 0
    samples_per_second: Rate = 0.0
    claims: Annotated[tuple[tuple[Count, Count], ...], Field(max_length=MAX_CLAIMS)] = ()
    """The positions in the data that this peer is working on."""
    orders: Count = 0
    """The serial of the latest orders that this peer has."""
    has_diverged: bool = False
    """Whether it gets no finite gradient from this state."""

    @property
    def history(self) -> tuple[str, ...]:
        return (self.head.digest, *self.lineage)


class StepRecord(Record):
    """One step of the whole swarm, as a peer that took it tells of it."""

    generation: Count
    step: Count
    loss: Loss
    peers: Count
    samples: Count
    samples_before: Count
    samples_per_second: Rate
    round_seconds: Rate
    round_attempts: Count
    time: Rate


class Credit(NamedTuple):
    """What one person has given. Their account is their invite and their name, since many may share an invite."""

    invite: Label
    name: Label
    samples: Count
    steps: Count = 1


Ledger = Annotated[tuple[Credit, ...], Field(max_length=MAX_ACCOUNTS)]


def add_credit(*ledgers: Iterable[Credit]) -> tuple[Credit, ...]:
    """One entry an account, in a fixed order. Once there are MAX_ACCOUNTS, later ones are left out."""
    totals: dict[tuple[str, str], Credit] = {}
    for one in chain(*ledgers):
        if known := totals.get(one[:2]):
            totals[one[:2]] = one._replace(samples=known.samples + one.samples, steps=known.steps + one.steps)
        elif len(totals) < MAX_ACCOUNTS:
            totals[one[:2]] = one
    return tuple(sorted(totals.values()))


class Scores(Record):
    """A model's figures on one split. One that could not be measured is None."""

    samples: Count
    loss: Loss
    text_loss: Loss | None
    image_loss: Loss
    text_accuracy: Share | None
    image_accuracy: Share
    caption_gain: Annotated[float, Field(ge=-MAX_LOSS, le=MAX_LOSS)] | None = None
    """How much higher the image loss is under another sample's caption."""
    picture_distance: Annotated[float, Field(ge=-1e12, le=1e12)] | None = None
    """The kernel distance between drawn pictures and the split's, on DINOv2 features."""
    closeness: Share | None = None
    """How much of a drawn picture the nearest training picture has too. A copy has 1."""
    held_out_closeness: Share | None = None
    """The same for the split's own pictures, which are no copies."""

    @property
    def is_memorising(self) -> bool:
        """Drawn pictures are over a quarter of the way from new pictures to copies."""
        if self.closeness is None or self.held_out_closeness is None:
            return False
        return self.closeness - self.held_out_closeness > (1 - self.held_out_closeness) / 4


class Evaluation(Record):
    tag = "Evaluation"

    generation: Count
    step: Count
    scores: Scores
    prompts: Annotated[tuple[Annotated[str, Field(max_length=256)], ...], Field(max_length=64)] = ()
    picture: Annotated[bytes, Field(max_length=MAX_PICTURE_BYTES)] = b""
    """The prompts' pictures, as one captioned JPEG or PNG sheet."""


class Offence(Record):
    """A contributor whose work was left out of rounds, with the evidence."""

    peer: Label
    name: Label
    rounds: Count
    last_step: Count
    evidence: Annotated[str, Field(max_length=256)]
    excluded: bool


class Notice(Record):
    """What an auxiliary peer tells everyone about the run."""

    tag = "Notice"

    settings: RunSettings
    """Without the inputs' locations."""
    fingerprint: Digest
    offences: Annotated[tuple[Offence, ...], Field(max_length=256)] = ()
    halted: Annotated[str, Field(max_length=512)] | None = None
    """Why the run stopped itself, if it did."""
    orders: bytes | None = None
    """The organiser's latest signed orders."""
    keeps_checkpoints: bool = False
    checkpoint: Head | None = None
    """The latest that this peer has on disk."""


@dataclass(frozen=True)
class Author:
    """Who signed a record, as their pass says."""

    peer: str
    invite: str
    """Votes, bans and credit attach to this. In an open run it is the peer's id."""
    name: str
    role: Role
    allowance: int | None = None
    """The most samples that the invite may claim in a step, if the organiser set it."""


@dataclass(frozen=True)
class Snapshot:
    """One reading of the swarm. It holds only records whose signature, schema and pass were good."""

    time: float
    head: Head | None = None
    """The state that the swarm agrees on."""
    notice: Notice | None = None
    statuses: dict[Author, Status] = field(default_factory=dict)
    steps: tuple[StepRecord, ...] = ()
    """Those after the last that the reader has."""
    credit: tuple[Credit, ...] | None = None
    """That in the agreed state, if a peer that holds it has answered."""
    evaluations: tuple[Evaluation, ...] = ()
    """Those of the auxiliary peers and of the run's evaluator."""
    banned: tuple[str, ...] = ()
    """Invites."""
