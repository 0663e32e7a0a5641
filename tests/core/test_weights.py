"""Downloading and verifying weights, against an HTTP server that the tests start on the loopback interface."""

import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import override

import pytest

from m2fpa_bench.core import weights
from tests.support import run_command, run_failing_command

VALID_CONTENT = b"weights" * 1000
VALID_SHA256 = hashlib.sha256(VALID_CONTENT).hexdigest()
FAILING_ROUTES = ["truncated", "wrong-content", "web-page", "not-found"]


class DownloadHandler(BaseHTTPRequestHandler):
    """Serves `VALID_CONTENT` at every route but `FAILING_ROUTES`."""

    def do_GET(self):
        invalid_bodies = {"/web-page": b"<html>Sign in</html>", "/wrong-content": VALID_CONTENT[::-1]}
        body = invalid_bodies.get(self.path, VALID_CONTENT)
        self.send_response(404 if self.path == "/not-found" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:100] if self.path == "/truncated" else body)

    @override
    def log_message(self, *_):
        pass


@pytest.fixture
def server_url(monkeypatch, tmp_path):
    """The URL of the test server, with a trailing slash. The weights directory is empty."""
    monkeypatch.setenv("M2FPA_BENCH_WEIGHTS", str(tmp_path / "weights"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), DownloadHandler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def set_sface_routes(server_url, monkeypatch):
    """A function that points SFace's download URLs at routes of the test server, and returns its local path."""

    def set_routes(*routes):
        urls = [server_url + route for route in routes]
        model = replace(weights.PUBLISHED_MODELS["sface"], file="sface.onnx", sources=urls, sha256=VALID_SHA256)
        monkeypatch.setitem(weights.MODELS_WITH_WEIGHTS, "sface", model)
        return model.path

    return set_routes


@pytest.fixture
def multi_file_directory(server_url, monkeypatch):
    """The local directory of the model `ict`, redefined to have one valid file and one that downloads wrongly."""
    parts = {"valid": VALID_SHA256, "wrong-content": VALID_SHA256}
    model = replace(weights.PUBLISHED_MODELS["ict"], sources=[server_url], parts=parts)
    monkeypatch.setitem(weights.MODELS_WITH_WEIGHTS, "ict", model)
    return model.path


@pytest.mark.parametrize("route", FAILING_ROUTES)
def test_fetch_discards_failed_download_and_can_be_retried(set_sface_routes, route):
    path = set_sface_routes(route)
    assert "Try again" in run_failing_command("weights", "fetch", "sface")
    assert not list(path.parent.iterdir())
    set_sface_routes("valid")
    run_command("weights", "fetch", "sface")
    assert path.read_bytes() == VALID_CONTENT
    assert weights.state("sface") == "ok"


@pytest.mark.parametrize("route", FAILING_ROUTES)
def test_fetch_falls_back_to_second_url(set_sface_routes, route):
    path = set_sface_routes(route, "valid")
    run_command("weights", "fetch", "sface")
    assert [file.read_bytes() for file in path.parent.iterdir()] == [VALID_CONTENT]


def test_fetch_verifies_each_file_of_model(multi_file_directory):
    assert "ict/wrong-content" in run_failing_command("weights", "fetch", "ict")
    assert [path.name for path in multi_file_directory.iterdir()] == ["valid"]
    assert weights.state("ict") == "missing"


@pytest.mark.parametrize(("byte_count", "expected_state"), [(100, "damaged"), (len(VALID_CONTENT), "ok")])
def test_state_verifies_each_file_of_model(multi_file_directory, byte_count, expected_state):
    multi_file_directory.mkdir(parents=True)
    (multi_file_directory / "valid").write_bytes(VALID_CONTENT)
    (multi_file_directory / "wrong-content").write_bytes(VALID_CONTENT[:byte_count])
    assert weights.state("ict") == expected_state


def test_fetch_rejects_model_that_needs_manual_download():
    assert "by hand" in run_failing_command("weights", "fetch", "ir50")


@pytest.mark.parametrize("name", ["ict", "facemesh"])
def test_published_head_models_are_optional(name):
    assert weights.PUBLISHED_MODELS[name].optional


@pytest.mark.parametrize(
    ("name", "repository"), [("yunet", "face_detection_yunet"), ("sface", "face_recognition_sface")]
)
def test_published_opencv_models_list_hugging_face_first(name, repository):
    first_url, second_url = weights.PUBLISHED_MODELS[name].sources
    assert first_url.startswith(f"https://huggingface.co/opencv/{repository}/")
    assert "opencv_zoo" in second_url


@pytest.mark.parametrize(
    "content", [VALID_CONTENT[:3000], b"<!DOCTYPE html><html></html>"], ids=["truncated", "web page"]
)
def test_commands_report_damaged_weights_on_every_run(set_sface_routes, prepared, content):
    path = set_sface_routes("valid")
    path.parent.mkdir()
    path.write_bytes(content)
    for _ in range(2):
        assert "damaged" in run_failing_command("evaluate", prepared, "--recognizer", "sface")
    assert "damaged" in run_command("weights", "list")


def test_evaluate_lists_all_missing_weights_with_sources(prepared):
    message = run_failing_command("evaluate", prepared)
    for expected_text in ("LightCNN_29Layers_V2_checkpoint.pth.tar", "AlfredXiangWu", "backbone_ir50", "face.evoLVe"):
        assert expected_text in message


def test_prepare_lists_fetch_commands_for_missing_weights(release):
    message = run_failing_command("prepare", release)
    assert "weights fetch yunet" in message
    assert "weights fetch bisenet" in message
