"""Filters and transforms, which configs can name as `support.functions:NAME`."""

import os

from PIL import ImageEnhance
from torchvision.transforms import v2

TORCHVISION = v2.Compose([v2.RandomHorizontalFlip(), v2.ColorJitter(0.5, 0.5, 0.5, 0.2), v2.RandomRotation(30)])


def number_of(row):
    return int(row["question"].split()[1].rstrip("?"))


def is_even(row):
    return number_of(row) % 2 == 0


def reword(row, rng):
    row["question"] += "?" * rng.integers(1, 9) + f" {rng.integers(100, 1000)}"
    return row


def brighten(image, rng):
    return ImageEnhance.Brightness(image).enhance(rng.uniform(0.3, 1.7))


def torchvision(image, rng):
    return v2.RandomResizedCrop(image.size[::-1])(TORCHVISION(image))


def quieter(samples, rng):
    return samples * rng.uniform(0.2, 0.9)


def mirrored(frames, rng):
    return frames[:, :, ::-1].copy() if rng.random() < 0.5 else frames


EVERY_TRANSFORM = {
    f"{kind}transform": f"support.functions:{name}"
    for kind, name in {"": "reword", "image_": "brighten", "video_": "mirrored", "audio_": "quieter"}.items()
}


def pid(samples):
    return os.getpid()
