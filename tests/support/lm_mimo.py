"""A `MimoModel` for Megatron-LM's loop. Its own builder is among its examples, which the wheel does not have."""

import dataclasses
import functools

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel
from megatron.core.hyper_comm_grid import HyperCommGrid
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.mimo import MimoModel, MimoModelConfig
from megatron.core.models.mimo.submodules.vision import VisionModalitySubmodules
from megatron.core.process_groups_config import MultiModuleProcessGroupCollection, ProcessGroupCollection
from megatron.core.transformer import MegatronModule, ModuleSpec
from megatron.training.models import MimoBuildConfig
from transformers import AutoProcessor

from mimo_bridge import CanonicalPipelineCommunicator
from support import lm_runs
from tiny_bridge.weights import seed_by_name

DIMS = ["tp", "cp", "dp", "pp"]


class Tower(MegatronModule):
    """The example's, under the same names, so that it starts from the same weights."""

    def __init__(self, config, patch_size, tp_group):
        super().__init__(config)
        self.tp_group = tp_group
        self.tower = torch.nn.Linear(24 * patch_size**2, config.hidden_size)

    def forward(self, hidden_states, grid_thw):
        return self.tower(hidden_states.view(-1, self.tower.in_features))


@dataclasses.dataclass(kw_only=True)
class BuildConfig(MimoBuildConfig):
    def get_builder_cls(self):
        return Builder


class Builder:
    grids = processor = None

    def __init__(self, model_config):
        self.config = model_config.transformer

    def build_distributed_models(self, pg_collection, ddp_config, **_):
        ((name, groups),) = pg_collection.items()
        language = {
            "config": self.config,
            "transformer_layer_spec": get_gpt_layer_local_spec(),
            "pg_collection": groups,
        }
        language |= {"vocab_size": -(-len(self.processor.tokenizer) // 128) * 128, "max_sequence_length": 512}
        patch_size = self.processor.image_processor.patch_size
        tower = ModuleSpec(Tower, {"config": self.config, "patch_size": patch_size, "tp_group": groups.tp})
        images = ModuleSpec(VisionModalitySubmodules, {"pg_collection": groups}, {"encoders": {"qwen_visual": tower}})
        specs = MimoModelConfig(
            ModuleSpec(GPTModel, {**language, "position_embedding_type": "rope"}),
            {"images": images},
            special_token_ids={"images": self.processor.image_token_id},
            module_to_grid_map=self.grids,
        )
        model = MimoModel(specs, groups.cp, groups.tp, groups.tp)
        model.pg_collection = groups
        wrap = functools.partial(DistributedDataParallel, self.config, ddp_config, pg_collection=groups)
        if name == "language":
            model.language_model = wrap(seed_by_name(model.language_model, 0.05, model.language_model))
        else:
            own = model.modality_submodules["images"]
            seed_by_name(own.encoders["qwen_visual"], 0.05)
            own.config = self.config
            model.modality_submodules["images"] = wrap(own)
        return [model]


def forward_step(data_iterator, model):
    def loss(losses):
        total, tokens = (losses * loss_mask).sum(), loss_mask.sum()
        return total, tokens, {"lm loss": torch.stack([total.detach(), tokens])}

    output, loss_mask = model(**next(data_iterator))
    return output, loss


def split(setup, images, language, micro_batch_size=6, communicator=CanonicalPipelineCommunicator):
    """Turn a job into one with these DP sizes."""
    grids = {
        "images": HyperCommGrid([1, 1, images, 1], DIMS, 0),
        "language": HyperCommGrid([1, 1, language, 1], DIMS, images),
    }
    made = {name: {dim: grid.create_pg(dim) for dim in DIMS} for name, grid in grids.items()}
    name = "images" if dist.get_rank() < images else "language"
    own = made[name]
    alone = dict.fromkeys(("mp", "ep", "expt_tp", "tp_ep_pp", "tp_cp"), own["tp"])
    replicas = dict.fromkeys(("dp_cp", "dp_gtp_remat", "dp_cp_gtp_remat", "expt_dp", "intra_dist_opt"), own["dp"])
    groups = ProcessGroupCollection(**own, **alone, **replicas, embd=None, pos_embd=None)
    cfg, transformer = setup.cfg, setup.cfg.model.transformer
    transformer.pipeline_dtype = torch.float32
    cfg.model = BuildConfig(transformer=transformer, seq_length=512, mimo_llm_world_size=language)
    cfg.train.micro_batch_size = cfg.validation.eval_micro_batch_size = micro_batch_size // language
    cfg.train.global_batch_size = cfg.validation.eval_global_batch_size = lm_runs.GLOBAL
    sizes = {"micro_batch_size": micro_batch_size, "global_batch_size": lm_runs.GLOBAL}
    setup.config, setup.validation = (dataclasses.replace(own, **sizes) for own in (setup.config, setup.validation))
    Builder.grids, Builder.processor = grids, AutoProcessor.from_pretrained(setup.config.processor)
    setup.model_provider, setup.forward_step = None, forward_step
    topology = {"images": ["language"], "language": []}
    setup.options = {
        "p2p_communicator": communicator(grids, topology, transformer, {"s": 0, "b": 1, "h": 2}, {"images": 2}),
        "pg_collection": MultiModuleProcessGroupCollection({name: groups}, name if name == "language" else None),
        "skip_model_parallel_init": True,
    }
