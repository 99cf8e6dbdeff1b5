"""Any image processor, at speed: its own code runs in a `BareCall`, and the pixels leave uint8 only on the device."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..device import BatchDevice
from ..errors import is_the_machines
from ..media import Shape, modalities
from ..media.budget import Fit, Limits
from ..media.jpeg import Resize
from ..text.sequence import Expansion
from .bare_call import BareCall, BareOutput, CountedText
from .by_processor import widened
from .family import Family, Items, Playable, Shapes, is_a, media_fields, refusing
from .images import ImageAdapter, ProcessorImages

logger = logging.getLogger("mimo_loader")

_PIXELS = "pixel_values"
_UNPADDED = {"do_pad": False, "return_tensors": None}  # for processors that pad images once they are normalised
_EVERY_VALUE = torch.arange(256, dtype=torch.uint8).repeat(1, 3, 1, 1)
_TILED = ("GotOcr2ImageProcessor", "Cohere2VisionImageProcessor", "Llama4ImageProcessor", "Ovis2ImageProcessor")
_MOST_TILES = 128
_SOFT_TOKENS = (70, 140, 280, 560, 1120)  # all that Gemma 4 takes


def general_images(family: Family, marker: str | None = None) -> ImageAdapter:
    """The faster of the two adapters that fit any image processor."""
    stock = ProcessorImages(family, marker)
    try:
        has_limit = is_a(
            family.processor.image_processor, *_TILED, "Gemma4ImageProcessor", "Gemma4UnifiedImageProcessor"
        )
        return (LimitedImages if has_limit else BareImages)(stock)
    except Exception as error:  # a processor may raise anything at what it does not expect
        if is_the_machines(error):
            raise
        reason = str(error).partition("\n")[0] or repr(error)
    name = type(family.processor).__name__
    family.notes.append(
        f"No step of {name} can be left out ({reason}), so every rank runs it in full, which is slower."
    )
    return stock


class _Joined(NamedTuple):
    finished: dict[str, np.ndarray]
    pieces: Sequence[np.ndarray] = ()  # of the pixels in uint8, to be joined along their first axis and padded


class BareImages(ImageAdapter):
    """It raises if the processor does not bear a bare call. A size at which such a call fails is left to `stock`."""

    tuned = False

    def __init__(self, stock: ProcessorImages) -> None:
        super().__init__(stock.family, stock.marker)
        self._stock, self._call, self._settings = stock, BareCall(self.processor), self.processor.image_processor
        if getattr(self._settings, "backend", "torchvision") != "torchvision":
            raise ValueError(
                "it works in Pillow; where there is a choice, set backend='torchvision' in processor_kwargs"
            )
        self._measure_blanks = functools.lru_cache(4096)(self._measure)
        self._is_exact_on = functools.cache(self._try_device)
        self.uint8_options = self._prove()
        self._counted = CountedText.learn(self._call.with_parts(), self._text_alone)

    def measure(self, shapes: Sequence[Shape]) -> list[Expansion]:
        text = self._counted.text(shapes[0]) if self._counted and len(shapes) == 1 else None
        return [Expansion(text)] if text else self._measure_blanks(tuple(shapes))

    def first_resize(self, shape: Shape) -> Resize | None:
        """If the processor resizes the whole image once, and would make the same of an image of that size."""
        whole = self._on_blanks([shape])
        if whole is None or [before for before, _ in whole.resizes] != [shape]:
            return None
        resize = whole.resizes[0][1]
        small = self._on_blanks([resize[:2]])
        if small is None or small.resizes or small.texts != whole.texts:
            return None
        others = (small.fields.keys() | whole.fields.keys()) - {_PIXELS}
        is_same = all(np.array_equal(small.fields.get(name, ()), whole.fields.get(name, ())) for name in others)
        return resize if is_same else None

    def sized(self, shape: Shape, whole: Fit, limits: Limits) -> Fit:
        """Straight to the size that the processor would go on to, where it has one, so that there is one resize."""
        fit = super().sized(shape, whole, limits)
        final = self.first_resize(fit[:2]) if fit != whole else None
        is_near = final and final.height * final.width < 2 * fit.height * fit.width  # else it would undo a row's limit
        return fit.at(*final[:2]) if final and is_near else fit

    def encode(self, decoded: np.ndarray, shape: Shape) -> Any:
        return decoded, shape

    def join(self, samples: list[list[Any]]) -> _Joined:
        try:
            texts, joined = self._run([[pixels for pixels, _ in items] for items in samples], self.uint8_options)
        except Exception as error:  # the processor itself then gives its result, or its own reason to refuse
            if is_the_machines(error):
                raise
            return _Joined(self._stock.join(samples))
        self._stock.check_predictions(texts, [[shape for _, shape in items] for items in samples])
        return joined

    def finish(self, joined: _Joined, device: BatchDevice) -> dict[str, torch.Tensor]:
        tensors = self._stock.finish(joined.finished, device)
        if not joined.pieces:
            return tensors
        if device.device.type != "cuda" or self._is_exact_on(device.device):
            return {_PIXELS: self._finish_pixels(joined.pieces, device), **tensors}
        on_cpu = self._finish_pixels(joined.pieces, BatchDevice())
        return {_PIXELS: device.upload(on_cpu.numpy()).to(device.dtype), **tensors}

    def view(self, decoded: np.ndarray, shape: Shape) -> list[tuple[str, np.ndarray | Playable]]:
        return self._stock.view(decoded, shape)

    def check_sizes(self, shapes: Shapes) -> None:
        """That language ranks predict the processor's tokens, for those who do not `join`."""
        for own in filter(None, shapes):
            if output := self._on_blanks(own):
                self._stock.check_predictions(output.texts, [own])

    def _on_blanks(self, shapes: Sequence[Shape]) -> BareOutput | None:
        try:
            return self._call.on_blanks(self._stock.prompt(len(shapes)), shapes)
        except Exception as error:  # the processor itself then gives its result, or its own reason to refuse
            if is_the_machines(error):
                raise
            return None

    def _measure(self, shapes: tuple[Shape, ...]) -> list[Expansion]:
        output = self._on_blanks(shapes)
        return self._stock.expansions(output.texts[0], output.fields) if output else self._stock.measure(shapes)

    def _text_alone(self, shape: Shape) -> str | None:
        """If an image's expansion is its text and no more."""
        output = self._on_blanks([shape])
        if output is None or self._stock.grids(output.fields):
            return None
        return self._stock.split(output.texts[0])[0]

    def _run(self, samples: Items, uint8_options: Mapping[str, Any] | None, **limit: int) -> tuple[list[str], _Joined]:
        """Without `uint8_options`, the processor normalises the pixels itself."""
        planes = [[torch.from_numpy(pixels).permute(2, 0, 1) for pixels in images] for images in samples]
        prompts = [self._stock.prompt(len(images)) for images in samples]
        output = self._call.run(prompts, planes, uint8_options is None, {**(uint8_options or {}), **limit})
        fields = {name: value for name, value in output.fields.items() if name not in self._dropped}
        pieces = [] if uint8_options is None else self._pieces(fields.pop(_PIXELS), output.unnormalised)
        finished = {name: widened(value).contiguous().numpy() for name, value in fields.items()}
        return output.texts, _Joined(finished, pieces)

    def _pieces(self, pixels: torch.Tensor | list[torch.Tensor], unnormalised: int) -> list[np.ndarray]:
        pieces = [pixels] if isinstance(pixels, torch.Tensor) else [image[None] for image in pixels]
        copies = getattr(self._settings, "temporal_patch_size", 1)  # an image stands for so many frames
        is_padded = sum(piece.numel() for piece in pieces) != copies * unnormalised
        # Its zeros could not be told from black pixels.
        if is_padded and self._normalised(_EVERY_VALUE)[..., 0].any():
            raise ValueError("it pads the pixels after normalising them")
        if any(piece.dtype != torch.uint8 for piece in pieces):
            raise ValueError("it leaves uint8 by itself")
        # NumPy turns interleaved colours into planes in half of torch's time.
        return [np.ascontiguousarray(piece.numpy()) for piece in pieces]

    def _finish_pixels(self, pieces: Sequence[np.ndarray], device: BatchDevice) -> torch.Tensor:
        counts, *others = zip(*(piece.shape for piece in pieces), strict=True)
        result = device.empty((sum(counts), *map(max, others)))
        for piece, out in zip(pieces, result.split(list(counts)), strict=True):
            for axis, size in enumerate(piece.shape):
                out, padding = out.split([size, out.shape[axis] - size], axis)
                padding.zero_()
            for source, destination in device.chunks(self._as_planes(device.upload(piece)), self._as_planes(out)):
                destination.copy_(self._normalised(source))
        return result

    def _as_planes(self, pixels: torch.Tensor) -> torch.Tensor:
        """A view of images, tiles or flat patches as count x 3 x height x width."""
        if self._has_planes:
            return pixels.view(-1, 3, *pixels.shape[-2:])
        return pixels.view(-1, 3, 1, pixels.shape[-1] // 3)

    def _normalised(self, planes: torch.Tensor) -> torch.Tensor:
        own = self._settings
        return own.rescale_and_normalize(
            planes, own.do_rescale, own.rescale_factor, own.do_normalize, own.image_mean, own.image_std
        )

    def _prove(self) -> Mapping[str, Any] | None:
        """The options under which the pixels can stay in uint8, or None if the processor must normalise them."""
        stock, shapes = self._stock, self.examples.proof
        samples = [list(map(_example, own)) for own in shapes]
        output = stock.run(samples, shapes)
        expected = media_fields(output)
        axes: Sequence[int] = getattr(expected.get(_PIXELS), "shape", ())
        self._has_planes = len(axes) > 3 and axes[-3] == 3  # told once, since a later count may be 3 by chance
        self._dropped: set[str] = set()  # the image processor's fields that the processor keeps to itself
        for row, own in enumerate(shapes):
            blank = self._call.on_blanks(stock.prompt(len(own)), own)
            self._dropped |= blank.fields.keys() - expected.keys()
            if stock.split(blank.texts[0]) != stock.split(stock.text_of(output, row)):
                raise ValueError("its text comes out differently")
        for options in ({}, _UNPADDED):
            try:
                self._check_pointwise()
                self._check_equal(samples, options, expected)
                return options
            except Exception as error:  # such as for an option or a method that this processor lacks
                if is_the_machines(error):
                    raise
                logger.debug("The pixels cannot stay in uint8 with the options %s: %r", options, error)
        self._check_equal(samples, None, expected)
        return None

    def _check_equal(self, samples: Items, options: Mapping[str, Any] | None, expected: Mapping[str, Any]) -> None:
        ours = self.finish(self._run(samples, options)[1], BatchDevice())
        for name in sorted(ours.keys() | expected.keys()):
            if name not in ours or name not in expected or not torch.equal(ours[name], widened(expected[name])):
                raise ValueError(f"its {name} come out differently")

    def _check_pointwise(self) -> None:
        """We normalise other chunks than the processor would."""
        if not torch.equal(self._normalised(_EVERY_VALUE)[..., 50:60], self._normalised(_EVERY_VALUE[..., 50:60])):
            raise ValueError("it normalises a pixel by the others")

    def _try_device(self, device: torch.device) -> bool:
        """A GPU rounds some calls differently, such as a division by a number."""
        is_exact = torch.equal(self._normalised(_EVERY_VALUE.to(device)).cpu(), self._normalised(_EVERY_VALUE))
        if not is_exact:
            logger.warning("%s would round the pixels unlike the processor, so they are finished on the CPU.", device)
        return is_exact


class LimitedImages(BareImages):
    """For processors that fill a limit of their own with any image, however small. A budget takes that limit's place.

    A fitted shape has the limit after its size. A call has just one, so such images are processed one by one.
    """

    def __init__(self, stock: ProcessorImages) -> None:
        self._is_tiled = is_a(stock.processor.image_processor, *_TILED)
        self._alone = functools.lru_cache(4096)(self._measure_alone)
        super().__init__(stock)

    def sized(self, shape: Shape, whole: Fit, limits: Limits) -> Fit:
        fit, most = super().sized(shape, whole, limits._replace(tokens=0)), limits.tokens
        if not most:
            return fit
        if self._is_tiled:  # several tiles come with one more, of the whole image
            return fit._replace(limit=min(max(most // self.count((64, 64, 1)) - 1, 1), _MOST_TILES))
        return fit._replace(limit=max(own for own in _SOFT_TOKENS if own <= max(most, _SOFT_TOKENS[0])))

    def measure(self, shapes: Sequence[Shape]) -> list[Expansion]:
        return list(map(self._alone, shapes)) if any(map(self._limit, shapes)) else super().measure(shapes)

    def join(self, samples: list[list[Any]]) -> _Joined:
        images = [image for own in samples for image in own]
        if not any(self._limit(shape) for _, shape in images):
            return super().join(samples)
        texts, runs = zip(*(self._run([[own]], self.uint8_options, **self._limit(s)) for own, s in images), strict=True)
        self._stock.check_predictions([text for (text,) in texts], [[shape] for _, shape in images])
        finished = {name: _joined_field(name, [run.finished[name] for run in runs]) for name in runs[0].finished}
        return _Joined(finished, [piece for run in runs for piece in run.pieces])

    def view(self, decoded: np.ndarray, shape: Shape) -> list[tuple[str, np.ndarray | Playable]]:
        planes = self._run([[decoded]], None, **self._limit(shape))[1].finished[_PIXELS]
        return self._stock.view_tiles(torch.from_numpy(planes), decoded)

    def _limit(self, shape: Shape) -> dict[str, int]:
        return {"max_patches" if self._is_tiled else "max_soft_tokens": shape[2]} if len(shape) > 2 else {}

    def _measure_alone(self, shape: Shape) -> Expansion:
        with refusing(self, [shape], RuntimeError, ZeroDivisionError):
            output = self._call.on_blanks(self._stock.prompt(1), [shape[:2]], **self._limit(shape))
        return self._stock.expansions(output.texts[0], output.fields)[0]


def _joined_field(name: str, arrays: list[np.ndarray]) -> np.ndarray:
    """Padded as the processor pads: a patch at position -1 is none."""
    widest, fill = np.max([own.shape for own in arrays], 0), -1 if name.endswith("position_ids") else 0
    paddings = ([(0, 0), *((0, lack) for lack in (widest - own.shape)[1:])] for own in arrays)
    return np.concatenate([np.pad(own, pad, constant_values=fill) for own, pad in zip(arrays, paddings, strict=True)])


def _example(shape: Shape) -> np.ndarray:
    """Noise with a black corner, which shows a processor that takes zeros for padding."""
    pixels = modalities()["images"].example(shape, None)
    pixels[: shape[0] // 2, : shape[1] // 2] = 0
    return pixels
