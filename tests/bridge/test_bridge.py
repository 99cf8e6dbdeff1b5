"""The communicator, `cpu_mode`, rank coordinates and the Megatron-Bridge seam."""

import functools
import inspect
import itertools
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mimo_bridge import require_megatron
from mimo_bridge.adapter import BRIDGE, Batches, open_training, open_validation
from mimo_bridge.checks import check_shapes, check_towers
from mimo_bridge.run import Run
from mimo_loader import ConfigError, DatasetConfig, Layout, MimoLoader, OrderConfig, StateError
from mimo_loader.layout import DIMENSIONS, share
from support import loading, oracles, sequences
from support.loading import config, layout, read, rows
from support.ranks import grid, needs_megatron, on_ranks, python


def test_without_megatron_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ConfigError, match=r"Python 3.12.*pip install '.\[megatron\]'"):
        require_megatron()


@needs_megatron
def test_the_private_methods_that_we_override_keep_their_signatures():
    import mimo_bridge
    from mimo_loader.batch.formats.megatron import MEGATRON_FIELDS

    overridden = set()
    for name in ("CanonicalBridgeCommunicator", "CanonicalPipelineCommunicator", "CanonicalMimoModel"):
        ours = getattr(mimo_bridge, name)
        assert inspect.signature(ours) == inspect.signature(ours.__base__)
        for method in (m for m, value in vars(ours).items() if inspect.isfunction(value) and hasattr(ours.__base__, m)):
            overridden.add(method)
            mine, theirs = (list(inspect.signature(getattr(kind, method)).parameters) for kind in (ours, ours.__base__))
            assert mine == theirs
    assert overridden == {
        *("build_comm_map", "_split_tensor_at_batch_dim", "_communicate_shapes"),
        *("_build_bridge_comms", "set_forward_only"),
        *("forward", "_attach_modality_split_sizes", "align_embeddings_by_token_positions"),
        *("__init__", "_build_colocated_communicators", "_apply_colocated_comms"),
    }
    assert set(inspect.signature(mimo_bridge.CanonicalMimoModel.forward).parameters) == {"self", *MEGATRON_FIELDS}


@needs_megatron
@pytest.mark.slow
def test_cpu_mode_undoes_itself_even_after_an_error():
    code = """import torch, torch.distributed as dist
from mimo_bridge import cpu_mode
from megatron.core import parallel_state
owners = (torch, torch.cuda, dist, torch.Tensor, parallel_state)
before = [dict(vars(owner)) for owner in owners]
try:
    with cpu_mode():
        with torch.device("meta"):
            print(torch.ones(1).device, torch.zeros(1, device="cuda").device)
        raise KeyError
except KeyError:
    print(all(vars(o)[k] is v for o, b in zip(owners, before) for k, v in b.items()), "type" in vars(torch.Tensor))
with torch.device("meta"):
    print(torch.empty(1).device)"""
    assert python("-c", code).stdout.split() == ["meta", "cpu", "True", "False", "meta"]


def step_beside_a_gpu(rank):
    """torch's answers stand for the GPU. tests/test_cuda.py runs beside a real one."""
    from mimo_bridge import cpu_mode

    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
    weight = torch.nn.Parameter(torch.ones(1))
    with cpu_mode():
        weight.sum().backward()
        torch.optim.AdamW([weight], 0.5, weight_decay=0).step()
        with torch.random.fork_rng():
            return weight.item(), torch.cuda.is_available()


@needs_megatron
def test_cpu_mode_hides_the_gpus_of_a_host_that_has_too_few():
    assert on_ranks(1, step_beside_a_gpu) == [(pytest.approx(0.5), False)]


@needs_megatron
def test_rank_coordinates_are_those_of_the_real_grid(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "200")
    for shape, names in itertools.product(
        itertools.product((1, 2, 3), repeat=4), (DIMENSIONS, ("dp", "pp", "tp", "cp"))
    ):
        real = grid(shape, names, 2)
        job = Layout.from_grids({"images": grid([2], ["dp"]), "language": real})
        plain = Layout({"images": {"dp": 2}, "language": dict(zip(names, shape, strict=True))})
        for dim in names:
            for ranks in real.get_rank_enum(dim):
                for ours in [job, plain] if names == DIMENSIONS else [job]:
                    assert [getattr(ours.role(rank), f"{dim}_rank") for rank in ranks] == list(range(len(ranks)))
    with pytest.raises(ConfigError, match="gtp_remat=2"):
        Layout.from_grids({"language": grid([2, 2], ["gtp_remat", "dp"])})


def route(rank, senders, receivers):
    """Three micro-batches in flight at once. Each row holds its own number, and its gradient is twice that."""
    from mimo_bridge import CanonicalBridgeCommunicator, cpu_mode

    slots = 2 * senders * receivers
    sizes = [[(slot * 7 + step) % 4 * (step != 1 or slot == 0) for slot in range(slots)] for step in range(3)]

    def own(step, dp, dp_rank):
        mine = share(slots, dp, dp_rank)
        first, last = sum(sizes[step][: mine.start]), sum(sizes[step][: mine.stop])
        return torch.arange(first, last).float()[:, None].repeat(1, 2), sizes[step][mine.start : mine.stop]

    with cpu_mode():
        grids = grid([1, 1, senders, 1]), grid([1, 1, receivers, 1], offset=senders)
        bridge = CanonicalBridgeCommunicator(*grids, comm_dtype=torch.float32, tensor_ndim=2)
        for step in range(3):
            if rank < senders:
                tensor, tensor._mimo_bridge_split_sizes = own(step, senders, rank)
                bridge.send_forward(tensor)
            else:
                assert torch.equal(bridge.recv_forward(), own(step, receivers, rank - senders)[0])
        for step in range(3):
            if rank < senders:
                assert torch.equal(bridge.recv_backward(), 2 * own(step, senders, rank)[0])
            else:
                bridge.send_backward(2 * own(step, receivers, rank - senders)[0])
    return len(bridge._received)


@needs_megatron
@pytest.mark.parametrize(("senders", "receivers"), [(1, 1), (1, 3), (2, 1), (2, 3), (3, 2), (3, 4), (4, 2)])
def test_ragged_rows_and_their_gradients_reach_the_right_ranks(senders, receivers):
    assert on_ranks(senders + receivers, route, senders, receivers) == [0] * (senders + receivers)


def bridge_launch(settings, save, load, job, rank, first, last):
    """With the parts of Bridge's config and state that the seam reads. test_bridge_loop.py uses the real ones."""
    checkpoint = SimpleNamespace(save=str(save), load=str(load), save_interval=2)
    with mock.patch("mimo_loader.loader.iteration._own_rank", lambda *_: rank):
        train = open_training(BRIDGE, settings, job, checkpoint, first, 8 * first)
        valid = open_validation(train.loader, settings, 0, 8)
    assert len(list(itertools.islice(valid, 35))) == 35  # Bridge draws from it again at every evaluation
    return [batch.sample_ids for batch in itertools.islice(train, 2 * (last - first))]


@pytest.mark.parametrize("kind", ["full", "block", "packed", "blend", "single"])
def test_the_bridge_seam_resumes_from_train_state_and_refuses_to_without_its_state(tmp_path, kind):
    paths = [loading.write_jsonl(tmp_path, rows(60, [0], start=start), f"{start}.jsonl") for start in (0, 100)]
    options = {
        "full": {},
        "block": {"order": OrderConfig(shuffle="block", block_size=3)},
        "packed": {"packing": "full", "seq_length": 150, "pack_window": 16},
        "blend": {"dataset": [DatasetConfig(path=path) for path in paths]},
        "single": {"order": OrderConfig(dataloader_type="single")},
    }[kind]
    settings = config(paths[0], micro_batch_size=4, global_batch_size=8, **options)
    expected = [batch.sample_ids for batch in read(settings, count=14)]
    assert bridge_launch(settings, tmp_path, None, layout(1, 2), 0, 0, 5) == expected[:10]
    resuming = (settings, tmp_path / "new", tmp_path, layout(2, 1), 2, 3, 7)  # off the save interval
    assert bridge_launch(*resuming) == expected[6:]
    shutil.rmtree(tmp_path / "mimo_loader")
    if kind != "single":
        with pytest.raises(StateError, match=r"There is no loader state|not enough to resume"):
            bridge_launch(*resuming)
    if kind == "full":  # as the error advises
        MimoLoader(settings, layout(2, 1), 0, consumed_samples=24).save_state(tmp_path / "mimo_loader", 3)
    if kind in ("full", "single"):
        assert bridge_launch(*resuming) == expected[6:]


def run_at(dp, validation=None, **options):
    run = Run(BRIDGE, config(seq_length=64, **options), validation, False)
    run.layout = Layout.data_parallel(dp)
    return run


def model_with(**settings):
    """The names are those of a `TransformerConfig`, which the tests of both loops' refusals use."""
    off = dict.fromkeys(("tp_comm_overlap", "moe_hybridep_pad_uneven_dispatch_inputs"), False)
    dispatcher = {"moe_token_dispatcher_type": "alltoall", "moe_flex_dispatcher_backend": "deepep"}
    return SimpleNamespace(**{"cuda_graph_impl": "none", **off, **dispatcher, **settings})


HYBRID_EP = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "hybridep"}


@pytest.mark.parametrize("settings", [{"cuda_graph_impl": "local"}, {"tp_comm_overlap": True}, HYBRID_EP], ids=str)
def test_a_setting_with_fixed_buffers_takes_only_batches_of_one_shape(settings):
    model, padded = model_with(**settings), functools.partial(run_at, 2, pad_to_seq_length=True)
    assert check_shapes(padded(), model, 64)
    ragged = [
        run_at(2),
        padded(packing="full"),
        padded(validation=config(seq_length=64)),
        padded(objective="preference"),
    ]
    if "cuda_graph_impl" in settings:
        ragged.append(padded(packing="in_batch"))
    else:
        assert check_shapes(padded(packing="in_batch"), model, 64)
    for run, length in [*((run, 64) for run in ragged), (padded(), 128)]:
        with pytest.raises(ConfigError, match=r"needs (batches of one shape|one sequence)"):
            check_shapes(run, model, length)


def test_hybrid_ep_and_fsdp_pass_where_no_rank_waits_for_another_shape_or_tower():
    assert check_shapes(run_at(1), model_with(**HYBRID_EP), 64) is None
    assert check_shapes(run_at(2), model_with(**HYBRID_EP, moe_hybridep_pad_uneven_dispatch_inputs=True), 64) is None
    overlapping = SimpleNamespace(overlap_grad_reduce=True)
    check_towers(run_at(1), overlapping, is_fsdp=True)
    check_towers(run_at(2), overlapping, is_fsdp=False, is_frozen=True)
    with pytest.raises(ConfigError, match="Under FSDP"):
        check_towers(run_at(2), overlapping, is_fsdp=True, is_frozen=True)


def test_a_sample_of_several_sequences_stops_a_run_that_needs_one_shape_and_filler_does_not():
    def first_batch(source):
        run, settings = run_at(1), config(processor=sequences.thinking_processor(), pad_to_seq_length=True)
        run.fixed_shape = "tp_comm_overlap"
        with run:
            return next(run.guarded(Batches(MimoLoader(settings, loading.ONE, 0, source=source, evaluation=True))))

    assert first_batch(rows(2, [0])).sequence_samples == [0, 1, -1, -1, -1, -1]
    with pytest.raises(ConfigError, match=r"several sequences.*tp_comm_overlap needs"):
        first_batch(sequences.reasoned(6))


@needs_megatron
def test_our_in_batch_packing_is_bridges():
    apart, packed = (
        read(config(packing=packing), layout(1, 1), 1, source=rows(6))[0] for packing in ("none", "in_batch")
    )
    fields = {name: apart[name] for name in ("input_ids", "labels", "loss_mask", "position_ids")}
    pack = oracles.bridge_module("megatron_mimo.sequence_pack").pack_language_shard
    theirs, extra = pack(fields, lengths=packed["cu_seqlens"][0].diff().long())
    loading.assert_same({name: packed[name] for name in fields}, {name: theirs[name] for name in fields})
    assert extra["cu_seqlens_q"].tolist() == packed["cu_seqlens"][0].tolist()
