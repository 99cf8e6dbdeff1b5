"""`preview` writes one HTML page of samples as the model sees them."""

import argparse
import base64
import html
import io
import itertools
from collections import Counter
from pathlib import Path
from typing import Any

from PIL import Image
from tokenizers.decoders import DecodeStream

from ..chat_source.source import ChatSource
from ..chat_source.task import is_dropped
from ..errors import ConfigError, DataError
from ..index.selection import select_all
from ..models.family import Playable
from ..sources.user_functions import SampleSeed
from ..text.builder import SequenceBuilder
from ..text.sequence import TokenSequence
from ..workers.pool import running
from .console import printable
from .flags import read_settings
from .look_back import samples_of_step
from .run_config import config_of_run

_COUNT = 12
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'">
<title>mimo-loader preview</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; margin: 2em auto; max-width: 70em; padding: 0 1em; color: #1c2330 }}
section {{ border-top: 1px solid #ccd; padding: .5em 0 1em }}
h2 {{ font-size: 1em; margin: .3em 0; overflow-wrap: anywhere }}
h2 small, figcaption {{ color: #667; font-weight: normal }}
figure {{ display: inline-block; margin: 0 1em .5em 0; font-size: 85% }}
img, video {{ display: block; max-width: 100%; max-height: 22em; border: 1px solid #ccd }}
pre {{ white-space: pre-wrap; overflow-wrap: anywhere; margin: 0; line-height: 1.8 }}
pre > * {{ border-right: 1px solid #c4c9d6; unicode-bidi: isolate }}
mark {{ background: #b9f0c4; font-weight: bold }}
i {{ background: #dbe5ff; font-style: normal }}
.special {{ color: #7a2ca8; font-family: ui-monospace, monospace; text-decoration: underline }}
sup {{ color: #b05a00 }}
.bad {{ color: #b01818 }}
</style>
<h1>Samples as the model sees them</h1>
<p><mark>Supervised tokens</mark> are marked, with their <sup>weight</sup> unless it is 1.
<span class="special">Special tokens</span> are underlined, and <i>placeholders</i> are counted.</p>
{sections}
</html>
"""


def run(args: argparse.Namespace) -> None:
    settings = read_settings(args)
    config = config_of_run(settings)
    if args.step is not None:
        source, samples, truncating = samples_of_step(config, settings, args)
    elif args.checkpoint_dir:
        raise ConfigError("--checkpoint-dir has no effect without --step; pass that too.")
    else:
        source = ChatSource(config)
        samples = [(source.check_id(own), None) for own in args.sample_ids or _from_each_dataset(source, args.count)]
        truncating = frozenset(n for n, own in enumerate(source.datasets) if own.config.overlong == "truncate")
    page = _PAGE.format(sections="\n".join(_section(source, *sample, truncating) for sample in samples))
    try:
        Path(args.output).write_text(page, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {args.output}: {error.strerror}; choose another --output.") from error
    shown, datasets = {source.number_of(sample_id) for sample_id, _ in samples}, len(source.datasets)
    origin = f", from {len(shown)} of the {datasets} datasets," if datasets > 1 else ""
    print(f"Wrote {len(samples)} samples{origin} to {args.output}.")


def _from_each_dataset(source: ChatSource, count: int | None) -> list[int]:
    """The datasets take turns, whatever their size, and each one's samples are spread over its rows."""
    if count is not None and count < 1:
        raise ConfigError(f"--count {count} would show no sample; ask for at least one.")
    with running(source) as run_tasks:
        selections = select_all(source.reader, run_tasks)
    kept = [own.kept if own else range(rows) for own, rows in zip(selections, source.lengths, strict=True)]
    turns = (number for turn in range(max(map(len, kept))) for number, own in enumerate(kept) if turn < len(own))
    shares = Counter(itertools.islice(turns, count or max(_COUNT, len(kept))))
    return [
        source.first_ids[number] + int(kept[number][step * len(kept[number]) // share])
        for number, share in shares.items()
        for step in range(share)
    ]


def _section(source: ChatSource, sample_id: int, seed: SampleSeed | None, truncating: frozenset[int]) -> str:
    reader, number = source.reader, source.number_of(sample_id)
    dataset, row = reader.catalog.locate(sample_id)
    label = f" of {_text(source.labels[number])}" if len(source.datasets) > 1 or dataset.config.label else ""
    title = f"Sample {sample_id}{label} <small>{_text(dataset.describe(row))}"
    try:
        sample = reader.read(sample_id, dataset.stored.get(row), truncate=number in truncating, seed=seed)
        decoded = [reader.decode(sample, item) for item in range(len(sample.media))]
    except DataError as fault:
        verdict = f"{'Dropped' if is_dropped(fault, dataset) else 'Bad sample'}: {_text(str(fault))}"
        return f'<section><h2>{title}</small></h2><p class="bad">{verdict}</p></section>'

    facts = [f"schema {sample.schema}", f"{sample.tokens} tokens, {sample.supervised_tokens} supervised"]
    if sample.truncated:
        facts.append(f"truncated ({', '.join(sample.truncated)})")
    if sample.is_shrunk:
        facts.append("shrunk to fit")
    if sample.unread:
        facts.append(f"not read: {', '.join(sample.unread)}")
    figures = [
        _figure(f"{reader.modalities[span.modality].noun} {number}, {label}", pixels)
        for number, span in enumerate(sample.spans, 1)
        for label, pixels in reader.processor.family.adapters[span.modality].view(decoded[span.item], span.shape)
    ]
    heading = f"<h2>{title}; {_text('; '.join(facts))}</small></h2>"
    texts = [f"<pre>{_tokens(reader.processor.builder, sequence)}</pre>" for sequence in sample.sequences]
    if len(texts) > 1:
        is_pair = reader.config.objective == "preference"
        names = ["Chosen", "Rejected"] if is_pair else [f"Sequence {n + 1} of {len(texts)}" for n in range(len(texts))]
        texts = [f"<h3>{name}</h3>{text}" for name, text in zip(names, texts, strict=True)]
    return f"<section>{heading}{''.join(figures + texts)}</section>"


def _figure(label: str, pixels: Any) -> str:
    """Of a picture, or of a clip."""
    if isinstance(pixels, Playable):
        kind = pixels.content_type.partition("/")[0]
        source = f"data:{pixels.content_type};base64,{base64.b64encode(pixels.content).decode()}"
        return f'<figure><{kind} controls src="{source}"></{kind}><figcaption>{label}</figcaption></figure>'
    stored = io.BytesIO()
    Image.fromarray(pixels).save(stored, "JPEG", quality=90)
    source = f"data:image/jpeg;base64,{base64.b64encode(stored.getvalue()).decode()}"
    caption = f"{label}: {pixels.shape[1]} x {pixels.shape[0]}"
    return f'<figure><img src="{source}" alt="{label}"><figcaption>{caption}</figcaption></figure>'


def _tokens(builder: SequenceBuilder, sequence: TokenSequence) -> str:
    stream, pieces = DecodeStream(skip_special_tokens=False), []  # it joins the tokens of one character
    special = {token for token, added in builder.backend.get_added_tokens_decoder().items() if added.special}
    pairs = zip(sequence.ids.tolist(), sequence.weights.tolist(), strict=True)
    for weight, stretch in itertools.groupby(pairs, lambda pair: pair[1]):
        if weight not in (0, 1):
            pieces.append(f"<sup>&times;{weight:g}</sup>")
        for token, run in itertools.groupby(token for token, _ in stretch):
            texts = [_text(stream.step(builder.backend, token) or "") for _ in run]
            tag, style = "mark" if weight else "span", ' class="special"' if token in special else ""
            if token in builder.placeholder_ids.values():
                pieces.append(f"<i>{texts[-1]} &times; {len(texts)}</i>")
            else:
                pieces += [f"<{tag}{style}>{text}</{tag}>" for text in texts if text]
    return "".join(pieces)


def _text(text: str) -> str:
    return html.escape(printable(text))
