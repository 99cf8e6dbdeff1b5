"""Opens a file of video or sound with PyAV. It is read by range, and can make nothing else be opened."""

import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import DataError, EveryRankFault, MimoLoaderError, SampleFault, malformed
from ..storage.files import ReadAhead, open_stream
from .container_checks import Damaged, Losses, check_slices, check_whole
from .files import EncodedMedia

MAX_BYTES = 64 << 30
MAX_SECONDS = 12 * 3600  # of the part that is used
# Playlists and the like, which name further files or URLs, are not among these.
_FORMATS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,gif,wav,w64,mp3,flac,aac,aiff,caf,au,amr,nistsphere"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_WAV_OPTIONS = {**_OPTIONS, "max_probe_packets": "1"}  # FFmpeg would search plain samples for a hidden codec
_STATE_THEIR_LENGTH = ("mov", "matroska", "flac")  # others estimate it
_RESYNC = ("matroska", "flac", "flv")  # these go on after what they cannot parse
# Without "explode", a decoder conceals damage. H.264's marks the frame instead, and would also stop at broken metadata.
_ERROR_DETECTION = {"h264": "0", "flac": "crccheck+explode"}


class _Reader(io.RawIOBase):
    """FFmpeg takes a failed read for damage, or for the file's end, so the true error is kept."""

    def __init__(self, item: EncodedMedia) -> None:
        content, self._size, self.failure = item.content, item.size, None
        if isinstance(content, bytes):
            self._stream: Any = io.BytesIO(content)
        else:
            self._stream = ReadAhead(content) if content.remote else open_stream(content)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(max(offset, 0) if whence == io.SEEK_SET else offset, whence)

    def read(self, size: int = -1) -> bytes:
        try:
            return b"" if self.failure else self._stream.read(size)
        except BaseException as error:
            self.failure = error  # type: ignore[assignment]
            return b""

    def read_at(self, offset: int, size: int) -> bytes:
        """Unlike `read`, it gives fewer bytes only at the file's end."""
        self.seek(min(offset, self._size))
        data = b""
        while len(data) < size and (piece := self.read(size - len(data))):
            data += piece
        return data


def import_av(noun: str) -> Any:
    try:
        import av
    except ImportError:
        raise DataError(f"the row has {noun}, which needs PyAV; run: pip install 'mimo-loader[av]'") from None
    return av


@contextlib.contextmanager
def opened(item: EncodedMedia, noun: str, fault: type[SampleFault]) -> Iterator[Any]:
    """The container. An error of FFmpeg's within becomes the `fault`, unless this machine is to blame."""
    av = import_av(noun)
    if item.decoded is not None:
        raise malformed(f"the {noun} is a {type(item.decoded).__name__}; give its file or bytes")
    if item.size > MAX_BYTES:
        raise EveryRankFault(
            "too large", f"{item.name} has {item.size:,} bytes, and the limit is {MAX_BYTES:,}; cut it"
        )
    reader = _Reader(item)
    try:
        try:
            if fault is EveryRankFault:  # as it is measured, which comes before any decoding
                check_whole(reader.read_at, item.size)
            options = _WAV_OPTIONS if reader.read_at(8, 4) == b"WAVE" else _OPTIONS
            reader.seek(0)
            tags = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}  # later ones always do
            with av.open(reader, "r", options=options, buffer_size=1 << 16, **tags) as container:
                yield container
        finally:
            if reader.failure:
                raise reader.failure
    except MimoLoaderError:
        raise
    except Exception as error:
        # FFmpeg speaks of damage with the system's error numbers, so only its lack of memory is the machine's.
        if not isinstance(error, av.FFmpegError | Damaged) or isinstance(error, MemoryError):
            raise DataError(
                f"this machine's decoder failed on the {noun} {item.name}: {error!r}; check PyAV and memory"
            ) from error
        damage = error if isinstance(error, Damaged) else Damaged(error.strerror)
        raise fault(f"unreadable {noun}", f"the {noun} {item.name} cannot be read: {damage}") from None


def best_stream(container: Any, kind: str) -> Any:
    """As FFmpeg chooses among several. It decodes on the calling thread, since workers are the parallelism."""
    stream = container.streams.best(kind)
    if stream is None or stream.disposition & stream.disposition.attached_pic:  # a cover is no video
        raise Damaged(f"it has no {kind} stream")
    if stream.codec_context is None:
        raise Damaged(f"its {kind} codec is not known")
    stream.codec_context.thread_count = 1
    stream.codec_context.options = {"err_detect": _ERROR_DETECTION.get(stream.codec_context.name, "explode")}
    return stream


def packets(container: Any, stream: Any) -> Iterator[Any]:
    """A stream's packets. A file that ends too early, or that has lost some, is damaged."""
    name, ends, count = container.format.name, dict[Any, int](), 0
    losses = Losses(stream) if name.startswith(_RESYNC) else None
    for packet in container.demux():
        if not packet.size:
            continue
        if packet.is_corrupt and name.startswith((*_STATE_THEIR_LENGTH, "flv")):
            raise Damaged("it is cut short")
        time, own = packet.dts if packet.pts is None else packet.pts, packet.stream
        if losses:
            losses.check(packet, ends.get(stream))
        if time is not None:
            ends[own] = max(ends.get(own, 0), time + (packet.duration or 0))
        if own is stream:
            if not count and not packet.is_keyframe and _is_listed_as_first_keyframe(packet):
                raise Damaged("its first frame is damaged")  # the frames up to the next keyframe would be left out
            count += 1
            yield packet
    if losses and name.startswith("matroska") and not container.duration:
        losses.check_end(container.size)
    if name == "avi" and stream.type == "video" and count < (listed := sum(e.size > 0 for e in stream.index_entries)):
        raise Damaged(f"only {count} of its {listed} frames are found")
    # An MP3 whose encoder noted its delay has a note of its length too.
    if container.duration and (name.startswith(_STATE_THEIR_LENGTH) or (name == "mp3" and stream.start_time)):
        stated, reached = container.duration / 1e6, max((end * own.time_base for own, end in ends.items()), default=0)
        if reached < stated - (0.001 if name == "flac" else max(0.25, stated / 20)):
            raise Damaged(f"it is cut short, at {float(reached):.1f} of {stated:.1f} s")


def _is_listed_as_first_keyframe(packet: Any) -> bool:
    listed = itertools.islice(packet.stream.index_entries, 1) if packet.stream.type == "video" else ()
    return any(entry.is_keyframe and entry.size and entry.timestamp == packet.dts for entry in listed)


def decode_packet(packet: Any) -> list[Any]:
    """Its frames. One that is not wanted is checked too, since later ones are built on it."""
    check_slices(packet)
    frames = packet.decode()
    if any(frame.is_corrupt for frame in frames):
        raise Damaged("a frame is damaged")
    return frames


def from_first_keyframe(video_packets: Iterable[Any]) -> Iterator[Any]:
    """Without the frames that are shown before it, which cannot be decoded. A capture may begin anywhere."""
    rest = itertools.dropwhile(lambda packet: not packet.is_keyframe, video_packets)
    for first in itertools.islice(rest, 1):
        yield first
        begins = first.pts
        for packet in rest:
            if begins is None or packet.pts is None or packet.pts >= begins:
                yield packet
            if packet.is_keyframe:
                break
        yield from rest


def first_frame_time(container: Any, stream: Any) -> float:
    """In seconds of the file's clock. It reads the first packets."""
    first = next(from_first_keyframe(packets(container, stream)), None)
    return shown_from(stream, None if first is None else first.pts) * float(stream.time_base)


def shown_from(stream: Any, first_keyframe: int | None) -> int:
    """An edit list may start later than the first keyframe."""
    return max((time for time in (stream.start_time, first_keyframe) if time is not None), default=0)


def check_length(item: EncodedMedia, noun: str, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise EveryRankFault(
            "too large", f"the {noun} {item.name} is over {MAX_SECONDS // 3600} hours long; give a start and an end"
        )


def no_content(item: EncodedMedia, noun: str) -> EveryRankFault:
    where = f" from {item.clip.start:g} s on" if item.clip.start else ""
    return EveryRankFault(f"unreadable {noun}", f"the {noun} {item.name} has nothing{where}; mend or remove the row")
