"""The training script of train.yaml. It does not import hpckit, and runs under torchrun too."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import zarr
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

BATCH = 32
SAVE_EVERY = 20
#: The exit code with which it asks for another slice. Any but 0 does.
SAVED = 75
WHOLE = StateDictOptions(full_state_dict=True)


def read_own_shards(store: str) -> torch.Tensor:
    """A shard is one file, so no two ranks open the same."""
    (pairs,) = zarr.open_group(store, mode="r").array_values()
    length = (pairs.shards or pairs.chunks)[0]
    starts = range(0, pairs.shape[0], length)[dist.get_rank() :: dist.get_world_size()]
    if not starts:
        sys.exit(f"{store} has fewer shards than there are ranks")
    return torch.from_numpy(np.concatenate([pairs[start : start + length] for start in starts]))


def build_model(device: torch.device, is_sharded: bool) -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 5, padding=2), nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 1, 3, padding=1)]
    model = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2]).to(device)
    if not is_sharded:
        # Otherwise DDP reorders its gradients after the first step, and a restart would round their sums differently.
        # PyTorch warns that it finds no unused parameter.
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


def save(state: Any, path: Path) -> None:
    """It gets its name last, so a kill leaves the one before it whole."""
    if dist.get_rank() == 0:
        with path.with_suffix(".partial").open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        path.with_suffix(".partial").replace(path)


def report(**metrics: float) -> None:
    if dist.get_rank() == 0 and "HPCKIT_METRICS_FILE" in os.environ:
        with open(os.environ["HPCKIT_METRICS_FILE"], "a") as file:
            print(json.dumps({"time": time.time(), **metrics}), file=file)


def train(options: argparse.Namespace, device: torch.device, warnings: list[int]) -> int:
    pairs = read_own_shards(options.data).to(device)
    model = build_model(device, options.sharded == "true")
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    checkpoint, done = options.checkpoint / "state.pt", 0
    if checkpoint.exists():
        done, weights, moments = torch.load(checkpoint, map_location="cpu")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=WHOLE)
    print(f"{len(pairs)} samples, from step {done}")

    for step in range(done + 1, options.iterations + 1):
        # The batch follows from the step, so that a restart sees the same samples.
        batch = pairs[np.random.default_rng([step, dist.get_rank()]).integers(len(pairs), size=BATCH)]
        logits = model(batch[:, :1])
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        # The warning reaches the ranks at different moments, and they must all stop at the same step.
        accuracy = ((logits > 0) == (batch[:, 1:] > 0.5)).float().mean()
        means = torch.tensor([loss.item(), accuracy.item(), len(warnings)], device=device) / dist.get_world_size()
        dist.all_reduce(means)
        report(step=step, loss=means[0].item(), accuracy=means[1].item())
        must_stop = bool(means[2]) and step < options.iterations
        if must_stop or step % SAVE_EVERY == 0:
            save((step, *get_state_dict(model, optimizer, options=WHOLE)), checkpoint)
        if must_stop:
            return SAVED
    save(get_state_dict(model, optimizer, options=WHOLE)[0], options.out)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", required=True)
    parser.add_argument("--iterations", type=int, required=True)
    parser.add_argument("--sharded", choices=["true", "false"], default="false")
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()

    warnings: list[int] = []
    signal.signal(signal.SIGUSR1, lambda number, _: warnings.append(number))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    code = train(options, device, warnings)
    dist.destroy_process_group()
    return code


if __name__ == "__main__":
    sys.exit(main())
