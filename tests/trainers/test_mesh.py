"""What each rank of a device mesh is served. The meshes are real, in a process group that sends nothing."""

import contextlib
import dataclasses
import itertools
import math
import shutil

import pytest
import torch
import torch.distributed as dist
import transformers as t
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from mimo_loader import ConfigError, DataError, Layout, LoaderConfig, MimoLoader, OrderConfig, WorkerConfig
from mimo_loader.cli import demo
from mimo_loader.loader.guard import misalignment
from mimo_loader.loader.internals import claims_of
from support import clips, loading
from support.loading import config, read, rows

SINGLE = OrderConfig(dataloader_type="single")
PEERS = ("tp", "cp", "pp", "tensor_parallel")


@contextlib.contextmanager
def mesh_of(is_reversed=False, **sizes):
    ranks = torch.arange(math.prod(sizes.values()))
    dist.init_process_group("fake", rank=0, world_size=len(ranks), store=FakeStore())
    try:
        grid = ranks.view(*reversed(sizes.values())).permute(*reversed(range(len(sizes)))) if is_reversed else ranks
        yield DeviceMesh("cpu", grid.reshape(*sizes.values()), mesh_dim_names=tuple(sizes))
    finally:
        dist.destroy_process_group()


def own_samples(mesh, rank=None):
    settings = LoaderConfig(micro_batch_size=12, workers=WorkerConfig(num_workers=0))
    return MimoLoader(settings, mesh, rank, source=range(24), collate_fn=lambda own: {"ids": torch.tensor(own)})


def unsplit(**options):
    return config(batch_format="transformers", order=SINGLE, **options)


@pytest.mark.parametrize(
    "sizes",
    [
        *map(dict, itertools.permutations({"dp_replicate": 2, "dp_shard": 3, "tp": 2}.items())),
        {"dp_shard": 2, "cp": 2, "dp_replicate": 2, "pp": 2, "ep": 1},
        {"pp": 1, "batch": 3, "cp": 2, "tp": 2, "is_reversed": True},
        {"fsdp": 2, "cp": 1, "tp": 2},
        {"data_parallel": 2, "tensor_parallel": 2},
        {"dp": 1},
    ],
    ids=str,
)
def test_peers_share_a_batch_and_the_other_ranks_cut_the_stream(sizes):
    whole, shares, claims = next(iter(own_samples(Layout.data_parallel(1)))).sample_ids, {}, {}
    with mesh_of(**sizes) as mesh:
        for rank in range(mesh.size()):
            loader = own_samples(mesh, rank)
            at = dict(zip(mesh.mesh_dim_names, (mesh.mesh == rank).nonzero()[0].tolist(), strict=True))
            role, ids = loader.role, next(iter(loader)).sample_ids
            assert role.tp_rank == at.get("tp", at.get("tensor_parallel", 0))
            assert (role.cp_rank, role.pp_rank) == (at.get("cp", 0), at.get("pp", 0))
            place = (at.get("dp_replicate"), *(at[name] for name in at if name not in (*PEERS, "dp_replicate")))
            assert shares.setdefault(place, ids) == ids
            claims[rank] = claims_of(loader)
    assert [own for place in sorted(shares) for own in shares[place]] == whole
    assert misalignment(claims) is None
    for name in {claim.name for own in claims.values() for claim in own}:  # so the guard's sum is zero
        assert sum(claim.weight for own in claims.values() for claim in own if claim.name == name) == 0


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"dp": 2, "model": 2}, "has model=2, and it is not known which samples"),
        ({"dp_shard_cp": 4}, "has dp_shard_cp=4"),
        ({"efsdp": 2, "ep": 2}, "has efsdp=2"),
        ({"fsdp": 2, "tp": 2}, "fsdp=2 and no cp.*name it dp_shard"),
    ],
)
def test_a_dimension_that_could_hold_peers_or_not_is_refused(sizes, message):
    with mesh_of(**sizes) as mesh, pytest.raises(ConfigError, match=message):
        own_samples(mesh)


def test_a_slice_of_a_mesh_and_a_mesh_without_names_are_refused():
    with mesh_of(dp=2, tp=2) as mesh:
        with pytest.raises(ConfigError, match="has 2 of the job's 4 ranks"):
            own_samples(mesh["dp"])
        with pytest.raises(ConfigError, match="Give it mesh_dim_names"):
            own_samples(DeviceMesh("cpu", mesh.mesh))


@pytest.mark.parametrize(
    ("sizes", "is_sharded"),
    [({"dp_shard": 2}, True), ({"dp": 2}, True), ({"dp_replicate": 2, "cp": 2}, True), ({"dp_replicate": 2}, False)],
)
def test_a_mesh_that_may_shard_weights_has_every_tower_called_and_tells_the_balancer(sizes, is_sharded):
    with mesh_of(**sizes) as mesh:
        with MimoLoader(unsplit(processor=demo.omni_processor(None)), mesh, source=rows(6, [1])) as loader:
            assert ("pixel_values_videos" in next(iter(loader))) == loader.config.sharded == is_sharded
        assert MimoLoader(unsplit(sharded=not is_sharded), mesh, source=rows(6)).config.sharded != is_sharded
        assert own_samples(mesh).config.sharded is is_sharded


def test_sound_that_other_ranks_cannot_foresee_is_refused_where_towers_are_sharded(tmp_path):
    (tmp_path / "a.wav").write_bytes(clips.sound(0.3))
    parts = [[{"type": "text", "text": "Well?"}], [{"type": "audio", "audio": "a.wav"}]]
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]}
    path = loading.write_jsonl(tmp_path, [{"messages": [{"role": "user", "content": own}, answer]} for own in parts])
    settings = unsplit(path=path, processor=demo.omni_processor(None), micro_batch_size=2)
    with mesh_of(dp_shard=2) as mesh, pytest.raises(DataError, match="A row has audio, which neither"):
        read(settings, mesh, 1)


def test_under_cp_a_batch_has_positions_shifted_labels_and_a_length_that_can_be_cut():
    source = rows(6)
    with mesh_of(tp=3, cp=2) as mesh:
        (batch,), (peer,) = (read(unsplit(), mesh, rank, source=source) for rank in (0, 5))
    loading.assert_same(batch, peer)
    assert batch["input_ids"].shape[1] % 12 == 0
    assert torch.equal(batch["shift_labels"], torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100))
    (megatrons,) = read(config(order=SINGLE), source=source)
    real = batch["attention_mask"].bool()
    width = megatrons["position_ids"].shape[-1]
    assert torch.equal(batch["position_ids"][:, real], megatrons["position_ids"][:, real[:, :width]])


def test_cp_is_refused_with_packing_and_for_positions_that_only_the_model_knows(saved, tmp_path):
    folder = shutil.copytree(saved("llava"), tmp_path / "model")
    t.AutoConfig.for_model("qwen2_vl").save_pretrained(folder)
    job, settings = Layout({"language": {"cp": 2}}), unsplit(processor=str(folder))
    with pytest.raises(ConfigError, match="a scheme of its own"):
        MimoLoader(settings, job, 0, source=rows(6))
    with pytest.raises(ConfigError, match="cannot keep samples apart under cp=2"):
        MimoLoader(dataclasses.replace(settings, packing="in_batch"), job, 0, source=rows(6))
