"""Samples with several sequences, and those sequences as rows of their own, each with its own copy of the media."""

import functools
import os
from pathlib import Path

from transformers import AutoProcessor

from mimo_loader.cli import demo
from support.clips import video
from support.loading import encoded, picture, rows
from support.processors import trl_template


@functools.cache
def thinking_processor():
    """The built-in one, under Qwen3.5's template."""
    processor = AutoProcessor.from_pretrained(demo.processor(None))
    processor.chat_template = trl_template("qwen3_5_think")
    processor.save_pretrained(folder := Path(os.environ["MIMO_LOADER_CACHE"], "thinking"))
    return str(folder)


def reasoned(count, mixes=("i,i", "ii", ",i,ii", ",", "", "i,,i")):
    """Chats whose rounds have the images and videos that a mix has the initials of."""
    source = []
    for n in range(count):
        mix, turns = mixes[n % len(mixes)], []
        for place, initials in enumerate(mix.split(",")):
            tags = initials.replace("i", "<image>").replace("v", "<video>")
            turns.append({"role": "user", "content": f"{tags}Q{n}.{place}?"})
            turns.append({"role": "assistant", "content": f"A{place}" + "!" * (n % 5), "reasoning_content": f"Hm {n}."})
        source.append({"messages": turns, "images": [encoded(picture(10 * n + i)) for i in range(mix.count("i"))]})
        if "v" in mix:
            source[-1]["videos"] = [video(6 + n, 4, seed=10 * n + i) for i in range(mix.count("v"))]
    return source


def pairs(count):
    source = rows(count)
    for n, row in enumerate(source):
        row.update(chosen=row.pop("answer"), rejected=f"Not {n}." + "?" * (n * 5 % 13))
    if count > 2:  # sides that differ in one of their images
        source[2]["rejected_images"] = [encoded(picture(999)), source[2]["images"][0]]
    return source


def apart(row):
    if "chosen" in row:
        sides = (row["chosen"], row["images"]), (row["rejected"], row.get("rejected_images", row["images"]))
        return [{"question": row["question"], "answer": answer, "images": images} for answer, images in sides]
    alone = []
    for end in range(1, len(row["messages"]), 2):
        before = [
            {"role": "assistant", "content": turn["content"], "weight": 0} if place % 2 else turn
            for place, turn in enumerate(row["messages"][:end])
        ]
        text = "".join(turn["content"] for turn in before)
        media = {name: row[name][: text.count(f"<{name[:-1]}>")] for name in ("images", "videos") if name in row}
        alone.append({"messages": [*before, row["messages"][end]], **media})
    return alone
