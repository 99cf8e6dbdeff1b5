"""Nine families' processors with their checkpoints' image settings, on SmolLM2's tokenizer."""

import inspect

from support import processors
from support.processors import tokenizer


def template(image):
    """ChatML, which the tokenizer knows, with a model's own way to write an image."""
    return (
        "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
        "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def words(*tokens, **named):
    made = tokenizer(extra_special_tokens=named)
    made.add_tokens(list(tokens), special_tokens=True)
    return made


def llava():
    import transformers as t

    images = t.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
    return t.LlavaProcessor(images, words("<image>"), 14, "default", template("<image>\n"), "<image>", 1)


def llava_onevision():
    import transformers as t

    parts = t.LlavaOnevisionImageProcessor(), words("<image>", "<video>"), t.LlavaOnevisionVideoProcessor()
    return t.LlavaOnevisionProcessor(*parts, 729, "full", template("<image>\n"))


def gemma3():
    import transformers as t

    images = t.Gemma3ImageProcessor(size={"height": 896, "width": 896})
    return t.Gemma3Processor(images, processors.gemma3().tokenizer, processors.trl_template("gemma3"))


def gemma4():
    import transformers as t

    made = processors.gemma4()
    made.image_processor = t.Gemma4ImageProcessor()
    return made


def internvl():
    import transformers as t

    names = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    size = {"height": 448, "width": 448}
    parts = t.GotOcr2ImageProcessor(size=size), words(**names, video_token="<video>"), t.InternVLVideoProcessor()
    return t.InternVLProcessor(*parts, chat_template=template("<IMG_CONTEXT>\n"))


def pixtral():
    import transformers as t

    tokens = words("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    return t.PixtralProcessor(t.PixtralImageProcessor(), tokens, chat_template=template("[IMG]"))


def glm4v():
    import transformers as t

    brackets = [f"<|{end}_of_{kind}|>" for kind in ("image", "video") for end in ("begin", "end")]
    images = t.Glm4vImageProcessor(size={"shortest_edge": 12544, "longest_edge": 9633792})
    parts = images, words("<|image|>", "<|video|>", *brackets), t.Glm4vVideoProcessor()
    return t.Glm4vProcessor(*parts, template("<|begin_of_image|><|image|><|end_of_image|>"))


def llama4():
    import transformers as t

    names = ["image", "image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator"]
    tokens = words(*(f"<|{name}|>" for name in names))
    return t.Llama4Processor(t.Llama4ImageProcessor(), tokens, chat_template=template("<|image|>"))


def qwen2_5_omni():
    import transformers as t

    made = processors.omni()
    made.image_processor = t.Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 12845056})
    return made


NINE = {
    "LLaVA": llava,
    "LLaVA-OneVision": llava_onevision,
    "Gemma 3": gemma3,
    "Gemma 4": gemma4,
    "InternVL": internvl,
    "Pixtral": pixtral,
    "GLM-4V": glm4v,
    "Llama 4": llama4,
    "Qwen2.5-Omni": qwen2_5_omni,
}


def pixtral_always_pads():
    """As in transformers 5.6. Its pixels then cannot stay in uint8."""
    from transformers import PixtralImageProcessor

    return "do_pad" not in inspect.signature(PixtralImageProcessor._preprocess).parameters
