"""A trainer's peer settings."""

from typing import Annotated

from pydantic import Field

from dalle_collab.config.peer import Precision, ReplicaSettings


class TrainerSettings(ReplicaSettings):
    device: str = "auto"
    """cpu, cuda or cuda:N. By default, all the GPUs if there are any."""
    precision: Precision = "auto"
    """By default bf16 where it is native, fp16 on older cards, else fp32."""
    per_device_train_batch_size: int | None = Field(None, ge=1, le=2**16)
    """Samples in a micro-batch. By default this is measured, or in a lone run follows from the model."""
    gradient_accumulation_steps: int = Field(1, ge=1, le=2**16)
    """Micro-batches between two looks at the swarm."""
    kept_layers: int | None = Field(None, ge=0)
    """Layers whose activations are kept; the rest are recomputed. By default, as many as fit."""
    dataloader_num_workers: int = Field(2, ge=1, le=64)
    """Shards that are fetched and decoded at once, ahead of training."""
    backup_every_steps: int = Field(20, ge=1)
    """Steps between the backups from which this peer resumes."""
    time_limit: float | None = Field(None, gt=0)
    """Minutes after which to finish the round and leave."""
    smoke: bool = False
    """Rehearse alone: a few small steps and one evaluation, of which nothing is kept."""
    num_workers: int | None = Field(None, ge=1, le=1024)
    """Ranks, which train as one peer. By default one for each GPU of this machine, or of the Ray cluster."""
    ray_address: str | None = None
    """Train on this Ray cluster. "local" starts one."""
    resources_per_worker: tuple[Annotated[str, Field(pattern=r"^[^=]+=\d+(\.\d+)?$")], ...] = ()
    """What Ray reserves for each rank, such as CPU=4 GPU=1. By default a GPU, if the cluster has any, and a CPU."""
