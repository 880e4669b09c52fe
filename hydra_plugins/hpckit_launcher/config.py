"""The keys under `hydra.launcher`."""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore


@dataclass
class HpckitLauncherConf:
    """`detach` returns once the jobs are submitted. The other keys are those of `hpckit.Executor`."""

    _target_: str = "hydra_plugins.hpckit_launcher.launcher.HpckitLauncher"
    detach: bool = False
    name: str = "${hydra.job.name}"
    max_workers: int | None = None
    retries: int = 0
    idle: Any = None
    site: str | None = None
    local: bool = False

    gpus: Any = None
    gpu_type: Any = None
    gpu_memory: Any = None
    gpu_share: Any = None
    cpus: Any = None
    memory: Any = None
    time: Any = None
    partition: Any = None
    account: Any = None
    qos: Any = None
    constraint: Any = None
    licenses: Any = None
    sbatch: Any = None

    env: dict[str, Any] = field(default_factory=dict)
    modules: Any = None
    conda: str | None = None
    container: str | None = None
    python: str | None = None


ConfigStore.instance().store(group="hydra/launcher", name="hpckit", node=HpckitLauncherConf, provider="hpckit")
