"""FSDP2 with sharded towers, on a device mesh. Run: torchrun --nproc-per-node 2 examples/fsdp.py MODEL DATA"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForImageTextToText

from mimo_loader import DatasetConfig, LoaderConfig, MimoLoader

name, path = sys.argv[1:]
ranks = int(os.environ["WORLD_SIZE"])
device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (ranks,), mesh_dim_names=("dp_shard",))

model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).train()
blocks = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
for module in (*reversed(blocks), model):  # inner modules first
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
config = LoaderConfig(
    dataset=DatasetConfig(path=path),
    processor=name,
    micro_batch_size=2 * ranks,
    batch_format="transformers",
    device=device,
)

with MimoLoader(config, mesh) as loader:
    for batch in loader:
        loader.check_alignment()
        tokens = torch.tensor(batch.num_supervised_tokens, device=device)
        dist.all_reduce(tokens)
        # Weighted so that FSDP's mean over ranks is the mean over all supervised tokens.
        loss = model(**batch).loss.nan_to_num() * batch.num_supervised_tokens * ranks / tokens.clamp(min=1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach() / ranks)
        if dist.get_rank() == 0:
            print(f"{loader.consumed_samples} samples, loss {total:.4f}")
dist.destroy_process_group()
