"""Run settings: what must be equal on all peers. They are data only, never code or import paths."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from dalle_collab.config.base import Settings
from dalle_collab.config.model import ModelSettings

DEMO_DATA = "demo"
TOKENIZER_OF_DATA, TOKENIZER_OF_2021 = "data", "google-t5/t5-small"
MAX_STEPS, MAX_SAMPLES = 10**9, 10**15

WireBits = Annotated[Literal[1, 2, 4, 8, 32], BeforeValidator(lambda bits: int(str(bits)))]


class InputSettings(Settings):
    """Where the run's inputs are. Peers may differ here, as long as the content is the same."""

    data: str | None = None
    """Prepared shards: a folder, an http(s)://, hf:// or s3:// address, or "demo" for the built-in pictures."""
    tokenizer_path: str = TOKENIZER_OF_2021
    """A transformers tokenizer, by Hub id or folder, or "data" for the one that `prepare` fitted, if it did."""
    codec: str | None = None
    """The codec of data in the 2021 layout. Prepared shards carry their own."""
    initial_weights: str | None = None
    """A checkpoint folder or Hub id whose weights the run starts from."""


class OptimizerSettings(Settings):
    optim: Literal["lamb", "muon"] = "lamb"
    """The 2021 run's 8-bit LAMB on the CPU, or Muon with AdamW on each trainer's device."""
    local_batch_size: int = Field(64, ge=1, le=2**24)
    """Samples in each of a trainer's Muon steps."""
    learning_rate: float = Field(0.0025, gt=0)
    """The learning rate at the end of warm-up."""
    adam_lr_scale: float = Field(0.5, gt=0)
    """With Muon, the share of the learning rate at which AdamW steps the embedding and the vectors."""
    muon_momentum: float = Field(0.9, ge=0, lt=1)
    """Decay of Muon's mean gradient."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """Decay of LAMB's or AdamW's first moment."""
    adam_beta2: float = Field(0.96, ge=0, lt=1)
    """Decay of LAMB's or AdamW's second moment."""
    adam_epsilon: float = Field(1e-6, gt=0)
    """Added to the root of the second moment."""
    weight_decay: float = Field(0.045, ge=0)
    """Decay of matrices. Biases, norm gains and layer scales get none."""
    max_grad_norm: float = Field(4.0, gt=0)
    """A step's gradient is clipped to this norm."""
    clamp_value: float = Field(10_000.0, gt=0)
    """The most that a tensor's norm counts for in its trust ratio."""
    warmup_steps: int = Field(3125, ge=0)
    """Steps of linear warm-up."""
    total_steps: int = Field(31_250, ge=1, le=MAX_STEPS)
    """The run ends at this step, when the learning rate has decayed to zero."""
    warmup_samples: int = Field(0, ge=0)
    """Samples of linear warm-up."""
    total_samples: int | None = Field(None, ge=1, le=MAX_SAMPLES)
    """The run ends after this many samples. Then total_steps and warmup_steps count only if they are set too."""
    cooldown: float | None = Field(None, gt=0, le=1)
    """The last share of the run, in which the rate falls to zero. By default it falls from the end of warm-up."""

    @model_validator(mode="before")
    @classmethod
    def _count_in_samples(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("total_samples") is not None:
            return {"total_steps": MAX_STEPS, "warmup_steps": 0} | values
        return values

    def is_finished(self, step: int, samples: int) -> bool:
        """Whether the run ends at `step`, with `samples` trained on."""
        return self.progress(step, samples) >= 1

    def progress(self, step: int, samples: int) -> float:
        """The share of the run that is done, by whichever limit is nearer."""
        return min(1, max(step / self.total_steps, samples / self.total_samples if self.total_samples else 0))

    def last_step(self, step: int, samples: int) -> int | None:
        """Where samples end the run, it is an estimate, and there is none before the first step."""
        if self.total_samples and samples:
            return min(self.total_steps, step + max(0, -(-(self.total_samples - samples) * step // samples)))
        return self.total_steps if self.total_steps < MAX_STEPS else None

    def learning_rate_at(self, step: int, samples: int = 0) -> float:
        """The rate of the update that leads to `step`, counted from 1, when `samples` came before that update."""
        rate = self._ramp(step, self.warmup_steps, self.total_steps - step + 1, self.total_steps)
        total = self.total_samples or MAX_SAMPLES
        if self.total_samples or samples < self.warmup_samples:
            rate = min(rate, self._ramp(samples + self.local_batch_size, self.warmup_samples, total - samples, total))
        return rate

    def _ramp(self, reached: int, warmup: int, left: int, total: int) -> float:
        if reached <= warmup:
            return self.learning_rate * reached / warmup
        falling = max(1, total - warmup if self.cooldown is None else min(total - warmup, self.cooldown * total))
        return self.learning_rate * min(max(0, left), falling) / falling


class AveragingSettings(Settings):
    target_batch_size: int = Field(4096, ge=1, le=2**24)
    """Samples that the swarm gathers for each step. With local steps, the least for one turn of all the fragments."""
    fragments: int = Field(1, ge=1, le=64)
    """With local steps, the parts of the model that take turns on the wire."""
    wire_bits: WireBits = 4
    """Bits a value on the wire. 32 is uncompressed. Local steps use up to 8 where the links have time for them."""
    overlap: bool = False
    """Keep computing while gradients travel. They are then one step late, which has cost more than the time saved."""
    reducers: Literal["reachable", "auxiliary"] = "reachable"
    """Who may reduce: any fast, reachable peer, or only the organiser's auxiliary peers."""
    aggregation: Literal["robust", "mean"] = "robust"
    """Whether reducers leave out contributions that are far from the others."""
    matchmaking_time: float = Field(15.0, gt=0, le=600)
    """Seconds that a forming round waits for missing peers."""
    allreduce_timeout: float = Field(20.0, gt=0, le=3600)
    """Seconds of silence after which a peer is given up on within a round."""
    averaging_timeout: float | None = Field(None, gt=0)
    """Seconds that a whole round may take. By default this follows from the model's size and the measured bandwidth."""
    heartbeat_period: float = Field(3.0, ge=0.05, le=60)
    """Seconds between a peer's progress records."""


class RunSettings(Settings):
    experiment_prefix: str = Field("dalle", pattern=r"^[\w.-]{1,64}$")
    """The run's name, which keeps its records apart from other runs' in the DHT."""
    evaluator: str | None = Field(None, max_length=64)
    """The name of a trainer that evaluates the model, in place of the auxiliary peers."""
    model: ModelSettings = ModelSettings()
    inputs: InputSettings = InputSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    averaging: AveragingSettings = AveragingSettings()

    @property
    def takes_local_steps(self) -> bool:
        """Whether the swarm averages the changes that each trainer's own optimizer made, and not gradients."""
        return self.optimizer.optim == "muon"

    @property
    def planned_samples(self) -> int:
        optimizer = self.optimizer
        return min(optimizer.total_samples or MAX_SAMPLES, optimizer.total_steps * self.averaging.target_batch_size)

    @model_validator(mode="after")
    def _check_timeouts(self) -> Self:
        if self.averaging.allreduce_timeout <= self.averaging.heartbeat_period:
            raise ValueError("allreduce_timeout must be longer than heartbeat_period")
        return self
