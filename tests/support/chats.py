"""Short ways to write rows, and the text that the built-in processor makes of them."""

import base64

from support.loading import encoded, picture

IMAGE = encoded(picture(0, 56, 56))
BASE64 = base64.b64encode(IMAGE).decode()
URL = f"data:image/png;base64,{BASE64}"
SEEN = "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"
TEXT, ANSWER = {"type": "text", "text": "Q"}, {"role": "assistant", "content": "A"}


def chat(*turns):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)


def asking(*parts):
    return [{"role": "user", "content": list(parts)}, ANSWER]


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def messages(*turns):
    """Each turn is a role, its content and perhaps more keys."""
    return [{"role": role, "content": content, **dict(*more)} for role, content, *more in turns]
