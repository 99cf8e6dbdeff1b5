"""Qwen2.5-Omni and Qwen3-Omni: Qwen-VL's patches and Whisper's features, with a video's sound between its frames."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ...media import Shape
from ...media.containers import MAX_SECONDS
from ...text.sequence import Expansion, GridPositions, TokenSequence
from ..family import AdapterFactory, Family, Items, Shapes, is_a
from ..images import grid_positions
from .qwen_vl import Qwen2Video, QwenVL
from .whisper_audio import WhisperAudio


def family_for(processor: Any) -> type[Family] | None:
    if is_a(processor, "Qwen3OmniMoeProcessor"):
        return Qwen3Omni
    return QwenOmni if is_a(processor, "Qwen2_5OmniProcessor") else None


class QwenOmni(QwenVL):
    interleaves_sound = True
    position_models: ClassVar[tuple[str, ...]] = ("qwen2_5_omni", "qwen2_5_omni_thinker")

    def offers(self) -> dict[str, list[AdapterFactory]]:
        return {**super().offers(), "video": [OmniVideo], "audio": [OmniAudio]}

    def overrules_positions(self, sequences: Sequence[TokenSequence]) -> bool:
        """The model's own fail where one video is silent and one is not."""
        return self.config.use_audio_in_video


class Qwen3Omni(QwenOmni):
    position_type = np.float32
    position_models = ("qwen3_omni_moe", "qwen3_omni_moe_thinker")

    def offers(self) -> dict[str, list[AdapterFactory]]:
        return {**super().offers(), "video": [Omni3Video], "audio": [Omni3Audio]}


class OmniAudio(WhisperAudio):
    pads_less = True


class Omni3Audio(OmniAudio):
    """It has no window. In a batch the processor lets a clip's length depend on the longest, so each is taken alone."""

    examples = OmniAudio.examples._replace(proof=([(19_753, 16_000)], [(100_001, 44_100)]), proved_apart=True)

    def __init__(self, family: Family) -> None:
        super().__init__(family)
        self.window, self._chunk = MAX_SECONDS * self.rate, 2 * getattr(self.processor, "n_window", 50)

    def frames_for(self, samples: int) -> int:
        return samples // self.hop

    def tokens_for(self, frames: int) -> int:
        whole, rest = divmod(frames, self._chunk)
        return 13 * whole + -(-rest // 8)

    def padded(self, samples: int) -> int:
        return samples


class OmniVideo(Qwen2Video):
    """The processor believes whatever rate it is told, one for each call. Here each video has its true one."""

    examples = Qwen2Video.examples._replace(proof=[[shape] for shape in Qwen2Video.examples.proof[0]])
    positions_per_second: ClassVar[float] = 25

    def __init__(self, family: Family) -> None:
        super().__init__(family)
        self.seconds_name = "video_second_per_grid"
        usual = getattr(self.processor, "position_id_per_seconds", self.positions_per_second)
        self.per_second = family.model_config.get("position_id_per_seconds", usual)

    def as_arguments(self, texts: list[str], samples: Items, shapes: Shapes) -> dict[str, Any]:
        told = {"fps": self.depth / self.seconds(shapes[0][0]), "size": dict(self.video_processor.size)}
        return {**super().as_arguments(texts, samples, shapes), **told}

    def measure_one(self, shape: Shape) -> Expansion:
        positions = self._positions(shape)
        return Expansion(self.marker * positions.shape[1], (GridPositions(0, positions, positions.max() + 1),))

    def measure_carrying(self, shape: Shape, carried: Shape) -> Expansion:
        audio = self.family.adapters["audio"]
        sound = audio.measure([carried])[0]
        seen = self._positions(shape)
        heard = np.tile(np.arange(len(sound.text) // len(audio.marker), dtype=seen.dtype), (3, 1))
        pieces = self.interleave(seen[0], heard.shape[1])
        text = "".join((audio.marker if is_sound else self.marker) * len(own) for is_sound, own in pieces)
        in_turn = [(heard if is_sound else seen)[:, own.start : own.stop] for is_sound, own in pieces]
        brackets = (self.processor.audio_bos_token, self.processor.audio_eos_token)
        return Expansion(text.join(brackets), (self.joint_grid(in_turn),), sound.is_cut)

    def interleave(self, times: np.ndarray, sounds: int) -> list[tuple[bool, range]]:
        """Stretches of the video's tokens and of the sound's, in turn: here, two seconds of each."""
        size = int(self.per_second * getattr(self.processor, "seconds_per_chunk", 2.0))
        pairs = itertools.zip_longest(_chunks(times.tolist(), size), _chunks(range(sounds), size))
        return [(bool(is_sound), own) for pair in pairs for is_sound, own in enumerate(pair) if own]

    def joint_grid(self, pieces: list[np.ndarray]) -> GridPositions:
        """The sound's brackets have the positions of the video's, and the text goes on from the last piece."""
        after = pieces[-1].max() + 1
        return GridPositions(0, np.hstack([np.full((3, 1), -1), *pieces, np.full((3, 1), after)]), after, lead=1)

    def _positions(self, shape: Shape) -> np.ndarray:
        grids, rows, columns = self.grid(shape)
        times = np.arange(grids, dtype=np.float32) * np.float32(self.seconds(shape)) * np.float32(self.per_second)
        return grid_positions(times.astype(self.family.position_type), rows, columns)


class Omni3Video(OmniVideo):
    usual_rate, positions_per_second = 1.0, 13.0

    def interleave(self, times: np.ndarray, sounds: int) -> list[tuple[bool, range]]:
        """Token by token, by time."""
        is_sound = np.argsort(np.concatenate([times, np.arange(sounds)]), kind="stable") >= len(times)
        pieces, taken = [], [0, 0]
        for kind, run in itertools.groupby(is_sound.tolist()):
            count = sum(1 for _ in run)
            pieces.append((kind, range(taken[kind], taken[kind] + count)))
            taken[kind] += count
        return pieces

    def joint_grid(self, pieces: list[np.ndarray]) -> GridPositions:
        return GridPositions(0, np.hstack(pieces), pieces[-1].max() + 1)


def _chunks(times: Sequence[float], size: int) -> list[range]:
    """As the processor cuts them: one cut at most for each token, when its time has reached the next chunk's."""
    starts = [0]
    for number, time in enumerate(times):
        if time >= len(starts) * size:
            starts.append(number)
    return list(itertools.starmap(range, itertools.pairwise([*starts, len(times)])))
