"""Every CUDA path. benchmarks/gpu.py runs this file, with one GPU, no download and few packages.

Each test also runs on the CPU, among the slow ones, so that a fault of the test itself shows without a GPU.
Those with "train" in their name start other processes, and get a deadline of their own there.
"""

import importlib.util
import re
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from mimo_loader import MimoLoader
from mimo_loader.cli import demo
from support import any_processor, loading, processors, sweep
from support.models import saved_model
from support.ranks import needs_megatron, python, read_log

EXAMPLES = Path(__file__).parents[2] / "examples"
ON_A_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=ON_A_GPU)]
)


def needs(module, name):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {name}")


@pytest.fixture(autouse=True)
def only_the_device(device, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def tensors(value):
    if isinstance(value, dict):
        return [tensor for item in value.values() for tensor in tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def assert_equal_on(device, found, expected):
    assert expected
    for ours, theirs in zip(found, expected, strict=True):
        assert {tensor.device.type for tensor in tensors(ours)} == {device}
        torch.testing.assert_close(tensors(ours), tensors(theirs), check_device=False)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("family", ["tuned qwen", "general", "tuned idefics3"])
def test_batches_finished_on_the_device_equal_the_cpus(saved, device, family, workers, dtype):
    # Before torchvision 0.27, Idefics3's own filter, Lanczos, would lead past the tuned path.
    bicubic = {"resample": Image.Resampling.BICUBIC.value, "backend": "torchvision"}
    options = {
        "tuned qwen": {},
        "general": {"processor_kwargs": {"do_normalize": False}},
        "tuned idefics3": {"processor": saved("offline_idefics3"), "processor_kwargs": bicubic},
    }[family] | {"pixel_dtype": dtype}
    expected = loading.read(loading.config(**options), source=loading.rows(24))
    found = loading.read(
        loading.config(**options, device=device, workers={"num_workers": workers}), source=loading.rows(24)
    )
    assert_equal_on(device, found, expected)


def test_workers_forked_while_the_device_is_in_use_give_equal_batches(device, tmp_path):
    path = loading.write_jsonl(tmp_path, loading.rows(24))
    torch.ones(1, device=device).item()
    found = loading.read(loading.config(path, device=device, workers={"kind": "process", "start_method": "fork"}))
    assert_equal_on(device, found, loading.read(loading.config(path)))


@needs("av", "PyAV")
@pytest.mark.parametrize("batch_format", ["megatron", "transformers"])
def test_video_and_sound_finished_on_the_device_equal_the_cpus(device, batch_format):
    path = f"{demo.mixed_dataset(None)}/validation.jsonl"
    options = {"processor": demo.omni_processor(None), "micro_batch_size": 7, "batch_format": batch_format}
    found = loading.read(loading.config(path, **options, device=device, workers={"num_workers": 2}))
    assert_equal_on(device, found, loading.read(loading.config(path, **options)))


def test_a_dropped_batch_is_not_overwritten_before_the_device_has_read_it(device):
    source, copies = loading.rows(96, [1], (112, 112)), []  # of one size, so that later batches fit in its memory
    with MimoLoader(loading.config(device=device, workers={"num_workers": 2}), loading.ONE, source=source) as loader:
        for batch in loader:
            if device == "cuda":
                torch.cuda._sleep(200_000_000)  # cycles, so the copy below runs long after the batch is dropped
            copies.append({"pixels": loading.pixels(batch)["hidden_states"].clone()})
    expected = loading.read(loading.config(), source=source)
    assert_equal_on(device, copies, [{"pixels": loading.pixels(batch)["hidden_states"]} for batch in expected])


@pytest.mark.parametrize("model_type", ["llava_onevision", "gemma4", "internvl", "mistral3", "glm4v", "llama4"])
def test_general_processors_are_bit_equal_on_the_device(device, model_type, tmp_path):
    stock, chats = any_processor.build(model_type, tmp_path), sweep.chats(sweep.SIZES)
    batch = sweep.first_batch(stock, chats, batch_format="transformers", device=device)[0]
    assert {tensor.device.type for tensor in tensors(batch)} == {device}
    sweep.assert_equal_to_stock({name: tensor.cpu() for name, tensor in batch.items()}, stock, chats)


def test_pin_memory_pins_every_tensor_where_there_is_a_gpu(device):
    batch = loading.read(loading.config(workers={"pin_memory": device == "cuda"}), source=loading.rows(6))[0]
    assert {tensor.is_pinned() for tensor in tensors(batch)} == {device == "cuda"}


def torchrun(ranks, *command):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    return [float(loss) for loss in re.findall(r"loss (\S+)", python(*launcher, *command).stdout)]


def test_the_ddp_example_trains_on_one_rank(device, tmp_path):
    processor = AutoProcessor.from_pretrained(demo.processor(None))
    for part in (processor, processors.tiny_qwen_model(processor)):
        part.save_pretrained(tmp_path / "model")
    losses = torchrun(1, EXAMPLES / "ddp.py", tmp_path / "model", loading.write_jsonl(tmp_path, loading.rows(8)))
    assert len(losses) == 2 and all(3 < loss < 20 for loss in losses)


@needs_megatron
@needs("megatron", "megatron-core")
def test_the_recipe_trains_with_a_gpu_for_each_rank_or_else_on_the_cpu(device, tmp_path):
    flags = "--component images=dp=1 --component language=dp=1 --train-iters 5"
    python("-m", "mimo_bridge.sft.main", *flags.split(), "--log-file", tmp_path / "log")
    log = read_log(tmp_path / "log")
    assert log[-1]["loss"] < log[0]["loss"]


@needs_megatron
@needs("peft", "peft")
@needs("megatron", "megatron-core")
def test_colocated_modules_train_adapters_in_bfloat16_on_one_rank(device, tmp_path):
    flags = "--component images=dp=1,rank_offset=0 --component language=dp=1,rank_offset=0 --train-iters 8 --lr 0.01"
    recipe = f"--hf-model {saved_model('bytes')} --lora --bf16 --clip-grad 1 --recompute-granularity full"
    outputs = f"--output-dir {tmp_path}/out --log-file {tmp_path}/log"
    python("-m", "mimo_bridge.sft.main", *f"{flags} {recipe} {outputs}".split())
    log = read_log(tmp_path / "log")
    assert log[-1]["loss"] < log[0]["loss"] and (tmp_path / "out" / "model.safetensors").exists()
