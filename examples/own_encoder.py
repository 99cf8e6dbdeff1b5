"""Bring your own encoder: train a connector from whisper-tiny's encoder into SmolLM2. Both of those stay frozen.

Run: torchrun --nproc-per-node 3 examples/own_encoder.py FOLDER [ITERATIONS]

One rank runs the encoder, and the others SmolLM2. FOLDER has train.jsonl and validation.jsonl, with rows such as
{"audio": "0.wav", "question": "Which digit?", "answer": "seven"}. It runs on the CPU.
"""

import dataclasses
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from megatron.core.hyper_comm_grid import HyperCommGrid
from megatron.core.models.mimo import MimoModelConfig
from megatron.core.models.mimo.submodules.vision import VisionModalitySubmodules
from megatron.core.pipeline_parallel.schedules import forward_backward_pipelining_without_interleaving
from megatron.core.process_groups_config import MultiModuleProcessGroupCollection, ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, TransformerConfig

from mimo_bridge import CanonicalMimoModel, CanonicalPipelineCommunicator, cpu_mode
from mimo_loader import DatasetConfig, Layout, LoaderConfig, MimoLoader

WHISPER, SMOLLM, WIDTH = "openai/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct", 576
# Tokens that SmolLM2 has and no chat uses, so that its embedding need not grow.
TOKENS = {"audio_token": "<gh_stars>", "audio_bos_token": "<issue_start>", "audio_eos_token": "<issue_closed>"}
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}{{ '\\n' }}{% for part in turn.content %}"
    "{{ '<issue_start><gh_stars><issue_closed>' if part.type == 'audio' else part.text }}"
    "{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def make_processor():
    """Qwen2-Audio's class has the rule that the encoder below follows: a placeholder for each four frames."""
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    return transformers.Qwen2AudioProcessor(extractor, tokenizer, TEMPLATE, **TOKENS)


class AudioEncoder(torch.nn.Module):
    """Gives one row for each placeholder of the rank's share, in their order."""

    def __init__(self):
        super().__init__()
        self.whisper = transformers.WhisperModel.from_pretrained(WHISPER).encoder.requires_grad_(False)
        inner = 2 * self.whisper.config.d_model
        layers = torch.nn.LayerNorm(inner), torch.nn.Linear(inner, WIDTH), torch.nn.GELU()
        self.connector = torch.nn.Sequential(*layers, torch.nn.Linear(WIDTH, WIDTH))

    def forward(self, input_features, feature_attention_mask):
        whisper, rows = self.whisper, []
        for features, frames in zip(input_features, feature_attention_mask.sum(dim=1).tolist(), strict=True):
            # Its own forward insists on 30 s, most of which would be padding.
            hidden = F.gelu(whisper.conv2(F.gelu(whisper.conv1(features[None, :, :frames])))).transpose(1, 2)
            hidden = hidden + whisper.embed_positions.weight[: hidden.shape[1]]
            for layer in whisper.layers:
                hidden = layer(hidden, None)
            pairs = hidden.shape[1] // 2
            rows.append(whisper.layer_norm(hidden)[0, : 2 * pairs].reshape(pairs, -1))
        return self.connector(torch.cat(rows))


class LanguageModel(torch.nn.Module):
    """SmolLM2, behind the interface that `MimoModel` expects of a language model."""

    def __init__(self, config):
        super().__init__()
        self.smollm = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
        self.requires_grad_(False)

    def embedding(self, input_ids, position_ids):
        return self.smollm.model.embed_tokens(input_ids).transpose(0, 1).requires_grad_()  # also in a row of text

    def set_input_tensor(self, hidden_states):
        """There is only one pipeline stage."""

    def forward(self, decoder_input, labels, loss_mask, **_):
        hidden = self.smollm.model(inputs_embeds=decoder_input.transpose(0, 1), use_cache=False).last_hidden_state
        wanted = loss_mask.bool()
        losses = F.cross_entropy(self.smollm.lm_head(hidden[wanted]), labels[wanted], reduction="none")
        return torch.zeros_like(loss_mask).masked_scatter(wanted, losses)


def forward_step(batches, model):
    def loss(losses):
        total, tokens = (losses * loss_mask).sum(), loss_mask.sum()
        return total, tokens.int(), torch.stack([total.detach(), tokens])

    output, loss_mask = model(**next(batches))
    return output, loss


def main(folder, iterations=40):
    dims, language_dp = ["tp", "cp", "dp", "pp"], dist.get_world_size() - 1
    grids = {"audio": HyperCommGrid([1, 1, 1, 1], dims, 0), "language": HyperCommGrid([1, 1, language_dp, 1], dims, 1)}
    made = {name: {dim: grid.create_pg(dim) for dim in dims} for name, grid in grids.items()}
    processor, layout = make_processor(), Layout.from_grids(grids)
    config = LoaderConfig(dataset=DatasetConfig(path=folder), processor=processor, micro_batch_size=4 * language_dp)
    validation = dataclasses.replace(config, dataset=DatasetConfig(path=folder, split="validation"))
    module = layout.role(dist.get_rank()).module
    groups = ProcessGroupCollection(**made[module], dp_cp=made[module]["dp"], embd=None, pos_embd=None)

    sizes = {"num_layers": 1, "hidden_size": WIDTH, "num_attention_heads": 1, "pipeline_dtype": torch.float32}
    transformer = TransformerConfig(**sizes, batch_p2p_sync=False, calculate_per_token_loss=True)
    transformer.variable_seq_lengths = True
    # Despite its name, that class only runs an encoder and flattens its output.
    audio = ModuleSpec(VisionModalitySubmodules, submodules={"encoders": {"whisper": ModuleSpec(AudioEncoder)}})
    specs = MimoModelConfig(
        ModuleSpec(LanguageModel, {"config": transformer}),
        {"audio": audio},
        special_token_ids={"audio": processor.audio_token_id},
        module_to_grid_map=grids,
    )
    torch.manual_seed(0)
    model = CanonicalMimoModel(specs, groups.cp, groups.tp)
    bridge = CanonicalPipelineCommunicator(
        grids, {"audio": ["language"], "language": []}, transformer, {"s": 0, "b": 1, "h": 2}, {"audio": 2}
    )
    # The connector lives on one rank, so its gradients need no averaging.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def mean_loss(batches, count, training):
        with torch.set_grad_enabled(training):
            sums = forward_backward_pipelining_without_interleaving(
                forward_step_func=forward_step,
                data_iterator=batches,
                model=model,
                num_microbatches=count,
                seq_length=config.seq_length,
                micro_batch_size=config.micro_batch_size,
                forward_only=not training,
                p2p_communicator=bridge,
                pg_collection=MultiModuleProcessGroupCollection(
                    {module: groups}, None if module == "audio" else module
                ),
            )
        totals = sum(sums, torch.zeros(2))
        dist.all_reduce(totals)
        return totals[0] / totals[1]

    def report(what, loss):
        if dist.get_rank() == 0:
            print(f"{what} loss {loss:.4f}", flush=True)

    with MimoLoader(config, layout) as loader, MimoLoader(validation, layout, evaluation=True) as held_out:
        report("held-out", mean_loss(iter(held_out), len(held_out), False))
        batches = loader.stream()
        for iteration in range(1, int(iterations) + 1):
            report(f"iteration {iteration}", mean_loss(batches, 1, True))
            loader.check_alignment()
            optimizer.step()
            optimizer.zero_grad()
        report("held-out", mean_loss(iter(held_out), len(held_out), False))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with cpu_mode():
        main(*sys.argv[1:])
    dist.destroy_process_group()
