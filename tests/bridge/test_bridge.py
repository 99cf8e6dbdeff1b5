"""The communicator, `cpu_mode`, rank coordinates and the Megatron-Bridge seam."""

import inspect
import itertools
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from mimo_bridge import require_megatron
from mimo_bridge.megatron_bridge.iterators import open_batches
from mimo_loader import ConfigError, DatasetConfig, Layout, MimoLoader, OrderConfig, StateError
from mimo_loader.layout import DIMENSIONS, share
from support import loading, oracles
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
    cfg = SimpleNamespace(checkpoint=SimpleNamespace(save=str(save), load=str(load), save_interval=2))
    state = SimpleNamespace(step=first, consumed_train_samples=8 * first) if first else None
    with mock.patch("mimo_loader.loader.iteration._own_rank", lambda *_: rank):
        train, valid = open_batches(cfg, job, state, settings, settings)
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
