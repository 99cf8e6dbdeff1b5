"""Your own Megatron loop at <2,3>, with Megatron's DDP.

Run: torchrun --nproc-per-node 5 examples/megatron_loop.py DATA QWEN_PROCESSOR
"""

import contextlib
import datetime
import functools
import os
import sys

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.hyper_comm_grid import HyperCommGrid
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.mimo import MimoModelConfig
from megatron.core.models.mimo.submodules.vision import VisionModalitySubmodules
from megatron.core.pipeline_parallel.schedules import forward_backward_pipelining_without_interleaving
from megatron.core.process_groups_config import MultiModuleProcessGroupCollection, ProcessGroupCollection
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import ModuleSpec, TransformerConfig
from transformers import AutoProcessor

from mimo_bridge import CanonicalMimoModel, CanonicalPipelineCommunicator, cpu_mode
from mimo_loader import DatasetConfig, Layout, LoaderConfig, MimoLoader

TIMEOUT = datetime.timedelta(minutes=30)  # past the loader's, so that its error, which names the row, comes first


class Encoder(torch.nn.Linear):
    """Stands for a vision tower: one embedding for each 2x2 patches."""

    def forward(self, hidden_states, grid_thw):
        return super().forward(hidden_states.view(-1, self.in_features))


def forward_step(batches, model):
    def loss(losses):
        total, tokens = (losses * loss_mask).sum(), loss_mask.sum()
        return total, tokens.int(), torch.stack([total.detach(), tokens])

    output, loss_mask = model(**next(batches))
    return output, loss


def main(path, processor_name, device):
    dims = ["tp", "cp", "dp", "pp"]
    grids = {"images": HyperCommGrid([1, 1, 2, 1], dims, 0), "language": HyperCommGrid([1, 1, 3, 1], dims, 2)}
    made = {name: {dim: grid.create_pg(dim, timeout=TIMEOUT) for dim in dims} for name, grid in grids.items()}
    config = LoaderConfig(
        dataset=DatasetConfig(path=path),
        processor=processor_name,
        micro_batch_size=6,
        global_batch_size=12,
        device=device,
    )
    loader = MimoLoader(config, Layout.from_grids(grids))
    module, own = loader.role.module, made[loader.role.module]
    groups = ProcessGroupCollection(**own, dp_cp=own["dp"], ep=own["tp"], expt_dp=own["dp"], embd=None, pos_embd=None)

    processor = AutoProcessor.from_pretrained(processor_name)
    sizes = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "pipeline_dtype": torch.float32}
    transformer = TransformerConfig(
        **sizes, use_cpu_initialization=True, batch_p2p_sync=False, calculate_per_token_loss=True
    )
    transformer.variable_seq_lengths = True
    language = {"config": transformer, "transformer_layer_spec": get_gpt_layer_local_spec(), "pg_collection": groups}
    language |= {"vocab_size": len(processor.tokenizer), "max_sequence_length": 2048, "position_embedding_type": "rope"}
    encoder = ModuleSpec(Encoder, {"in_features": 24 * processor.image_processor.patch_size**2, "out_features": 32})
    specs = MimoModelConfig(
        ModuleSpec(GPTModel, language),
        {"images": ModuleSpec(VisionModalitySubmodules, submodules={"encoders": {"qwen_visual": encoder}})},
        special_token_ids={"images": processor.image_token_id},
        module_to_grid_map=grids,
    )
    torch.manual_seed(0)
    model = CanonicalMimoModel(specs, own["cp"], own["tp"]).to(device)
    replica = DistributedDataParallel(transformer, DistributedDataParallelConfig(), model, pg_collection=groups)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    bridge = CanonicalPipelineCommunicator(
        grids, {"images": ["language"], "language": []}, transformer, {"s": 0, "b": 1, "h": 2}, {"images": 2}
    )
    step = functools.partial(
        forward_backward_pipelining_without_interleaving,
        forward_step_func=forward_step,
        model=replica,
        num_microbatches=2,
        seq_length=config.seq_length,
        micro_batch_size=config.micro_batch_size,
        p2p_communicator=bridge,
        pg_collection=MultiModuleProcessGroupCollection({module: groups}, module if module == "language" else None),
    )

    with loader:
        batches = loader.stream()
        for iteration in range(1, 6):
            replica.zero_grad_buffer()
            totals = sum(step(data_iterator=batches), torch.zeros(2, device=device))
            dist.all_reduce(totals)
            replica.finish_grad_sync()
            loader.check_alignment()
            for weight in model.parameters():
                weight.grad = weight.main_grad / totals[1]
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                print(f"iteration {iteration} loss {totals[0] / totals[1]:.4f}")


if __name__ == "__main__":
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])  # NCCL needs a GPU for each rank
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        model_parallel_cuda_manual_seed(0, tp_rank=0, ep_rank=0, etp_rank=0)
        parallel_state._set_global_memory_buffer()  # local attention needs it, and nothing else here sets it
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=TIMEOUT)
    with contextlib.nullcontext() if on_gpu else cpu_mode():
        main(*sys.argv[1:], "cuda" if on_gpu else "cpu")
    dist.destroy_process_group()
