import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from mimo_loader import AlignmentError, DataError, MimoLoader
from mimo_loader.cli.flags import read_settings
from mimo_loader.models.families.qwen_vl import TunedQwenImages
from mimo_loader.models.processor import load_processor
from support import loading
from support.clips import video
from support.loading import config, damaged, encoded, layout, picture, read, rows, write_jsonl
from support.ranks import python

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
SPLIT = "--component images=dp=2 --component language=dp=3"
HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(1)>\x1b[2J\u202e"


def test_plan_shows_what_the_loader_then_does(command):
    plan = command("plan --component images=dp=2 --component language=pp=2,dp=3 --num-samples 30 --json")[1]
    for rank in plan["ranks"]:
        batch = read(config(micro_batch_size=12), layout(pp=2), rank["rank"], source=rows(30))[0]
        assert batch.sample_ids == rank["sample_ids"]
        given = {name for name, value in batch.items() if value is not None}
        # Where an embedding is used twice, the stage that places the embeddings also gets their indices.
        assert set(rank["fields"]) == given | ({"embedding_indices"} if "modality_token_indices" in given else set())
    found = [(route["from_rank"], route["to_rank"], route["groups"]) for route in plan["routes"]]
    assert found == [(0, 2, [0, 1]), (0, 3, [2]), (1, 3, [3]), (1, 4, [4, 5])]


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_every_shipped_config_plans_and_dry_runs(command, path):
    ranks = {"17_ranks": 17, "colocated": 6, "images2_audio3_language4": 9}.get(path.stem, 5)
    assert command(f"plan --config {path}")[1].startswith(f"{ranks} ranks")
    assert command(f"dry-run --config {path} --steps 1")[1].startswith(f"All {ranks} ranks hold the same samples")


def test_the_built_in_processor_takes_video_for_a_dataset_with_a_video_budget(command, tmp_path):
    (tmp_path / "a.mp4").write_bytes(video(8))
    path = write_jsonl(tmp_path, [{"video": "a.mp4", "question": "Q", "answer": "A"}] * 12)
    for data in (f"{path} --max-frames 4", "demo:clips"):
        assert command(f"dry-run {SPLIT} --dataset-path {data} --steps 1")[1].startswith("All 5 ranks")
    with pytest.raises(DataError, match="name a processor that takes video") as refusal:
        command(f"dry-run {SPLIT} --dataset-path {path} --steps 1")
    assert "user turns" not in str(refusal.value)


def test_dry_run_reports_each_roles_cost(command):
    fast, slow = (command(f"dry-run {SPLIT} --step-time {seconds} --json")[1]["roles"] for seconds in (1e-5, 100))
    assert [(role["module"], role["images_decoded"] > 0) for role in slow] == [("images", True), ("language", False)]
    assert slow[0]["workers_needed"] == 1 < fast[0]["workers_needed"]


def test_dry_run_simulates_the_step_once_it_has_an_index(command):
    assert "With --balance" in command(f"dry-run {SPLIT} --steps 1")[1]
    ratios = command(f"dry-run {SPLIT} --steps 1 --global-batch-size 48 --balance --json")[1]["step_ratios"]
    assert 1 < ratios["balanced"] < 0.9 * ratios["unbalanced"]


def test_check_names_the_heaviest_micro_batch_and_its_iteration(command, tmp_path):
    path = write_jsonl(tmp_path, rows(48))
    flags = f"check {SPLIT} --dataset-path {path} --micro-batch-size 6 --global-batch-size 12"
    by_rank = [read(config(path, global_batch_size=12), layout(), rank) for rank in (2, 3, 4)]
    sizes = [max(batch["input_ids"].numel() for batch in step) for step in zip(*by_rank, strict=True)]
    expected = {"tokens": max(sizes), "iteration": sizes.index(max(sizes)) // 2 + 1}
    found = command(f"{flags} --json")[1]["heaviest"]
    images = (batch for rank in (0, 1) for batch in read(config(path, global_batch_size=12), layout(), rank))
    assert found["language"] == expected
    assert found["images"]["tokens"] == max(sum(batch.media_tokens["images"]) for batch in images)
    assert f"for language gives one rank {max(sizes):,} tokens, in iteration" in command(flags)[1]


def test_dry_run_notices_a_rank_that_differs(command, monkeypatch):
    stream = MimoLoader.stream

    def one_ahead(loader):
        if loader.role.rank == 3:
            next(stream(loader))
        return stream(loader)

    monkeypatch.setattr(MimoLoader, "stream", one_ahead)
    with pytest.raises(AlignmentError, match="rank 3 has"):
        command(f"dry-run {SPLIT}")


def test_check_reports_bad_rows_by_cause_and_fails(command, tmp_path):
    source = [*damaged(), {"question": "Q", "answer": "a" * 500, "images": []}]
    source[0]["images"] = [encoded(picture(0, 300, 300), "JPEG")[:1500]]
    path = write_jsonl(tmp_path, source)
    Path(f"{path}-5-0.png").unlink()
    status, report = command(f"check --dataset-path {path} --seq-length 200 --overlong truncate --json")
    assert status == 1 and (report["rows"], report["truncated"], report["spread"]["tokens"]["max"]) == (13, 1, 200)
    found = {cause: [row["sample_id"] for row in fault["rows"]] for cause, fault in report["faults"].items()}
    causes = {"broken pixels": 0, "malformed row": 1, "unreadable image": 3, "missing file": 5, "image count": 10}
    assert found == {cause: [row] for cause, row in causes.items()}
    assert command(f"check --dataset-path {write_jsonl(tmp_path, rows(5))}")[0] == 0


@pytest.mark.parametrize(
    ("flag", "status", "named"),
    [
        ("", 1, {"too long": [1, 2]}),
        ("--overlong drop", 0, {"dropped": [1, 2]}),
        ("--overlong truncate", 1, {"too long": [2], "truncated": [1]}),
    ],
)
def test_check_names_the_overlong_rows(command, tmp_path, flag, status, named):
    source = [{"question": question, "answer": answer} for question, answer in ("QA", ("Q", "a" * 99), ("q" * 99, "A"))]
    line = f"check --dataset-path {write_jsonl(tmp_path, source)} --seq-length 50 --num-workers 0 {flag}"
    found, report = command(f"{line} --json")
    listed = {
        name: [row["sample_id"] for row in own["rows"]] for name, own in (report["faults"] | report["overlong"]).items()
    }
    assert (found, listed) == (status, named) and "train.jsonl, row 1" in command(line)[1]


def test_check_counts_rows_by_schema_by_what_was_cut_and_by_what_goes_unread(command, tmp_path):
    image = encoded(picture(0, 56, 56))
    source = [
        {"text": "A caption", "images": [image], "licence": "CC0"},
        {"text": "A long caption" * 20, "images": [image], "licence": "CC0"},
        {"text": "A long document " * 20 + "<image>", "images": [image]},
    ]
    line = f"check --dataset-path {write_jsonl(tmp_path, source)} --seq-length 100 --overlong truncate"
    report = command(f"{line} --json")[1]
    assert (report["schemas"], report["unread"]) == ({"caption": 2, "document": 1}, {"licence": 2})
    assert (report["truncated"], report["cut_off"]) == (2, {"answers": 1, "images": 1, "text": 1})
    assert "licence 2" in command(line)[1] and "licence" not in command(f"{line} --ignore id,licence")[1]


def test_preview_labels_tiles_and_shows_weights_special_tokens_and_unread_names(command, tmp_path, saved):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "weight": 0.25}]
    path = write_jsonl(tmp_path, [{"messages": turns, "images": [encoded(picture(0, 200, 100))], "<b>": 1}])
    processor = f"--processor-path {saved('small_smolvlm')} --processor-kwargs backend=torchvision"
    command(f"preview --dataset-path {path} {processor} --output {tmp_path}/page.html")
    page = (tmp_path / "page.html").read_text()
    assert "image 1, tile in row 2, column 3: 64 x 64" in page and "image 1, the whole image" in page
    assert "<sup>&times;0.25</sup>" in page and '<mark class="special">&lt;end_of_utterance&gt;</mark>' in page
    assert "not read: &lt;b&gt;" in page


def test_index_builds_what_the_loader_then_opens_and_can_rebuild(command, tmp_path):
    path = write_jsonl(tmp_path, rows(600, [0]) + rows(1))
    image = Path(f"{path}-600-0.png").rename(tmp_path / "aside")
    out = command(f"index --dataset-path {path}")[1]
    loader = MimoLoader(config(path, use_index=True, on_bad_sample="skip"), loading.ONE)
    assert "600 of 601 rows are usable" in out and str(loader._source.planner.indexes[0].folder) in out
    image.rename(f"{path}-600-0.png")
    with pytest.raises(DataError, match=r"stale.*--rebuild"):
        command(f"index --dataset-path {path}")
    assert "601 of 601" in command(f"index --dataset-path {path} --rebuild")[1]


def test_preview_marks_the_answers_and_keeps_dataset_text_as_text(command, tmp_path):
    path = write_jsonl(tmp_path, [{**rows(1)[0], "answer": HOSTILE}, {"question": "Q", "answer": [HOSTILE]}])
    command(f"preview --dataset-path {path} --output {tmp_path}/page.html")
    tags, marked = [], []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            marked.extend([data] * (tags[-1][0] == "mark" if tags else 0))

    page = (tmp_path / "page.html").read_text()
    Page().feed(page)
    assert [attributes["src"][:15] for tag, attributes in tags if tag in ("img", "script")] == ["data:image/jpeg"]
    assert r"<img src=x onerror=alert(1)>\x1b[2J\u202e<|im_end|>" in "".join(marked) and "Bad sample" in page


@pytest.mark.slow
def test_an_error_is_one_message_without_a_traceback_or_control_codes(tmp_path):
    path = write_jsonl(tmp_path / "a\x1b[2J", [{"question": "Q", "answer": " "}] * 12)
    result = python("-m", "mimo_loader.cli.main", "dry-run", "--dataset-path", path, check=False)
    assert result.returncode == 1 and "\x1b" not in result.stderr
    assert [line.split()[0] for line in result.stderr.splitlines()] == ["No", "No", "warning:", "Effective", "error:"]


def test_a_commands_own_flags_override_set_and_replace_what_says_the_same(tmp_path):
    from mimo_bridge.sft import main, options

    def train(line):
        args = main.make_parser().parse_args(f"--config {tmp_path}/a.yaml {line}".split())
        return read_settings(args, options.TRAIN_FLAGS).train

    (tmp_path / "a.yaml").write_text("train: {train_iters: 500}")
    assert train("--set train.train_full_dataset=false --set train.lr=0.1 --lr 0.5") == {
        "train_iters": 500,
        "train_full_dataset": False,
        "lr": 0.5,
    }
    assert train("--set train.train_iters=5 --train-full-dataset") == {"train_full_dataset": True}


@pytest.mark.parametrize("plan", [{}, {"packing": "full", "seq_length": 300, "balance": True}], ids=str)
def test_preview_of_a_step_shows_what_it_trained_on_and_reads_nothing_else(command, tmp_path, monkeypatch, plan):
    own = {"transform": "support.functions:reword", "image_transform": "support.functions:brighten", "pack_margin": 12}
    dataset = {"path": write_jsonl(tmp_path, rows(60, [1])), "holdout": 0.1, **own}
    with MimoLoader(config(dataset=dataset, **plan), layout(), 0) as loader:  # a first launch with smaller steps
        loading.take(loader, 3)
        loader.save_state(tmp_path / "run", 3)
        state = loader.state_dict()
    settings = config(dataset=dataset, global_batch_size=12, **plan)
    settings.to_yaml(tmp_path / "a.yaml")
    by_rank = [read(settings, layout(), rank, 12, state)[10:] for rank in (2, 3, 4)]
    batches = [batch for step in zip(*by_rank, strict=True) for batch in step]
    shown, view = [], TunedQwenImages.view
    monkeypatch.setattr(TunedQwenImages, "view", lambda *given: shown.append(given[1]) or view(*given))

    step = f"--step 9 --checkpoint-dir {tmp_path}/run"
    command(f"preview --config {tmp_path}/a.yaml {SPLIT} {step} --output {tmp_path}/p.html")
    page = re.sub("<[^>]*>", "", (tmp_path / "p.html").read_text())
    assert list(map(int, re.findall(r"Sample (\d+)", page))) == loading.ids(batches)
    questions = re.findall(r"Question[ .?\w]*? \d{3}", "".join(map(loading.text, batches)))
    assert len(questions) == len(shown) and re.findall(r"Question[ .?\w]*? \d{3}", page) == questions
    trained = loading.pixels(read(settings, layout(), 0, 11, state)[-1])["hidden_states"]
    first = load_processor(settings).stock.image_processor(shown[0], return_tensors="pt")["pixel_values"]
    loading.assert_same(trained[: len(first)], first)


def test_the_commands_see_only_the_rows_that_a_filter_keeps(command, tmp_path):
    source = [{**row, "lang": ["en", "de", "fr"][n % 3]} for n, row in enumerate(rows(30))]
    source[1]["answer"] = None
    flags = f"--dataset-path {write_jsonl(tmp_path, source)} --filter lang!=de|fr --num-workers 0"
    status, report = command(f"check {flags} --json")
    assert (status, report["rows"], report["left_out"]) == (0, 10, 20)
    assert "10 of 30 rows are usable" in command(f"index {flags} --rebuild")[1]
    command(f"preview {flags} --count 5 --output {tmp_path}/p.html")
    assert re.findall(r"Sample (\d+)", (tmp_path / "p.html").read_text()) == ["0", "6", "12", "18", "24"]
    assert command(f"describe {flags} --sample-ids 7")[1].split()[-2:] == [f"{tmp_path}/train.jsonl", "7"]
