"""Credentials reach the server that asks for them, and nothing else."""

import dataclasses
import json
import pickle
import traceback

import pytest

from mimo_loader import ConfigError, DataError, DatasetConfig, LoaderConfig, MimoLoader, StateError
from mimo_loader.cli.main import main
from mimo_loader.plan.state import upgrade
from support import web
from support.formats import write_tar
from support.loading import ONE, assert_same, config, read, rows, write_jsonl

PASSWORDS = ["SECRET", "SEC/RET", "/SECRET", "SEC@RET", "SEC?RET#", "SEC RET"]
URLS = [
    *(f"http://me:{password}@HOST/train.jsonl" for password in PASSWORDS),
    "http://SECRET@HOST/train.jsonl",
    "http://HOST/a.tar?sig=SECRET",
    "http://HOST/a.tar?SECRET",
    "http://HOST/{a.tar?SECRET,b.tar?sig=SECRET}",
]


def assert_hidden(*shown):
    text = " ".join(map(str, shown))
    assert "SEC" not in text and "RET" not in text, text


def failure(kind, action):
    with pytest.raises(kind) as caught:
        action()
    return "".join(line for line in traceback.format_exception(caught.value) if not line.startswith("  File"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    write_jsonl(folder, rows(6))
    write_tar(folder / "a.tar", rows(6))
    write_tar(folder / "b.tar", [])
    logins = ["SECRET:", *(f"me:{password}" for password in PASSWORDS)]
    with web.serving(web.folder_behind(folder, logins, ["SECRET", "sig=SECRET"])) as server:
        server.folder = folder
        yield server


@pytest.mark.parametrize("url", URLS)
def test_a_url_is_read_with_its_credentials_and_shows_them_nowhere(site, url, tmp_path, caplog):
    settings = config(url.replace("HOST", site.host), cache_dir=tmp_path, use_index=True)
    with caplog.at_level("DEBUG", "mimo_loader"), MimoLoader(settings, ONE) as loader:
        batches, manifest = list(loader), loader._source.opener(for_service=True)
        assert_hidden(upgrade(loader.state_dict()), loader.stats(), loader.describe(0), batches[0].datasets, manifest)
    assert_same(batches, read(config(), source=rows(6)))
    assert pickle.loads(pickle.dumps(manifest))().reader.catalog.rows == 6
    assert_hidden(settings, settings.to_yaml(), json.dumps(dataclasses.asdict(settings)), caplog.text)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"SEC" in path.read_bytes()]


@pytest.mark.parametrize("url", URLS)
def test_no_error_shows_the_credentials_of_a_url(site, url, monkeypatch):
    monkeypatch.setattr("mimo_loader.storage.files._WAITS", ())
    url = url.replace("HOST", site.host)
    for wrong, cause in (
        (url.replace("RET", "RETS"), "403"),
        (url.replace("a.tar", "c.tar").replace("train", "c"), ""),
    ):
        shown = failure(DataError, lambda wrong=wrong: read(config(wrong)))
        assert site.host in shown and (cause or "There is no file") in shown
        assert_hidden(shown)


def test_an_image_root_has_a_login_of_its_own(site, tmp_path):
    (tmp_path / "a.jsonl").write_bytes((site.folder / "train.jsonl").read_bytes())
    dataset = DatasetConfig(path=tmp_path / "a.jsonl", image_root=f"http://me:SEC/RET@{site.host}")
    assert_same(read(config(dataset=dataset)), read(config(), source=rows(6)))
    elsewhere = dataclasses.replace(dataset, image_root=f"http://me:SEC/RET@{site.host}/other")
    assert_hidden(dataset, failure(DataError, lambda: read(config(dataset=elsewhere))))


@pytest.mark.parametrize("url", ["http://me:SEC/RET@HOST/train.jsonl", "http://HOST/a.tar?SECRET"])
def test_commands_show_no_credentials(site, url, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mimo_loader.cli.main.quieten", lambda: None)
    flags = ["--dataset-path", url.replace("HOST", site.host), "--num-workers", "0"]
    assert main(["check", *flags, "--seq-length", "3"]) == 1
    assert main(["preview", *flags, "--output", str(tmp_path / "a.html")]) == 0
    with pytest.raises(SystemExit):
        main(["check", "--processor-kwargs", "token=*SECRET"])
    with pytest.raises(SystemExit):
        main(["check", "--dataset-pth", flags[1], "--processor-kwarg", "token=SECRET"])
    assert main(["check", "--config", flags[1]]) == 1
    shown, page = "".join(capsys.readouterr()), (tmp_path / "a.html").read_text()
    assert site.host in shown and site.host in page and "SEC/RET" not in page and "SECRET" not in page
    assert_hidden(shown)


@pytest.mark.parametrize(
    "values",
    [
        {"dataset": [{"path": "s3://b/a", "storage_options": {"secret": "SECRET"}}, 5]},
        {"dataset": [DatasetConfig(path="http://me:SECRET@host/a"), 5]},
        {"dataset": "http://me:SECRET@host/a.jsonl"},
        {"dataset": {"path": ["http://host/a.jsonl?SECRET"]}},
        {"dataset": {"storage_options": "secret=SECRET"}},
        {"processor_kwargs": "token=SECRET"},
        {"order": [{"processor_kwargs": {"token": "SECRET"}}]},
    ],
)
def test_a_wrong_value_is_shown_without_credentials(values):
    with pytest.raises(ConfigError, match="is not valid") as caught:
        LoaderConfig(micro_batch_size=1, **values)
    assert_hidden(caught.value)
    assert caught.value.__cause__ is caught.value.__context__ is None  # pydantic's error quotes the input


@pytest.mark.parametrize("values", [{"workers": {"pool": URLS[0]}}, {"dataset": {"filter": URLS[-3]}}])
def test_a_url_under_the_wrong_key_is_shown_without_credentials(values):
    assert_hidden(failure(ConfigError, lambda: LoaderConfig(micro_batch_size=1, **values)))


def test_options_are_written_with_where_the_data_is_and_without_credentials():
    public = {"endpoint_url": "https://s3.example.com", "anon": False, "client_kwargs": {"region_name": "eu"}}
    secret = {"key": "SECRET", "headers": {"X-Own": "SECRET"}, "auth": ("me", "SECRET"), "password": 1234}
    given = {"token": "SECRET", "eos_token": "</s>", "chat_template": "See https://example.com/?a=b"}
    settings = config(dataset={"storage_options": public | secret}, processor_kwargs=given)
    masked = {"key": "***", "headers": {"X-Own": "***"}, "auth": "***", "password": "***"}
    assert settings.to_dict()["dataset"]["storage_options"] == public | masked
    assert settings.to_dict()["processor_kwargs"] == given | {"token": "***"}
    assert_hidden(settings, settings.to_yaml())
    assert pickle.loads(pickle.dumps(settings)) == dataclasses.replace(settings) == settings
    assert dataclasses.replace(settings, processor_kwargs=given | {"token": "another"}) != settings


@pytest.mark.parametrize(
    ("dataset", "name"),
    [
        ({"path": "http://HOST/a.tar?version=2"}, "path"),
        ({"path": "http://me:SECRET@HOST/a.tar"}, "path"),
        ({"path": "a.jsonl", "image_root": "http://me:SECRET@HOST"}, "image_root"),
        ({"path": "http://HOST/a.tar", "storage_options": {"params": {"user": "me"}}}, "storage_options.params.user"),
    ],
)
def test_yaml_without_its_credentials_reads_no_other_data(site, tmp_path, dataset, name):
    config(dataset=json.loads(json.dumps(dataset).replace("HOST", site.host))).to_yaml(tmp_path / "a.yaml")
    with pytest.raises(ConfigError, match=f"^{name} is .* left out when the config was written"):
        read(LoaderConfig.from_yaml(tmp_path / "a.yaml"))


@pytest.mark.parametrize(
    "path",
    [
        "hf://datasets/team/rows@v2/a?.jsonl",
        "http://127.0.0.1:80/a@2x/a.tar",
        "http://[::1]:80/a@2x/a.tar",
        "abfs://container@account.example/a.tar",
        "data/me:a@b?c=d.jsonl",
    ],
)
def test_what_only_looks_like_a_credential_is_kept(path):
    assert DatasetConfig.from_dict(DatasetConfig(path=path).to_dict()).path == path


@pytest.mark.parametrize("token", ["SECRET", "SECRET\n"])
def test_a_processors_token_reaches_only_the_hub(token, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the hub client's, between tries
    seen = set()
    settings = config(processor="team/model", processor_kwargs={"token": token, "cache_dir": str(tmp_path)})
    with web.as_the_hub(lambda request: seen.add(request.headers.get("Authorization")) or 404):
        assert_hidden(failure(ConfigError, lambda: read(settings, source=rows(6))))
    assert "Bearer SECRET" in seen or token != "SECRET"


def test_the_folder_of_saved_states_shows_no_credentials(site):
    with MimoLoader(config(), ONE, source=rows(6)) as loader:
        assert_hidden(failure(ConfigError, lambda: loader.save_state("nowhere://me:SEC/RET@host/run", 1)))
        assert_hidden(failure(StateError, lambda: loader.restore_state(f"http://me:SECRET@{site.host}/run", 1)))


def test_a_url_that_was_pasted_with_a_space_before_it_is_hidden_too():
    assert_hidden(config(" https://me:SECRET@host/a.jsonl"))
