"""A forked worker inherits the trainer's thread pools and locks, but not the threads behind them."""

import multiprocessing
import os
import threading

import pytest

from mimo_loader import MimoLoader
from support import clips
from support.loading import ONE, assert_same, config, read, rows, take
from support.ranks import python

BUSY_TRAINER = """
import asyncio, gc, multiprocessing, sys, av, pyarrow, torch, transformers
from concurrent.futures import ThreadPoolExecutor
from support.loading import *
from mimo_loader.workers import pool

def use_thread_pools():
    av.VideoFrame(640, 480, "yuv420p").to_ndarray(format="rgb24", threads=2)
    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()
    pyarrow.table({"a": range(1 << 16)}).group_by("a").aggregate([])
    tokenizer(["A few words."] * 64)
    asyncio.run(asyncio.sleep(0.001))  # as fsspec does

pool.START_UP_SECONDS, processor = 0, demo.omni_processor(None)
tokenizer = transformers.AutoTokenizer.from_pretrained(processor)
logger_thread = ThreadPoolExecutor(1)
logger_thread.submit(use_thread_pools).result()
options = {"processor": processor, "micro_batch_size": 2}
with MimoLoader(config(sys.argv[1], workers={"num_workers": 1, "timeout": 30}, **options), ONE) as loader:
    batches = take(loader, 1)
    for change in (use_thread_pools, gc.freeze):
        change()
        multiprocessing.active_children()[0].kill()
        batches += take(loader, 4)
    print(loader.stats()["worker_restarts"])
assert_same(batches, read(config(sys.argv[1], **options), count=9))
"""


@pytest.mark.slow
def test_workers_start_and_are_replaced_after_the_trainers_threads_have_used_thread_pools(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    path = clips.write_mixed(tmp_path, clips.mixed_rows(4, ["via"]))
    assert python("-c", BUSY_TRAINER, path).stdout == "2\n"


def test_a_replacement_that_inherits_a_held_lock_is_forked_once_more(monkeypatch):
    lock, trainer, start = threading.Lock(), os.getpid(), multiprocessing.context.ForkProcess.start

    class Locking(list):
        def __getitem__(self, number):
            if os.getpid() != trainer:
                with lock:
                    pass
            return super().__getitem__(number)

    def start_once_while_it_is_held(process):
        monkeypatch.setattr(multiprocessing.context.ForkProcess, "start", start)
        with lock:
            start(process)

    monkeypatch.setattr("mimo_loader.workers.process._PATIENCE", 0.2, raising=False)
    workers = {"num_workers": 1, "kind": "process", "start_method": "fork", "timeout": 20}
    with MimoLoader(config(workers=workers), ONE, source=Locking(rows(12))) as loader:
        batches = take(loader, 1)
        monkeypatch.setattr(multiprocessing.context.ForkProcess, "start", start_once_while_it_is_held)
        next(child for child in multiprocessing.active_children() if child.name == "mimo-loader").kill()
        batches += take(loader, 5)
        assert loader.stats()["worker_restarts"] == 1
    assert_same(batches, read(config(), count=6, source=rows(12)))
