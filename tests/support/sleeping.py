"""Megatron's real schedule and our communicator over gloo, with stages that sleep for as long as they would compute."""

import logging
import time

import torch
import torch.distributed as dist

from mimo_loader.device import tensors_in
from mimo_loader.layout import LANGUAGE, encoders
from mimo_loader.plan.timing import BACKWARD

from .ranks import on_ranks


def run_steps(layout, steps, frozen=()):
    """`steps` has, for each step and module, a stage's forward seconds by micro-batch and DP rank.

    Gives for each step its seconds, and each rank's passes as (start, end, micro-batch, whether forward).
    """
    by_rank, found = on_ranks(layout.world_size, _rank, layout, steps, frozen), []
    for passes in zip(*by_rank, strict=True):
        start, end = min(own[0][0] for own in passes), max(own[-1][1] for own in passes)
        found.append((end - start, [[(a - start, b - start, *rest) for a, b, *rest in own] for own in passes]))
    return found


def _rank(rank, layout, steps, frozen):
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.process_groups_config import MultiModuleProcessGroupCollection

    from mimo_bridge import CanonicalPipelineCommunicator, cpu_mode
    from mimo_bridge.sft.groups import Grids, transformer_config

    logging.disable(logging.INFO)
    role, names = layout.role(rank), encoders(layout)
    with cpu_mode():
        grids, config = Grids(layout), transformer_config(layout, 4)
        communicator = CanonicalPipelineCommunicator(
            grids.by_module,
            {**{name: [LANGUAGE] for name in names}, LANGUAGE: []},
            config,
            dim_mapping={"s": 0, "b": 1, "h": 2},
            module_output_ndim=dict.fromkeys(names, 2),
        )
        own = {role.module: grids.groups_of(role.module)}
        groups = MultiModuleProcessGroupCollection(own, LANGUAGE if role.module == LANGUAGE else None)

        def step(seconds):
            model = _Stage(role, 0 if role.module in frozen else BACKWARD)
            model.config, model.model_type = config, ModelType.encoder_or_decoder
            dist.barrier()
            schedules.forward_backward_pipelining_without_interleaving(
                forward_step_func=lambda batches, model: (model(*next(batches)), _loss),
                data_iterator=enumerate(seconds),
                model=model,
                num_microbatches=len(seconds),
                seq_length=0,
                micro_batch_size=0,
                p2p_communicator=communicator,
                pg_collection=groups,
            )
            return model.passes

        step([0.0] * 2)  # connections open on first use
        return [step(loads[role.module][:, role.dp_rank].tolist()) for loads in steps]


def _loss(output):
    return output.sum(), torch.tensor(1), {}


class _Stage(torch.nn.Module):
    def __init__(self, role, backward):
        super().__init__()
        self.role, self.backward, self.passes, self.inputs = role, backward, [], {}

    def set_input_tensor(self, inputs):
        self.inputs = inputs

    def forward(self, number, seconds):
        self._sleep(seconds, number, True)
        sends_rows = self.role.module != LANGUAGE and self.role.last_stage
        shape = (len(self.role.groups), 4) if sends_rows else (1, 1, 4)
        output = torch.zeros(shape, requires_grad=True) + sum(own.sum() for own in tensors_in(self.inputs))
        output.register_hook(lambda _: self._sleep(seconds * self.backward, number, False))
        return output if self.role.module == LANGUAGE and self.role.last_stage else {self.role.module: output}

    def _sleep(self, seconds, number, is_forward):
        start = time.monotonic()  # one clock for all processes
        time.sleep(seconds)
        self.passes.append((start, time.monotonic(), number, is_forward))
