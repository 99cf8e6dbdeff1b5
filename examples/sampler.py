"""The sampler alone, in a torch DataLoader. Run: python examples/sampler.py"""

from torch.utils.data import DataLoader

from mimo_loader import CanonicalGroupBatchSampler

dataset = range(100)  # any map-style dataset
for module, dp_size in (("images", 2), ("language", 3)):
    shares = []
    for dp_rank in range(dp_size):  # in a job, each rank makes only its own
        sampler = CanonicalGroupBatchSampler(
            len(dataset), micro_batch_size=12, module_dp_sizes=(2, 3), dp_size=dp_size, dp_rank=dp_rank
        )
        shares.append(next(iter(DataLoader(dataset, batch_sampler=sampler))).tolist())
    print(module, *shares)
