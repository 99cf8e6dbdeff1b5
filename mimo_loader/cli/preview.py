"""Write one HTML page of samples as the model sees them."""

import argparse
import base64
import html
import io
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import ConfigError, DataError
from .console import printable
from .flags import read_settings, with_demo_parts

if TYPE_CHECKING:
    from ..prepare.pipeline import Pipeline
    from ..prepare.sample import Sample
    from ..prepare.sample_builder import SampleBuilder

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


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", default="preview.html", metavar="FILE", help="where to write (preview.html)")
    parser.add_argument("--count", type=int, default=12, metavar="N", help="samples, spread over the data (12)")
    parser.add_argument("--sample-ids", type=int, nargs="+", metavar="ID", help="show just these samples")


def run(args: argparse.Namespace) -> None:
    from ..prepare.pipeline import Pipeline

    settings = read_settings(args)
    pipeline = Pipeline(with_demo_parts(settings.config, settings.layout))
    rows = pipeline.catalog.rows
    count = min(rows, args.count)
    ids = args.sample_ids or [number * rows // count for number in range(count)]
    if not ids or not all(0 <= sample_id < rows for sample_id in ids):
        raise ConfigError(f"Cannot show the samples {ids}; ask for at least one, with ids from 0 to {rows - 1}.")
    page = _PAGE.format(sections="\n".join(_section(pipeline, sample_id) for sample_id in ids))
    try:
        Path(args.output).write_text(page, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {args.output}: {error.strerror}; choose another --output.") from error
    print(f"Wrote {len(ids)} samples to {args.output}.")


def _section(pipeline: "Pipeline", sample_id: int) -> str:
    dataset, row = pipeline.catalog.locate(sample_id)
    title = f"Sample {sample_id} <small>{_text(dataset.describe(row))}"
    try:
        conversation = pipeline.conversation(sample_id, dataset.stored.get(row))
        media = pipeline.measure(sample_id, conversation)
        sample = pipeline.tokenize(conversation, media)
        decoded = [pipeline.decode(item) for item in media]
    except DataError as fault:
        return f'<section><h2>{title}</small></h2><p class="bad">Bad sample: {_text(str(fault))}</p></section>'

    facts = [f"schema {conversation.schema}", f"{len(sample.ids)} tokens, {(sample.weights > 0).sum()} supervised"]
    if sample.truncated:
        facts.append(f"truncated ({', '.join(sample.truncated)})")
    if conversation.unread:
        facts.append(f"not read: {', '.join(conversation.unread)}")
    figures = [
        _figure(f"{pipeline.modalities[span.modality].noun} {number}, {label}", pixels)
        for number, span in enumerate(sample.spans, 1)
        for label, pixels in pipeline.processor.family.preparers[span.modality].view(decoded[span.item], span.shape)
    ]
    heading = f"<h2>{title}; {_text('; '.join(facts))}</small></h2>"
    return f"<section>{heading}{''.join(figures)}<pre>{_tokens(pipeline.processor.builder, sample)}</pre></section>"


def _figure(label: str, pixels: Any) -> str:
    """Of a picture, or of a `Playable`."""
    from PIL import Image

    if isinstance(pixels, tuple):
        kind, source = pixels[0].partition("/")[0], f"data:{pixels[0]};base64,{base64.b64encode(pixels[1]).decode()}"
        return f'<figure><{kind} controls src="{source}"></{kind}><figcaption>{label}</figcaption></figure>'
    stored = io.BytesIO()
    Image.fromarray(pixels).save(stored, "JPEG", quality=90)
    source = f"data:image/jpeg;base64,{base64.b64encode(stored.getvalue()).decode()}"
    caption = f"{label}: {pixels.shape[1]} x {pixels.shape[0]}"
    return f'<figure><img src="{source}" alt="{label}"><figcaption>{caption}</figcaption></figure>'


def _tokens(builder: "SampleBuilder", sample: "Sample") -> str:
    from tokenizers.decoders import DecodeStream

    stream, pieces = DecodeStream(skip_special_tokens=False), []  # it joins the tokens of one character
    special = {token for token, added in builder.backend.get_added_tokens_decoder().items() if added.special}
    pairs = zip(sample.ids.tolist(), sample.weights.tolist(), strict=True)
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
