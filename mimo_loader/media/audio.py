"""Sound: its length from its packets, and its samples as mono at the model's rate, of exactly that length."""

import math
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..config import LoaderConfig
from ..errors import DecodingRankFault, EveryRankFault, malformed
from ..storage.digests import AUDIO_SUFFIXES
from . import Modality, Shape
from .container_checks import Damaged
from .containers import best_stream, check_length, first_frame_time, import_av, no_content, opened, packets
from .files import EncodedMedia

_SEEK_MARGIN = 1.0  # seconds before a clip, for the decoder to settle
_JITTER = 0.05  # seconds by which time stamps may be off, before that is a gap
_MISSING = 0.5  # seconds that decoding may fall short by, before that is damage
_LOUDEST = 16  # 24 dB over full scale, which leaves room for mixes and for codecs that overshoot
_RESCALE = "divide them by their full scale, such as 32,768"


class AudioHeader(NamedTuple):
    samples: int
    rate: int
    origin: float = 0  # the time on the file's clock from which a clip's times count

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
    suffixes = AUDIO_SUFFIXES
    signature = re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3|....ftypM4A|NIST_1A", re.DOTALL)
    path_tag, other_tags = "audio", ("speech", "sound")
    is_timed = True
    dimensions = ("samples", "rate")

    def is_decoded(self, value: Any) -> bool:
        """As `datasets` gives it: samples with their rate, or a decoder."""
        with_rate = isinstance(value, Mapping) and value.get("array") is not None and "sampling_rate" in value
        return with_rate or hasattr(value, "get_all_samples")

    def measure(self, item: EncodedMedia, config: LoaderConfig) -> AudioHeader:
        header = measure_sound(item, item.is_carried)
        samples, rate = header.shape
        if samples <= 0:
            raise no_content(item, self.noun)
        check_length(item, self.noun, samples / rate)
        if samples >> 32:
            raise EveryRankFault("too large", f"{item.name} has {samples:,} samples; give a start and an end")
        return header

    def decode(
        self, item: EncodedMedia, header: AudioHeader, config: LoaderConfig, request: SoundRequest
    ) -> np.ndarray:
        """Float32. The measured length rules, so the sound is cut or padded to it."""
        first = round((item.clip.start or 0) * header.rate)
        if item.decoded is not None:
            wave = _in_memory(item.decoded)[0][first : first + header.samples]
            return _cut_or_padded(_resampled([wave], header.rate, request.rate), request)[0]
        with opened(item, self.noun, DecodingRankFault) as container:
            pieces = _between(_mono_pieces(container, first, header), first, first + header.samples)
            wave, found = _cut_or_padded(_resampled(pieces, header.rate, request.rate), request)
            if found < request.samples - _MISSING * request.rate or not np.isfinite(wave).all():
                raise Damaged(f"only {found / request.rate:.1f} of its {request.samples / request.rate:.1f} s decode")
            if wrong := _wrong_scale(wave):  # a lossy codec can hold any scale too
                raise Damaged(wrong, _RESCALE)
        return wave

    def blank(self, shape: Shape, config: LoaderConfig, request: SoundRequest) -> np.ndarray:
        return np.zeros(request.samples, np.float32)

    def example(self, shape: Shape, request: SoundRequest) -> np.ndarray:
        return np.sin(np.arange(request.samples, dtype=np.float64) ** 1.5 / 300).astype(np.float32) / 2


MODALITY = Audio()


class _Clock:
    """Where each packet or frame starts. Stamps that jump back, as in joined files, go on from the last end."""

    def __init__(self, stream: Any) -> None:
        self._tick, self._shift, self.end = float(stream.time_base), 0.0, -math.inf

    def start_of(self, stamp: int | None, seconds: float) -> float:
        start = max(self.end, 0) if stamp is None else stamp * self._tick + self._shift
        if start < self.end - _JITTER:
            self._shift, start = self._shift + self.end - start, self.end
        self.end = start + seconds
        return start


def measure_sound(item: EncodedMedia, with_frames: bool) -> AudioHeader:
    """Its count is 0 or less for a clip past its end. `with_frames`, times count from the video's first frame."""
    clip, origin = item.clip, None
    if item.decoded is not None:
        wave, rate = _in_memory(item.decoded)
        total = len(wave)
    else:
        if with_frames:
            with opened(item, "video", EveryRankFault) as container:
                origin = first_frame_time(container, best_stream(container, "video"))
        with opened(item, "audio", EveryRankFault) as container:
            total, rate, origin = _count_samples(container, origin, clip.end)
    stop = total if clip.end is None else min(total, round(clip.end * rate))
    return AudioHeader(stop - round((clip.start or 0) * rate), rate, origin or 0)


def _count_samples(container: Any, origin: float | None, until: float | None) -> AudioHeader:
    """By time stamps, since some containers round each packet's duration."""
    stream = best_stream(container, "audio")
    rate, tick, clock, end = stream.codec_context.sample_rate, float(stream.time_base), _Clock(stream), -math.inf
    if not rate:
        raise Damaged("it has no sample rate")
    length, stores_floats = 0, stream.codec_context.name.startswith("pcm_f")
    for packet in packets(container, stream):
        for frame in packet.decode() if stores_floats else ():  # it is only a copy, and so every rank sees a fault
            if wrong := _wrong_scale(frame.to_ndarray()):
                raise Damaged(wrong, _RESCALE)
        before, length = length, packet.duration or 0
        start, delay, padding = clock.start_of(packet.pts, length * tick), 0, 0
        if packet.has_sidedata("skip_samples"):  # what an encoder adds at each end
            delay, padding = struct.unpack_from("<II", bytes(packet.get_sidedata("skip_samples")))
        if origin is None:
            origin = max(start + delay / rate, start if stream.start_time is None else stream.start_time * tick)
        if not packet.is_discard:
            end = clock.end - (0 if length < before else padding / rate)  # a shorter last packet leaves it out
        if until is not None and end > origin + until:
            break
    return AudioHeader(0, rate) if origin is None else AudioHeader(round(max(end - origin, 0) * rate), rate, origin)


def _mono_pieces(container: Any, first: int, header: AudioHeader) -> Iterator[tuple[int, np.ndarray]]:
    """Each frame's first sample and its samples, from a little before `first` on."""
    stream, rate = best_stream(container, "audio"), header.rate
    clock, place = _Clock(stream), None
    if first > 2 * _SEEK_MARGIN * rate and container.format.name.startswith(("mov", "wav", "flac")):  # exact times
        container.seek(int((header.origin + first / rate - _SEEK_MARGIN) / stream.time_base), stream=stream)
    else:
        place = 0
    for frame in container.decode(stream):
        if frame.sample_rate != rate:
            raise Damaged(f"its rate changes from {rate} to {frame.sample_rate}")
        stamped = round((clock.start_of(frame.pts, frame.samples / rate) - header.origin) * rate)
        if place is None or abs(stamped - place) > _JITTER * rate:
            place = stamped
        yield place, _mono(frame)
        place += frame.samples


def _mono(frame: Any) -> np.ndarray:
    values = frame.to_ndarray()
    channels = _as_floats(values if frame.format.is_planar else values.reshape(frame.samples, -1).T)
    return channels[0] if len(channels) == 1 else channels.mean(axis=0, dtype=np.float32)


def _wrong_scale(values: np.ndarray) -> str | None:
    peak = float(np.abs(values).max(initial=0)) if values.dtype.kind == "f" else 0
    return f"its samples are floats that reach {peak:,.0f}, and must be from -1 to 1" if peak > _LOUDEST else None


def _as_floats(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    half = 1 << (8 * values.dtype.itemsize - 1)
    return (values.astype(np.float32) - (half if values.dtype.kind == "u" else 0)) / np.float32(half)


def _between(pieces: Iterable[tuple[int, np.ndarray]], first: int, stop: int) -> Iterator[np.ndarray]:
    """The samples from `first` to `stop`, with silence in the gaps."""
    done = first
    for place, wave in pieces:
        while done < min(place, stop):
            silence = np.zeros(min(place - done, stop - done, 1 << 16), np.float32)
            done += len(silence)
            yield silence
        if done >= stop:
            return
        if len(kept := wave[done - place : stop - place]):
            done += len(kept)
            yield kept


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


def _cut_or_padded(pieces: Iterable[np.ndarray], request: SoundRequest) -> tuple[np.ndarray, int]:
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
    if wrong := _wrong_scale(wave):
        raise malformed(f"the audio is not scaled: {wrong}; {_RESCALE}")
    if wave.dtype == np.int32 and wave.any() and -(1 << 15) <= wave.min() <= wave.max() < 1 << 15:
        raise malformed("the audio has 16-bit values in an int32 array, where they are silence; give it as int16")
    wave = _as_floats(wave)
    return (wave if wave.ndim == 1 else wave.mean(axis=int(np.argmin(wave.shape)), dtype=np.float32)), rate
