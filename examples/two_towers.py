"""A CLIP-like model with its image tower on 2 ranks and its text tower on 3, on datasets of its own.

Run: torchrun --nproc-per-node 5 examples/two_towers.py
"""

import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, default_collate

from mimo_loader import Layout, LoaderConfig, MimoLoader

SIDE, WIDTH, STEPS = 8, 32, 40
CONFIG = LoaderConfig(micro_batch_size=12)


class Pictures(Dataset):
    """One bright pixel in noise. The loader seeds the noise, so a resumed run sees the same."""

    def __len__(self):
        return SIDE * SIDE

    def __getitem__(self, number):
        return {"inputs": F.one_hot(torch.tensor(number), SIDE * SIDE) + 0.05 * torch.randn(SIDE * SIDE)}


class Captions(Dataset):
    """Two words: that pixel's row and column."""

    def __len__(self):
        return SIDE * SIDE

    def __getitem__(self, number):
        return {"inputs": torch.tensor([number // SIDE, SIDE + number % SIDE])}


def towers():
    torch.manual_seed(0)
    return {"images": nn.Linear(SIDE * SIDE, WIDTH), "language": nn.EmbeddingBag(2 * SIDE, WIDTH)}


def contrastive_loss(images, texts):
    """Row i of one tower belongs with row i of the other."""
    logits = 10 * F.normalize(images) @ F.normalize(texts).T
    return F.cross_entropy(logits, torch.arange(len(logits)))


def main():
    dist.init_process_group("gloo")
    layout = Layout.parse(["images=dp=2", "language=dp=3"])
    groups = {"images": dist.new_group([0, 1]), "language": dist.new_group([2, 3, 4])}
    source = {"images": Pictures(), "language": Captions()}  # a rank reads only its own module's

    with MimoLoader(CONFIG, layout, source=source, collate_fn=default_collate) as loader:
        module, dp_rank = loader.role.module, loader.role.dp_rank
        tower = towers()[module]
        optimizer = torch.optim.Adam(tower.parameters(), lr=0.03)
        for step, batch in enumerate(itertools.islice(loader.stream(), STEPS), 1):
            own = tower(batch["inputs"])
            # A module's ranks, in DP order, join to the whole micro-batch.
            rows = (int(module == "language"), slice(dp_rank * len(own), (dp_rank + 1) * len(own)))
            embeddings = torch.zeros(2, CONFIG.micro_batch_size, WIDTH)
            embeddings[rows] = own.detach()
            dist.all_reduce(embeddings)
            embeddings[rows] = own  # so that this rank gets the gradients of its own rows
            loss = contrastive_loss(*embeddings)
            loss.backward()
            for parameter in tower.parameters():
                dist.all_reduce(parameter.grad, group=groups[module])
            loader.check_alignment()
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                print(f"step {step}, loss {loss:.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
