"""Sound: its length from its packets, and its samples as mono at the model's rate, of exactly that length."""

import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..config import LoaderConfig
from ..errors import DecodingRankFault, EveryRankFault
from ..sources.conversation import malformed
from ..sources.media_files import EncodedMedia
from . import Modality, Shape
from .containers import Damaged, best_stream, check_length, import_av, no_content, opened, packets

_SEEK_MARGIN = 1.0  # seconds before a clip, for the decoder to settle
_MISSING = 0.5  # seconds that decoding may fall short by, before that is damage


class AudioHeader(NamedTuple):
    samples: int
    rate: int

    @property
    def shape(self) -> Shape:
        return self.samples, self.rate


class SoundRequest(NamedTuple):
    rate: int
    samples: int  # from the clip's start


def samples_at(shape: Shape, rate: int) -> int:
    return -(-shape[0] * rate // shape[1])


class Audio(Modality):
    name = noun = "audio"
    columns = ("audios", "audio")
    column_words = "audio|speech|sound|wav|voice"
    suffixes = (".wav", ".mp3", ".flac", ".ogg", ".m4a", ".opus", ".aac", ".wma", ".aiff")
    signature = re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3|....ftypM4A", re.DOTALL)
    is_timed = True
    dimensions = ("samples", "rate")

    def is_decoded(self, value: Any) -> bool:
        """As `datasets` gives it: samples with their rate, or a decoder."""
        with_rate = isinstance(value, Mapping) and value.get("array") is not None and "sampling_rate" in value
        return with_rate or hasattr(value, "get_all_samples")

    def measure(self, item: EncodedMedia, config: LoaderConfig) -> AudioHeader:
        if item.decoded is not None:
            wave, rate = _in_memory(item.decoded)
            total = len(wave)
        else:
            with opened(item, self.noun, EveryRankFault) as container:
                total, rate = _count_samples(container, item.clip.end)
        stop = total if item.clip.end is None else min(total, round(item.clip.end * rate))
        samples = stop - round((item.clip.start or 0) * rate)
        if samples <= 0:
            raise no_content(item, self.noun)
        check_length(item, self.noun, samples / rate)
        if samples >> 32:
            raise EveryRankFault("too large", f"{item.name} has {samples:,} samples; give a start and an end")
        return AudioHeader(samples, rate)

    def decode(
        self, item: EncodedMedia, header: AudioHeader, config: LoaderConfig, request: SoundRequest
    ) -> np.ndarray:
        """Float32. The measured length rules, so the sound is cut or padded to it."""
        first = round((item.clip.start or 0) * header.rate)
        if item.decoded is not None:
            wave = _in_memory(item.decoded)[0][first : first + header.samples]
            return _fitted(_resampled([wave], header.rate, request.rate), request)[0]
        with opened(item, self.noun, DecodingRankFault) as container:
            pieces = _between(_mono_pieces(container, first, header.rate), first, first + header.samples)
            wave, found = _fitted(_resampled(pieces, header.rate, request.rate), request)
            if found < request.samples - _MISSING * request.rate or not np.isfinite(wave).all():
                raise Damaged(f"only {found / request.rate:.1f} of its {request.samples / request.rate:.1f} s decode")
        return wave

    def blank(self, shape: Shape, config: LoaderConfig, request: SoundRequest) -> np.ndarray:
        return np.zeros(request.samples, np.float32)

    def example(self, shape: Shape, request: SoundRequest) -> np.ndarray:
        return np.sin(np.arange(request.samples, dtype=np.float64) ** 1.5 / 300).astype(np.float32) / 2


MODALITY = Audio()


def _count_samples(container: Any, until: float | None) -> tuple[int, int]:
    stream = best_stream(container, "audio")
    rate, ticks, skipped = stream.codec_context.sample_rate, 0, 0
    if not rate:
        raise Damaged("it has no sample rate")
    origin = (stream.start_time or 0) * stream.time_base
    for packet in packets(container, stream, None if until is None else origin + until):
        ticks += packet.duration or 0
        if packet.has_sidedata("skip_samples"):  # an encoder's delay, and its padding at the end
            skipped += sum(struct.unpack_from("<II", bytes(packet.get_sidedata("skip_samples"))))
    return round(ticks * stream.time_base * rate) - skipped, rate


def _mono_pieces(container: Any, first: int, rate: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each frame's first sample and its samples, from a little before `first` on."""
    stream = best_stream(container, "audio")
    origin, place = stream.start_time or 0, None
    if first > 2 * _SEEK_MARGIN * rate and container.format.name.startswith(("mov", "wav", "flac")):  # exact times
        container.seek(origin + int((first / rate - _SEEK_MARGIN) / stream.time_base), stream=stream)
    else:
        place = 0
    for frame in container.decode(stream):
        if frame.sample_rate != rate:
            raise Damaged(f"its rate changes from {rate} to {frame.sample_rate}")
        if place is None:
            place = round((frame.pts - origin) * stream.time_base * rate)
        yield place, _mono(frame)
        place += frame.samples


def _mono(frame: Any) -> np.ndarray:
    values = frame.to_ndarray()
    channels = _as_floats(values if frame.format.is_planar else values.reshape(frame.samples, -1).T)
    return channels[0] if len(channels) == 1 else channels.mean(axis=0, dtype=np.float32)


def _as_floats(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    half = 1 << (8 * values.dtype.itemsize - 1)
    return (values.astype(np.float32) - (half if values.dtype.kind == "u" else 0)) / np.float32(half)


def _between(pieces: Iterable[tuple[int, np.ndarray]], first: int, stop: int) -> Iterator[np.ndarray]:
    for place, wave in pieces:
        if place >= stop:
            return
        if place + len(wave) > first:
            yield wave[max(0, first - place) : stop - place]


def _resampled(pieces: Iterable[np.ndarray], rate: int, wanted: int) -> Iterator[np.ndarray]:
    if rate == wanted:
        yield from pieces
        return
    av = import_av("audio")
    resampler = av.AudioResampler("flt", "mono", wanted)
    for wave in pieces:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(wave)[None], "flt", "mono")
        frame.sample_rate = rate
        yield from (made.to_ndarray()[0] for made in resampler.resample(frame))
    yield from (made.to_ndarray()[0] for made in resampler.resample(None))


def _fitted(pieces: Iterable[np.ndarray], request: SoundRequest) -> tuple[np.ndarray, int]:
    """The wanted number of samples, and how many of them were there."""
    wave, found = np.zeros(request.samples, np.float32), 0
    for piece in pieces:
        kept = piece[: request.samples - found]
        wave[found : found + len(kept)] = kept
        found += len(kept)
        if found == request.samples:
            break
    return wave, found


def _in_memory(value: Any) -> tuple[np.ndarray, int]:
    if hasattr(value, "get_all_samples"):
        decoded = value.get_all_samples()
        value = {"array": decoded.data, "sampling_rate": decoded.sample_rate}
    if not isinstance(value, Mapping):
        raise malformed("the audio is an array without its rate; give it as {'array': ..., 'sampling_rate': ...}")
    try:
        wave, rate = np.asarray(value["array"]), int(value["sampling_rate"])
    except (TypeError, ValueError):
        wave, rate = np.empty(0), 0
    if (
        rate <= 0
        or wave.ndim not in (1, 2)
        or wave.dtype.name not in ("float64", "float32", "float16", "int16", "int32")
    ):
        raise malformed("the audio must be an array of floats or of 16- or 32-bit samples, with a positive rate")
    if not np.isfinite(wave).all():
        raise malformed("the audio has samples that are not numbers; mend or remove it")
    wave = _as_floats(wave)
    return (wave if wave.ndim == 1 else wave.mean(axis=int(np.argmin(wave.shape)), dtype=np.float32)), rate
