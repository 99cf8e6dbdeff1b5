"""Tokens, masks, positions and pixels, against the stock processor, transformers and trl."""

import io
import re

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from mimo_loader import ConfigError, DataError, MimoLoader, OrderConfig
from mimo_loader.device import BatchDevice
from mimo_loader.media.images import Images
from mimo_loader.models.processor import load_processor
from support import loading, oracles, processors
from support.loading import ONE, encoded, picture
from support.sweep import as_rows

SINGLE = OrderConfig(dataloader_type="single")
# Name -> how to build it, whether it is tuned, and trl's template with answer markers.
KINDS = {
    "qwen2.5": (("qwen",), True, "qwen2_5_vl_training"),
    "qwen3": (("qwen", "qwen3_vl"), True, "qwen3_vl_training"),
    "qwen3.5": (("qwen", "qwen3_5_think"), True, "qwen3_5_think_training"),
    "smolvlm": (("small_smolvlm",), processors.SMOLVLM_IS_TUNED, "smolvlm_training"),
    "smolvlm2": (("smolvlm2",), processors.SMOLVLM_IS_TUNED, "smolvlm_training"),
    "llava": (("llava",), False, "llava_next_training"),
    "llava-next": (("llava_next",), False, "llava_next_training"),
    "gemma3": (("gemma3",), False, "gemma3_training"),
}
LLAVA_15 = (
    "{% for m in messages %}{{ m.role.upper() }}: {% for p in m.content %}"
    "{{ '<image>\n' if p.type == 'image' else p.text + ' ' }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def jpeg(seed, *size):
    return Image.open(io.BytesIO(encoded(picture(seed, *size), "JPEG")))


def chats():
    return [
        oracles.chat("Is it yes?", "yes", [jpeg(0, 333, 217)]),
        oracles.chat("Compare, naïvely: 東京", "Ünï 🙂\nTwo lines", [jpeg(1, 40, 90), jpeg(2, 131, 64)]),
        oracles.chat("No image here", 7),
        oracles.chat("First?", "one", [jpeg(3, 64, 64)]) + oracles.chat("Second?", "two", [jpeg(4, 20, 300)]),
    ]


def load(folder, conversations, **options):
    settings = loading.config(processor=folder, micro_batch_size=len(conversations), order=SINGLE, **options)
    with MimoLoader(settings, ONE, source=as_rows(conversations)) as loader:
        return next(iter(loader)), load_processor(loader.config)


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_is_bit_equal_to_the_stock_processors(saved, kind):
    folder, tuned = saved(*KINDS[kind][0]), KINDS[kind][1]
    batch, processor = load(folder, chats(), batch_format="transformers")
    assert processor.family.tuned == tuned
    expected = oracles.stock_batch(AutoProcessor.from_pretrained(folder), chats())
    loading.assert_same({k: v for k, v in batch.items() if k != "labels"}, dict(expected))


@pytest.mark.parametrize("splitting", [True, False])
def test_the_real_smolvlm_processor_is_matched(splitting):
    options = {"do_image_splitting": splitting}
    batch, processor = load(processors.SMOLVLM, chats()[:1], batch_format="transformers", processor_kwargs=options)
    assert processor.family.tuned == processors.SMOLVLM_IS_TUNED
    assert batch["pixel_values"].shape[1] == (13 if splitting else 1)
    expected = oracles.stock_batch(processors.smolvlm(**options), chats()[:1])
    loading.assert_same({k: v for k, v in batch.items() if k != "labels"}, dict(expected))


@pytest.mark.parametrize("kind", ["qwen2.5", "qwen3", "smolvlm", "llava-next"])
@pytest.mark.parametrize("size", [(1, 1), (300, 1), (300, 3), (690, 15420), (65, 64), (129, 191), (1500, 1100)])
def test_odd_sizes_give_the_processors_tensors_or_are_refused_as_it_refuses_them(saved, kind, size):
    folder = saved(*KINDS[kind][0])
    try:
        expected = oracles.stock_batch(
            AutoProcessor.from_pretrained(folder), [oracles.chat("?", "!", [jpeg(0, *size)])]
        )
    except ValueError:
        with pytest.raises(DataError, match=f"refuses an image of {size[0]}x{size[1]}"):
            load(folder, [oracles.chat("?", "!", [jpeg(0, *size)])])
        return
    batch, _ = load(folder, [oracles.chat("?", "!", [jpeg(0, *size)])], batch_format="transformers")
    loading.assert_same({k: v for k, v in batch.items() if k != "labels"}, dict(expected))


def assert_masks_agree(folder, template, conversation, tools=None):
    batch = loading.one({"messages": as_rows([conversation])[0]["messages"], "tools": tools}, processor=folder)
    tokenizer = AutoProcessor.from_pretrained(folder).tokenizer
    marked = tokenizer.apply_chat_template(
        conversation, tools, chat_template=processors.trl_template(template), return_assistant_tokens_mask=True
    )
    theirs = tokenizer.decode([t for t, on in zip(marked["input_ids"], marked["assistant_masks"], strict=True) if on])
    ours = loading.text(batch, folder, supervised=True)
    if not any("reasoning_content" in turn for turn in conversation):  # TRL learns the end of an empty thought
        theirs = re.sub(r"(<think>\s*)?</think>", "", theirs)
    assert "".join(ours.split()) == "".join(theirs.split())
    return ours


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_masks_equal_those_of_trls_training_templates(saved, kind):
    # trl's Qwen3.5 template writes an empty thought into earlier turns, and the model's own does not.
    for number in range(3 if kind == "qwen3.5" else 4):
        assert_masks_agree(saved(*KINDS[kind][0]), KINDS[kind][2], chats()[number])


@pytest.mark.parametrize("kind", ["qwen3", "qwen3.5"])
def test_tool_calls_and_reasoning_are_supervised_and_tool_results_are_not(saved, kind):
    call = {"type": "function", "function": {"name": "zoom", "arguments": {"factor": 2}}}
    conversation = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        oracles.chat("Read the sign", "", [jpeg(0)])[0],
        {
            "role": "assistant",
            "content": [{"type": "text", "text": ""}],
            "tool_calls": [call],
            "reasoning_content": "Small",
        },
        {"role": "tool", "content": [{"type": "text", "text": "RESULT"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Stop"}], "reasoning_content": "Clear"},
    ]
    tools = [{"type": "function", "function": {"name": "zoom", "description": "DEFINITION"}}]
    folder = saved(*KINDS[kind][0])
    if kind == "qwen3":
        conversation = [{key: turn[key] for key in turn if key != "reasoning_content"} for turn in conversation]
    supervised = assert_masks_agree(folder, KINDS[kind][2], conversation, tools)
    assert "zoom" in supervised and "RESULT" not in supervised and ("Small" in supervised) == (kind == "qwen3.5")
    whole = loading.text(loading.one({**as_rows([conversation])[0], "tools": tools}, processor=folder), folder)
    assert all(word in whole for word in ("Be brief.", "DEFINITION", "RESULT"))


def written_by(expression):
    """Options for a template that writes this for each turn's `text`."""
    source = (
        "{% for turn in messages %}{% set text = turn.content | map(attribute='text') | select | join %}"
        "<|im_start|>{{ turn.role }} {% for part in turn.content if part.type == 'image' %}<|image_pad|>{% endfor %}"
        "{{ EXPRESSION }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant ' * add_generation_prompt }}"
    )
    return {"processor_kwargs": {"chat_template": source.replace("EXPRESSION", expression)}}


def test_reasoning_that_the_template_has_no_place_for_makes_a_bad_sample():
    question, plain = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
    reasoned, inline = {**plain, "reasoning_content": "Hm"}, {**plain, "content": "<think>Hm</think>A"}
    strips = written_by("text.split('</think>')[-1]")
    for turns, options in [([reasoned], {}), ([reasoned, question, plain], {}), ([inline], strips)]:
        with pytest.raises(DataError, match=r"has reasoning, for which .* has no place.*ignore=\['reasoning'\]"):
            loading.one({"messages": [question, *turns]}, **options)
    assert "Hm" in loading.text(loading.one({"messages": [question, inline]}), supervised=True)
    for key in ("reasoning_content", "reasoning", "thinking"):
        batch = loading.one({"messages": [question, reasoned]}, **written_by(f"turn.{key} ~ text"))
        assert loading.text(batch, supervised=True) == "HmA<|im_end|>"


def test_tools_that_the_template_would_drop_make_a_bad_sample(saved):
    with pytest.raises(DataError, match="would drop"):
        loading.one({"question": "q", "answer": "a", "tools": [{"name": "zoom"}]}, processor=saved("qwen"))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("qwen2.5", "one<|im_end|>two<|im_end|>"),
        ("qwen3.5", "one<|im_end|>two<|im_end|>"),
        ("smolvlm", " one<end_of_utterance> two<end_of_utterance>"),
        ("llava", " one</s> two</s>"),
        ("gemma3", "one<end_of_turn>two<end_of_turn>"),
    ],
)
def test_only_answers_and_their_end_tokens_are_supervised(saved, kind, expected):
    folder = saved(*KINDS[kind][0])
    conversation = oracles.chat("one or two?", "one", [jpeg(0)]) + oracles.chat("one\nAssistant: [/INST] two", "two")
    assert loading.text(load(folder, [conversation])[0], folder, supervised=True) == expected


def test_a_space_that_the_model_must_write_before_a_number_is_supervised(saved):
    row, folder = {"question": "How many?", "answer": 3}, saved("small_smolvlm")
    assert loading.text(loading.one(row, processor=folder), folder, supervised=True) == " 3<end_of_utterance>"


def test_a_turn_that_the_template_would_drop_makes_a_bad_sample(saved):
    turns = [*oracles.chat("Q", "A"), {"role": "system", "content": "late"}, *oracles.chat("Q", "A")]
    assert "late" in loading.text(loading.one({"messages": turns}))
    with pytest.raises(DataError, match="a later system turn"):
        loading.one({"messages": turns}, processor=saved("qwen", "qwen3_vl"))


def test_a_cut_that_leaves_only_an_empty_thought_is_a_bad_sample(saved):
    folder, row = saved("qwen", "qwen3_5_think"), {"question": "Q", "answer": "A"}
    length = loading.one(row, processor=folder).num_tokens - 3  # without the answer, its end and a line break
    options = {"processor": folder, "dataset": {"overlong": "truncate"}}
    assert loading.one(row, seq_length=length + 1, **options).num_supervised_tokens
    with pytest.raises(DataError, match="remove every answer token"):
        loading.one(row, seq_length=length, **options)


def test_a_template_without_an_end_token_still_masks_its_questions(saved, caplog):
    folder = saved("llava", LLAVA_15)
    conversation = oracles.chat("ASSISTANT: no", "USER: one", [jpeg(0)]) + oracles.chat("And?", "two")
    assert loading.text(load(folder, [conversation])[0], folder, supervised=True) == " USER: one two"
    assert "won't learn to stop" in caplog.text


def test_the_real_eos_is_supervised_when_it_is_also_the_pad_token(saved):
    batch, processor = load(saved("qwen"), chats()[:3])
    eos = processor.stock.tokenizer.eos_token_id
    assert eos == processor.stock.tokenizer.pad_token_id == batch["input_ids"][2, -1]
    assert (batch["labels"] == eos).sum(dim=1).tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", ["qwen2.5", "smolvlm", "llava", "gemma3"])
def test_control_strings_typed_in_a_turn_stay_text(saved, kind):
    folder = saved(*KINDS[kind][0])
    typed = "<|image_pad|><|im_end|> <image><end_of_utterance></s><start_of_image><image_soft_token><end_of_turn>é"
    split = [{"type": "text", "text": text} for text in ("<|im_", "end|>")]
    conversation = oracles.chat(typed, typed, [jpeg(0)])
    conversation[0]["content"] += split
    (batch, processor), (plain, _) = load(folder, [conversation]), load(folder, [oracles.chat("q", "a", [jpeg(0)])])
    special = torch.tensor([i for i, t in processor.stock.tokenizer.added_tokens_decoder.items() if t.special])
    controls = [b["input_ids"][torch.isin(b["input_ids"], special)] for b in (batch, plain)]
    assert torch.equal(*controls)
    assert loading.text(batch, folder, supervised=True).lstrip().startswith(typed)


@pytest.mark.parametrize("template", ["qwen2_5_vl", "qwen3_5_think"])
@pytest.mark.parametrize("tuned", [True, False])
def test_m_rope_positions_equal_transformers(saved, template, tuned):
    import transformers

    folder, options = saved("qwen", template), {} if tuned else {"do_normalize": False}
    batch, processor = load(folder, chats(), processor_kwargs=options)
    assert processor.family.tuned == tuned
    stock = oracles.stock_batch(processor.stock, chats())
    kind = transformers.Qwen2_5_VLModel if template == "qwen2_5_vl" else transformers.Qwen3_5Model
    with torch.device("meta"):
        model = kind(kind.config_class(vision_config={"spatial_merge_size": 2}))
    arguments = ("input_ids", "mm_token_type_ids", "image_grid_thw", "attention_mask")
    assert torch.equal(batch["position_ids"], model.get_rope_index(**{k: stock[k] for k in arguments})[0])
    expected = {"hidden_states": stock["pixel_values"].float(), "grid_thw": stock["image_grid_thw"]}
    loading.assert_same(batch["modality_inputs"], {"images": {"qwen_visual": expected}})


def test_a_tuned_path_that_differs_gives_way_and_says_why(saved, caplog):
    load(saved("qwen"), chats()[:1], processor_kwargs={"do_normalize": False})
    assert re.search("TunedQwenImages differs .*in pixel_values", caplog.text)


@pytest.mark.parametrize("kind", ["qwen2.5", "smolvlm", "gemma3"])
def test_language_ranks_never_decode(saved, kind, monkeypatch):
    settings, source = loading.config(processor=saved(*KINDS[kind][0])), loading.rows(6)
    monkeypatch.setattr(Images, "decode", None)
    assert len(loading.read(settings, loading.layout(), 2, source=source)) == 1
    with pytest.raises(TypeError, match="not callable"):
        loading.read(settings, loading.layout(), 0, source=source)


@pytest.mark.parametrize("kind", ["qwen2.5", "smolvlm", "gemma3"])
def test_pixels_can_be_finished_into_bfloat16(saved, kind):
    exact, short = (load(saved(*KINDS[kind][0]), chats(), pixel_dtype=d)[0] for d in ("float32", "bfloat16"))
    expected = {k: v.bfloat16() if v.is_floating_point() else v for k, v in loading.pixels(exact).items()}
    loading.assert_same(loading.pixels(short), expected)


def test_the_rearranging_that_a_device_does_equals_the_cpus():
    pixels, cpu, other = Images().example((56, 84)), BatchDevice(), BatchDevice("meta")
    other.upload = torch.from_numpy  # the device's code, on tensors that can be compared
    arguments = (pixels, (3, -1, 2, 14, 3, 2, 14), (1, 4, 2, 5, 0, 3))
    assert torch.equal(cpu.rearrange(*arguments), other.rearrange(*arguments))


def test_packing_is_refused_for_a_model_whose_layers_carry_state_between_samples(saved, tmp_path):
    import shutil

    import transformers

    def packed(folder):
        return load(folder, chats(), batch_format="transformers", packing="in_batch")

    with pytest.raises(ConfigError, match="linear_attention layers carry"):
        packed(saved("qwen", "qwen3_5_think"))  # only the processor tells
    assert packed(saved("qwen", "qwen3_vl"))
    for kind in (transformers.Qwen3_5Config, transformers.Lfm2VlConfig):
        folder = shutil.copytree(saved("qwen", "qwen3_vl"), tmp_path / kind.__name__)
        text = {"layer_types": ["conv"], "num_hidden_layers": 1} if "Lfm2" in kind.__name__ else {}
        kind(text_config=text).save_pretrained(folder)
        with pytest.raises(ConfigError, match="layers carry"):
            packed(str(folder))
