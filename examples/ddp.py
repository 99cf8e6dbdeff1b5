"""An unsplit transformers model under DDP. Run: torchrun --nproc-per-node 2 examples/ddp.py MODEL DATA"""

import datetime
import itertools
import os
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForImageTextToText

from mimo_loader import DatasetConfig, Layout, LoaderConfig, MimoLoader

name, path = sys.argv[1:]
on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])  # NCCL needs a GPU for each rank
device = "cuda" if on_gpu else "cpu"
if on_gpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
# Longer than the loader's timeout, so that its error, which names the row, comes first.
dist.init_process_group("nccl" if on_gpu else "gloo", timeout=datetime.timedelta(minutes=30))
ranks, accumulation = dist.get_world_size(), 2

model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).to(device).train()
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
config = LoaderConfig(
    dataset=DatasetConfig(path=path),
    processor=name,
    micro_batch_size=2 * ranks,
    global_batch_size=2 * ranks * accumulation,
    batch_format="transformers",
    device=device,
)

with MimoLoader(config, Layout.data_parallel(ranks)) as loader:
    epoch = iter(loader)
    while batches := list(itertools.islice(epoch, accumulation)):
        # The mean over all supervised tokens of the global batch, and not the mean of the ranks' means.
        tokens = torch.tensor(sum(batch.num_supervised_tokens for batch in batches), device=device)
        dist.all_reduce(tokens)
        total = torch.zeros((), device=device)
        for batch in batches:
            loss = model(**batch, num_items_in_batch=tokens).loss
            (loss * ranks).backward()  # DDP divides by the number of ranks
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"{loader.consumed_samples} samples, loss {total:.4f}")
dist.destroy_process_group()
