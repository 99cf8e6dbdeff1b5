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
    from ..maker import Maker

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>mimo-loader preview</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; margin: 2em auto; max-width: 70em; padding: 0 1em; color: #1c2330 }}
section {{ border-top: 1px solid #ccd; padding: .5em 0 1em }}
h2 {{ font-size: 1em; margin: .3em 0; overflow-wrap: anywhere }}
h2 small, figcaption {{ color: #667; font-weight: normal }}
figure {{ display: inline-block; margin: 0 1em .5em 0; font-size: 85% }}
img {{ display: block; max-width: 100%; max-height: 22em; border: 1px solid #ccd }}
pre {{ white-space: pre-wrap; overflow-wrap: anywhere; margin: 0; line-height: 1.8 }}
pre > * {{ border-right: 1px solid #c4c9d6; unicode-bidi: isolate }}
mark {{ background: #b9f0c4; font-weight: bold }}
i {{ background: #dbe5ff; font-style: normal }}
.bad {{ color: #b01818 }}
</style>
<h1>Samples as the model sees them</h1>
<p><mark>Supervised tokens</mark> are marked, and <i>image placeholders</i> are counted.</p>
{sections}
</html>
"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", default="preview.html", metavar="FILE", help="where to write (preview.html)")
    parser.add_argument("--count", type=int, default=12, metavar="N", help="samples, spread over the data (12)")
    parser.add_argument("--sample-ids", type=int, nargs="+", metavar="ID", help="show just these samples")


def run(args: argparse.Namespace) -> None:
    from ..maker import Maker

    maker = Maker(with_demo_parts(read_settings(args).config))
    rows = sum(dataset.rows for dataset in maker.datasets)
    count = min(rows, args.count)
    ids = args.sample_ids or [number * rows // count for number in range(count)]
    if not ids or not all(0 <= sample_id < rows for sample_id in ids):
        raise ConfigError(f"Cannot show the samples {ids}; ask for at least one, with ids from 0 to {rows - 1}.")
    page = _PAGE.format(sections="\n".join(_section(maker, sample_id) for sample_id in ids))
    try:
        Path(args.output).write_text(page, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {args.output}: {error.strerror}; choose another --output.") from error
    print(f"Wrote {len(ids)} samples to {args.output}.")


def _section(maker: "Maker", sample_id: int) -> str:
    from ..maker import Timer
    from ..prepare.images import decode

    dataset, row = maker.locate(sample_id)
    title = f"Sample {sample_id} <small>{_text(dataset.describe(row))}"
    try:
        sample, found = maker.sample(sample_id, dataset.row(row), Timer())
        pixels = [decode(image, header, maker.config.image_background) for image, header in found]
    except DataError as fault:
        return f'<section><h2>{title}</small></h2><p class="bad">Bad sample: {_text(str(fault))}</p></section>'
    seen = (maker.processor.family.view(image) for image in pixels[: len(sample.images)])
    figures = "".join(_figure(picture) for pictures in seen for picture in pictures)
    title += f"; {len(sample.ids)} tokens, {sample.supervised.sum()} supervised" + ", truncated" * sample.truncated
    return f"<section><h2>{title}</small></h2>{figures}<pre>{_tokens(maker.processor.chat, sample)}</pre></section>"


def _figure(pixels: Any) -> str:
    from PIL import Image

    stored = io.BytesIO()
    Image.fromarray(pixels).save(stored, "JPEG", quality=90)
    source = f"data:image/jpeg;base64,{base64.b64encode(stored.getvalue()).decode()}"
    caption = f"{pixels.shape[1]} x {pixels.shape[0]}"
    return f'<figure><img src="{source}" alt="The resized image"><figcaption>{caption}</figcaption></figure>'


def _tokens(chat: Any, sample: Any) -> str:
    from tokenizers.decoders import DecodeStream

    stream, pieces = DecodeStream(skip_special_tokens=False), []  # it joins the tokens of one character
    pairs = zip(sample.ids.tolist(), sample.supervised.tolist(), strict=True)
    for (token, supervised), run in itertools.groupby(pairs):
        texts = [_text(stream.step(chat.backend, token) or "") for _ in run]
        tag = "mark" if supervised else "span"
        if token == chat.placeholder_id:
            pieces.append(f"<i>{texts[-1]} &times; {len(texts)}</i>")
        else:
            pieces += [f"<{tag}>{text}</{tag}>" for text in texts if text]
    return "".join(pieces)


def _text(text: str) -> str:
    return html.escape(printable(text))
