"""A fault of the decoder, the memory or the network is never skipped or recorded as a fault of the data."""

import gzip
import http.server
import re
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import simplejpeg
from PIL import PngImagePlugin

from mimo_loader import DataError, DatasetConfig, MimoLoader
from mimo_loader.index.scan import ScanTask
from mimo_loader.storage import files
from support.formats import write_parquet, write_tar
from support.loading import ONE, assert_same, config, encoded, ids, picture, read, rows


def failing(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.mark.parametrize("options", [{}, {"verify_index": True}])
@pytest.mark.parametrize(
    ("error", "message"),
    [(RuntimeError("no library"), "JPEG decoder fails on any image"), (MemoryError(), "this machine failed")],
)
def test_a_decoder_that_fails_is_blamed(monkeypatch, error, message, options):
    source = [{**row, "images": [encoded(picture(0), "JPEG")]} for row in rows(6)]
    read(config(), source=source)
    monkeypatch.setattr(simplejpeg, "decode_jpeg", failing(error))
    with pytest.raises(DataError, match=message):
        read(config(on_bad_sample="skip", **options), source=source)


def test_an_exception_from_a_signals_handler_makes_no_blank_image(monkeypatch):
    source, decode = [{**row, "images": [encoded(picture(0), "JPEG")]} for row in rows(6)], simplejpeg.decode_jpeg
    read(config(), source=source)

    def interrupted_once(data, **options):
        monkeypatch.setattr(simplejpeg, "decode_jpeg", decode)
        raise ZeroDivisionError

    monkeypatch.setattr(simplejpeg, "decode_jpeg", interrupted_once)
    with pytest.raises(ZeroDivisionError):
        read(config(on_bad_sample="skip"), source=source)


def test_a_data_file_that_is_away_while_it_is_indexed_is_an_error(tmp_path, monkeypatch):
    path, run = Path(write_tar(tmp_path / "a.tar", rows(6))), ScanTask.run
    monkeypatch.setattr(ScanTask, "run", lambda *given: path.rename(tmp_path / "away") and run(*given))
    with pytest.raises(DataError, match="There is no file"):
        read(config(path, use_index=True, on_bad_sample="skip", cache_dir=tmp_path / "cache"))
    assert not list(tmp_path.glob("cache/parts/*/*"))


def test_a_header_reader_that_fails_is_blamed(monkeypatch):
    settings, source = config(on_bad_sample="skip"), rows(6)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "_open", failing(SyntaxError("no zlib")))
    with pytest.raises(DataError, match="PNG decoder fails on any image"):
        read(settings, source=source)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A real HTTP server for `tmp_path`, with habits that a test can switch on."""
    monkeypatch.setattr(files, "_WAITS", (0, 0, 0, 0))
    habits = SimpleNamespace(failures=[], stalls=False, compresses=None, ranges=True, sent=0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.answer(403)  # a signature covers one method

        def do_GET(self):
            path = tmp_path / self.path.partition("?")[0][1:]
            if habits.stalls:
                return time.sleep(3)
            if habits.failures or not path.exists():
                return self.answer(habits.failures.pop() if habits.failures else 404)
            data, wanted = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            if habits.compresses == "always" or (habits.compresses and "gzip" in self.headers["Accept-Encoding"]):
                return self.answer(200, gzip.compress(data), {"Content-Encoding": "gzip"})
            if not wanted or not habits.ranges:
                return self.answer(200, data)
            start, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
            return self.answer(206, data[start : last + 1], {"Content-Range": f"bytes {start}-{last}/{len(data)}"})

        def answer(self, status, body=b"", headers=()):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **dict(headers)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            habits.sent += len(body)
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.handle_error = lambda *arguments: None  # a client that hangs up
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        habits.url = f"http://127.0.0.1:{running.server_port}"
        yield habits
        running.shutdown()


@pytest.mark.parametrize("status", [403, 408, 503])
def test_a_passing_http_error_is_retried_and_a_lasting_one_is_never_recorded(server, tmp_path, status):
    picture(0).save(tmp_path / "a.png")
    source = [{"image": f"{server.url}/{name}.png", "caption": "C"} for name in ("a", "a", "absent")]
    dataset = DatasetConfig(allow_remote_images=True)
    settings = config(dataset=dataset, micro_batch_size=1, use_index=True, on_bad_sample="skip")
    server.failures = [status] * 5
    with pytest.raises(DataError, match=f"Cannot read .*a.png.*{status}"):
        read(settings, source=source)
    server.failures = [status] * 2
    assert sorted(ids(read(settings, source=source))) == [0, 1]


def test_a_server_that_stalls_at_start_up_meets_the_timeout(server):
    server.stalls = True
    with pytest.raises(DataError, match=r"no answer in time .*0\.3 s"):
        MimoLoader(config(f"{server.url}/a.tar", workers={"timeout": 0.3}), ONE)


@pytest.mark.parametrize("habit", [{"compresses": "if allowed"}, {"compresses": "always"}, {"ranges": False}])
def test_a_server_that_compresses_or_has_no_ranges_gives_the_same_rows(server, tmp_path, habit):
    vars(server).update(habit)
    expected = read(config(write_tar(tmp_path / "a.tar", rows(6))))
    assert_same(read(config(f"{server.url}/a.tar")), expected)


def test_a_url_that_is_signed_for_get_alone_is_not_read_more_than_another(server, tmp_path):
    expected = read(config(write_parquet(tmp_path / "a.parquet", rows(24))))
    assert_same(read(config(f"{server.url}/a.parquet?signature=1")), expected)
    assert server.sent < 1.5 * (tmp_path / "a.parquet").stat().st_size + 65536
