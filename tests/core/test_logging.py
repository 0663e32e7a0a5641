"""Messages go through `logging`, for the API and for `--quiet` and `--debug`."""

import logging
import sys

from click.testing import CliRunner

from m2fpa_bench.cli import main
from m2fpa_bench.core.logging import PACKAGE_LOGGER, get_logger
from tests.support import UNALIGNED_OPTIONS, run_failing_command, write_subjects_csv

logger = get_logger("m2fpa_bench.example")


def test_message_is_printed_and_reaches_application_handlers(capsys, caplog):
    logger.info("100% done")
    assert capsys.readouterr().err == "100% done\n"
    assert caplog.record_tuples == [("m2fpa_bench.example", logging.INFO, "100% done")]


def test_message_is_printed_once_with_application_stream_handler(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    logger.info("message")
    assert capsys.readouterr().err == "message\n"


def test_package_level_filters_messages(capsys, caplog):
    with caplog.at_level(logging.WARNING, "m2fpa_bench"):
        logger.info("hidden")
        logger.warning("shown")
    assert capsys.readouterr().err == "shown\n"


def test_quiet_hides_progress_and_keeps_output(tmp_path):
    arguments = ["prepare", str(write_subjects_csv(tmp_path / "photos")), *UNALIGNED_OPTIONS, "--workers", "1"]
    default_result = CliRunner().invoke(main, [*arguments, "--out", "default"])
    quiet_result = CliRunner().invoke(main, ["--quiet", *arguments, "--out", "quiet"])
    assert default_result.stderr and not quiet_result.stderr
    assert quiet_result.stdout == default_result.stdout.replace("default", "quiet")
    assert PACKAGE_LOGGER.level == logging.INFO


def test_debug_adds_traceback_to_error():
    message = run_failing_command("evaluate", "missing")
    debug_message = run_failing_command("--debug", "evaluate", "missing")
    assert "Traceback" not in message
    assert "Traceback" in debug_message and debug_message.endswith(message)
