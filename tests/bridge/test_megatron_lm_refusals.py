"""What `pretrain_megatron_lm` refuses before a model is built. Megatron-LM's real parser reads the flags."""

import dataclasses
import functools
import re
from types import SimpleNamespace

import pytest

from mimo_loader import ConfigError
from support.lm_runs import Job, run
from support.ranks import grid, needs_megatron, python

pytestmark = needs_megatron
BASE, EVALUATING = "--global-batch-size 12 --train-iters 2", "--global-batch-size 12 --train-iters 2 --eval-iters 1"
STAGES = f"{BASE} --pipeline-model-parallel-size 2"


def assign(values, setup):
    for path, value in values.items():
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, setup), name, value)


def setting(path, value):
    return functools.partial(assign, {path: value})


def model(name, value):
    return setting(f"cfg.model.transformer.{name}", value)


def option(name):
    return setting("options", {name: print})


def validating_in(size, setup):
    setup.validation = dataclasses.replace(setup.validation, micro_batch_size=size)


def split(offset, is_canonical, setup):
    from mimo_bridge import CanonicalPipelineCommunicator

    communicator = object.__new__(CanonicalPipelineCommunicator) if is_canonical else SimpleNamespace()
    communicator.module_to_grid_map = {"images": grid([1], ["dp"]), "language": grid([1], ["dp"], offset)}
    setup.options = {"p2p_communicator": communicator}


def torch_fsdp(setup):
    from megatron.core.distributed import TorchFullyShardedDataParallelConfig

    setup.cfg.ddp = TorchFullyShardedDataParallelConfig()


def hybrid_ep(setup):
    vars(setup.cfg.model.transformer).update(moe_token_dispatcher_type="flex", moe_flex_dispatcher_backend="hybridep")


def another_cfg(setup):
    stock = setup.entry
    setup.entry = lambda cfg, *arguments: stock(dataclasses.replace(cfg), *arguments)


REFUSALS = {
    "is 2 on each of 2 DP ranks, or 4 in all.*micro_batch_size=4": Job(BASE, {"micro_batch_size": 2}),
    "global_batch_size is 12, and the loader's is 24": Job(BASE, {"global_batch_size": 24}),
    "global_batch_size is None": Job(BASE, change=setting("cfg.train.global_batch_size", None)),
    "accepts and ignores": Job(BASE, change=setting("cfg.train.rampup_batch_size", [4, 4, 100])),
    "--calculate-per-token-loss": Job(BASE, change=model("calculate_per_token_loss", False)),
    "variable_seq_lengths = True": Job(STAGES, change=model("variable_seq_lengths", False)),
    "seq_length=513.*at most 512": Job(BASE, {"seq_length": 513}),
    "mtp=True": Job(STAGES, change=model("mtp_num_layers", 1)),
    "--dynamic-context-parallel": Job(BASE, change=model("dynamic_context_parallel", True)),
    "packing='full'": Job(BASE, change=model("sequence_packing_scheduler", "dp_balanced")),
    "full_iteration": Job(BASE, change=model("cuda_graph_impl", "full_iteration")),
    "overlap_grad_reduce is on.*frozen_encoders": Job(f"{BASE} --overlap-grad-reduce"),
    "Under FSDP": Job(BASE, change=setting("cfg.ddp.use_megatron_fsdp", True)),
    "Turn FSDP off": Job(BASE, change=torch_fsdp),
    "cuda_graph_impl='local' needs": Job(BASE, change=model("cuda_graph_impl", "local")),
    "tp_comm_overlap needs": Job(BASE, change=model("tp_comm_overlap", True)),
    "pad_uneven_dispatch_inputs=True": Job(BASE, change=hybrid_ep),
    "GTP": Job(BASE, change=model("gtp_weight_remat_size", 2)),
    "cfg.data.dataset": Job(BASE, change=setting("cfg.data.dataset", "theirs")),
    "dataloader_save": Job(BASE, change=setting("args.dataloader_save", "states")),
    "next_train_iterator": Job(BASE, change=option("next_train_iterator")),
    "without_updates": Job(BASE, change=option("run_train_loop_without_updates")),
    "leave the loader's out": Job("--train-iters 2 --step-batch-size-schedule 0:4", {"global_batch_size": 4}),
    "cannot go with --train-iters": Job(BASE, change=setting("args.train_full_dataset", True)),
    "--eval-iters 0": Job(EVALUATING, change=setting("validation", None)),
    "would not evaluate": Job(EVALUATING, change=setting("cfg.validation.eval_iters", 0)),
    "one validation config": Job(EVALUATING, change=setting("cfg.validation.multiple_validation_sets", True)),
    "run_eval replaces": Job(EVALUATING, change=option("run_eval")),
    "last rank alone": Job(EVALUATING, change=option("process_non_loss_data_func")),
    "set that to 4": Job(EVALUATING, change=functools.partial(validating_in, 2)),
    "Pass a mimo_bridge.CanonicalPipelineCommunicator": Job(BASE, change=functools.partial(split, 1, False)),
    "share their ranks": Job(BASE, change=functools.partial(split, 0, True)),
    "mimo_llm_world_size=1": Job(BASE, change=functools.partial(split, 1, True)),
    "takes LoaderConfigs": Job(BASE, change=setting("config", print)),
    "set_run_config": Job(BASE, change=another_cfg),
}


def test_what_cannot_be_honoured_is_refused_with_the_fix_before_a_model_is_built(tmp_path):
    for message, ranks in run(2, tmp_path, **REFUSALS).items():
        for rank in ranks:
            assert isinstance(rank.error, ConfigError) and re.search(message, str(rank.error)), message
            assert not rank.is_built


@pytest.mark.slow
def test_cpu_mode_reaches_a_megatron_lm_that_is_imported_inside_it_and_then_leaves_it():
    code = """import sys
from mimo_bridge import cpu_mode
with cpu_mode():
    print("megatron.training" in sys.modules)
    from megatron.training import arguments, utils
    print(arguments.get_device_arch_version())
print(arguments.get_device_arch_version is utils.get_device_arch_version)
print(any("on_cpu" in type(finder).__module__ for finder in sys.meta_path))"""
    assert python("-c", code).stdout.split() == ["False", "10", "True", "False"]
