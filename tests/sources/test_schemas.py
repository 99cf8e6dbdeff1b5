import json

import datasets
import pytest

from mimo_loader import ConfigError, DataError, DatasetConfig, OrderConfig
from support import loading
from support.chats import ANSWER, IMAGE, SEEN, TEXT, URL, asking, chat, sharegpt
from support.loading import assert_same, config, one, picture, read


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": sharegpt(("human", "<image>\nQ"), ("gpt", "A")), "image": IMAGE, "id": "000.jpg"},
        {"conversations": sharegpt(("Human", "Q"), ("GPT", "A")), "images": [IMAGE]},
        {"conversations": json.dumps(sharegpt(("human", "Q"), ("gpt", "A"))), "image": [IMAGE]},
        {"messages": [{"role": "user", "content": "<image>Q"}, ANSWER], "images": [IMAGE], "videos": []},
        {"messages": asking({"type": "image_url", "image_url": {"url": URL}}, {**TEXT, "image_url": None})},
        {"messages": asking({"type": "image", "text": None}, TEXT), "images": [picture(0, 56, 56)]},
        {"prompt": asking({"type": "image"}, TEXT)[:1], "completion": [ANSWER], "image": IMAGE},
        {"prompt": "Q", "completion": "A", "image": {"bytes": IMAGE, "path": None}},
        {"conversation": asking({"type": "image", "image": IMAGE}, TEXT)},
        {"images": [IMAGE], "texts": [{"user": "Q", "assistant": "A", "source": "x"}]},
        {"photo": IMAGE, "Question": "Q", "Answer": "A"},
        {"img": URL, "question": "Q", "answer": "A", "system": float("nan"), "video": False},
        {"image": IMAGE, "image_path": "a.jpg", "url": "https://example.invalid/a.jpg", "question": "Q", "answer": "A"},
        {"messages": [{"role": "user", "content": "Q", "images": [IMAGE]}, ANSWER]},
        {"messages": asking({"image": IMAGE, "text": "Q"})},
        {"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}, "image": IMAGE},
        {"image": IMAGE, "text": "A"},
        {"image": IMAGE, "caption": "A"},
    ],
)
def test_every_schema_is_detected_and_gives_the_same_sample(row):
    batch = one(row, dataset=DatasetConfig(**{"prompt": "Q"} if row.keys() & {"text", "caption"} else {}))
    assert loading.text(batch) == chat(("user", SEEN + "Q"), ("assistant", "A"))
    assert_same(batch, one({"image": IMAGE, "question": "Q", "answer": "A"}))


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        (
            {"system": "S", "conversations": sharegpt(("human", "Q"), ("gpt", "A"))},
            [("system", "S"), ("user", "Q"), ("assistant", "A")],
        ),
        (
            {"images": [IMAGE] * 2, "texts": [{"user": "Q", "assistant": "A"}, {"user": "R", "assistant": "B"}]},
            [("user", SEEN * 2 + "Q"), ("assistant", "A"), ("user", "R"), ("assistant", "B")],
        ),
        ({"question": "How many?", "answer": 0}, [("user", "How many?"), ("assistant", "0")]),
        (
            {"image": IMAGE, "question": "What is <image> this?", "answer": "SVG's <image> element"},
            [("user", f"What is {SEEN} this?"), ("assistant", "SVG's <image> element")],
        ),
        (
            {
                "image": IMAGE,
                "ground_truth": '{"gt_parse": {"menu": [{"nm": "A", "price": 1}, {"nm": "B"}], "total": "2"}}',
            },
            [
                ("user", SEEN + "Describe this image."),
                (
                    "assistant",
                    "<s_total>2</s_total><s_menu><s_price>1</s_price><s_nm>A</s_nm><sep/><s_nm>B</s_nm></s_menu>",
                ),
            ],
        ),
        (
            {"image": IMAGE, "ground_truth": '{"gt_parses": [{"a": "1"}, {"a": "2"}]}'},
            [("user", SEEN + "Describe this image."), ("assistant", "<s_a>1</s_a>")],
        ),
    ],
)
def test_a_row_gives_the_turns_that_it_means(row, turns):
    assert loading.text(one(row)) == chat(*turns)


def test_sharegpt_and_openai_tool_calls_are_the_same_sample(saved):
    folder, tools = saved("qwen", "qwen3_vl"), [{"name": "zoom"}]
    call = '{"name": "zoom", "arguments": {"by": 2}}'
    turns = sharegpt(("human", "Q"), ("function_call", call), ("observation", "R"), ("gpt", "A"))
    calling = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "zoom", "arguments": '{"by": 2}'}}],
    }
    messages = [{"role": "user", "content": "Q"}, calling, {"role": "tool", "content": "R"}, ANSWER]
    batch = one({"conversations": turns, "tools": json.dumps(tools)}, processor=folder)
    assert_same(batch, one({"messages": messages, "tools": tools}, processor=folder))
    assert "assistant\n<tool_call>" in loading.text(batch, folder)
    assert loading.text(batch, folder, supervised=True) == f"<tool_call>\n{call}\n</tool_call><|im_end|>A<|im_end|>"


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": [IMAGE], "question": "<image><image>", "answer": "A"}, "2 image tags.* 1 images"),
        ({"question": "<image>", "answer": "A"}, "1 image tags.* 0 images"),
        ({"image_1": IMAGE, "image_2": IMAGE, "question": "Q", "answer": "A"}, "both seem to hold images"),
        ({"image": IMAGE, "image2": IMAGE, "question": "Q", "answer": "A"}, "both seem to hold images"),
        ({"question": "Q", "answer": 1, "choices": ["a", "b"]}, "'choices' changes what the row means"),
        ({"prompt": "Q", "completion": "A", "label": False}, "'label' changes what the row means"),
        ({"question": "Q", "answer": "A", "url": "https://example.invalid/a.jpg?w=1"}, "is a URL"),
        ({"question": "Q", "answer": " "}, "no assistant text"),
        ({"question": "Q", "answer": ["a", "b"]}, "must be text or a number"),
        ({"question": "Q", "answer": float("nan")}, "must be text or a number"),
        ({"question": "\ud83d", "answer": "A"}, "surrogate"),
        ({"question": "Q", "answer": "A", "image": "a.mp4"}, "listed as image but is named as video"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "role 'narrator'"),
        (
            {"question": "Q", "answer": "A", "left": "a.jpg", "right": "b.jpg"},
            "'left' and 'right' both seem to hold images",
        ),
        (
            {"question": "Q", "answer": "A", "image": "https://u:pw@example.invalid/a.jpg?sig=1"},
            r"@example.invalid/a.jpg\?\*+ is a URL",
        ),
        ({"question": "Q", "answer": "A", "tools": [nested(100)]}, "nested more than 64"),
        ({"question": "Q", "answer": "A" * (5 << 20)}, "limit is 4,194,304"),
    ],
)
def test_a_row_that_cannot_be_trained_on_says_why(row, message):
    with pytest.raises(DataError, match=rf"row 0 \(rank 0\).*{message}"):
        one(row)


@pytest.mark.parametrize(("column", "name"), [("speech", "a.wav"), ("audios", ["a.wav"]), ("video", "a.mp4")])
def test_media_that_the_processor_cannot_take_are_refused_at_start_up_or_with_their_row(column, name):
    plain = {"question": "Q", "answer": "A"}
    with pytest.raises(DataError, match=r"In the source, the row has (audio|video), and only images"):
        one({**plain, column: name})
    with pytest.raises(DataError, match=r"row 1 \(rank 0\).*has (audio|video), and only images"):
        read(config(micro_batch_size=2), source=[plain, {**plain, column: name}])


def test_failed_detection_shows_the_columns_and_the_nearest_schemas():
    with pytest.raises(DataError, match=r"\['questions', 'answers'\].*nearest schemas are qa \(question, answers\)"):
        one({"questions": "Q", "answers": "A"})


def test_a_question_is_never_taken_for_a_caption():
    with pytest.raises(DataError, match="fit no schema"):
        one({"image": IMAGE, "text": "What colour?", "answer": "red"})
    source = [{"image": IMAGE, "question": "Q", "answer": answer, "caption": "C"} for answer in (None, "A")]
    batch = read(config(micro_batch_size=2, on_bad_sample="skip"), source=source)[0]
    assert loading.text(batch, supervised=True) == "A<|im_end|>"


def test_an_image_column_may_be_empty_at_first_or_be_several(tmp_path):
    picture(0).save(tmp_path / "a.png")
    source = [{"question": "Q", "answer": "A", "scan": scan} for scan in (None, str(tmp_path / "a.png"))]
    assert read(config(micro_batch_size=2), source=source)[0].num_images == 1
    assert one({"question": f"<img>{tmp_path}/a.png</img>Q", "answer": "A"}).num_images == 1
    both = DatasetConfig(columns={"image": ["left", "right"]})
    assert one({"left": IMAGE, "right": IMAGE, "question": "Q", "answer": "A"}, dataset=both).num_images == 2
    assert one({"image": IMAGE, "question": "Q", "answer": "A"}, dataset=DatasetConfig(schema=swap)).num_images == 1


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"loss": False}, None])
def test_answers_that_are_only_context_carry_no_loss(mark):
    earlier = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "context", **(mark or {})}]
    turns = earlier + asking("R")
    batch = one({"messages": turns} if mark else {"prompt": turns[:3], "completion": turns[3:]})
    assert "context" in loading.text(batch) and loading.text(batch, supervised=True) == "A<|im_end|>"


def test_a_line_break_stays_between_the_texts_around_a_tag(saved):
    row = {"image": IMAGE, "question": "Look\n<image>\nWhat?", "answer": "A"}
    assert "Look\n\nWhat?" in loading.text(one(row, processor=saved("llava")), saved("llava"))


def swap(row):
    return [{"role": "user", "content": row["answer"]}, {"role": "assistant", "content": row["question"]}]


def test_columns_a_schema_or_a_function_override_detection():
    row = {"question": "Q", "answer": "A", "label": "L", "caption": "C", "image": IMAGE}

    def learnt(**options):
        return loading.text(one(row, dataset=DatasetConfig(**options)), supervised=True).removesuffix("<|im_end|>")

    assert learnt() == "A" and learnt(columns={"answer": "label"}) == "L" and learnt(schema="caption") == "C"
    assert learnt(columns={"caption": "label"}) == "L"
    assert learnt(schema=swap) == learnt(schema="test_schemas:swap") == "Q"
    assert one(row, dataset=DatasetConfig(columns={"image": None})).num_images == 0
    for options, message in [
        ({"columns": {"image": "imag"}}, "Did you mean 'image'"),
        ({"columns": {"anser": "label"}}, "Did you mean 'answer'"),
        ({"schema": "captions"}, "Did you mean 'caption'"),
        ({"name": "cord"}, "Did you mean 'cord_v2'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            learnt(**options)
    with pytest.raises(DataError, match=r"row 0.*KeyError"):
        learnt(schema=lambda row: row["absent"])


@pytest.mark.parametrize(
    ("name", "column", "row", "answer"),
    [
        ("cord_v2", "image", {"ground_truth": '{"gt_parse": {"a": "1"}}'}, "<s_a>1</s_a>"),
        ("rdr", "image", {"text": "A hat"}, "A hat"),
        ("medpix", "image_id", {"question": "Q", "answer": "A", "mode": "CT"}, "A"),
        ("raven", "images", {"texts": [{"user": "Q", "assistant": "B", "source": "RAVEN"}]}, "B"),
    ],
)
def test_a_preset_reads_a_local_copy_of_its_dataset(tmp_path, name, column, row, answer):
    image = picture(0, 56, 56)
    rows = datasets.Dataset.from_list([{**row, column: [image] if column == "images" else image}])
    rows.to_parquet(tmp_path / "data" / "train-00000-of-00001.parquet")
    for options in ({}, {"use_index": True}):
        settings = config(dataset=DatasetConfig(name=name, path=tmp_path), micro_batch_size=1, **options)
        batch = read(settings, loading.layout(1, 1), 1)[0]
        assert batch.num_images == 1 and loading.text(batch, supervised=True) == answer + "<|im_end|>"


def test_class_labels_and_transforms_of_a_hugging_face_dataset_are_honoured(tmp_path):
    rows = datasets.Dataset.from_list([{"question": "Q", "answer": 1}])
    named = rows.cast_column("answer", datasets.ClassLabel(names=["cat", "dog"]))
    named.to_parquet(tmp_path / "a.parquet")
    assert_same(*(read(config(tmp_path, micro_batch_size=1), source=source) for source in (None, named)))
    changed = rows.with_transform(lambda batch: {**batch, "answer": ["new"]})
    for source, answer in ((named, "dog"), (changed, "new")):
        assert loading.text(read(config(micro_batch_size=1), source=source)[0], supervised=True)[:3] == answer


def test_the_public_sets_load_unchanged(shared_data):
    single = OrderConfig(dataloader_type="single")
    demo = read(config(shared_data / "llamafactory_demo", order=single))[0]
    assert demo.num_images == 8 and "Kane and Gretzka" in loading.text(demo, supervised=True)
    batches = read(config(shared_data / "vqa_rad", micro_batch_size=8), loading.layout(1, 1), 1)
    assert sorted(loading.ids(batches)) == list(range(2248)) and sum(b.num_images for b in batches) == 2248
