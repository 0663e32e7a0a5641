"""The command `sheets`."""

from pathlib import Path

from m2fpa_bench.core.images import read_image
from tests.support import run_command, run_failing_command


def test_sheets_have_the_checkpoint_size_as_png_and_pdf(prepared, checkpoint):
    run_command("sheets", prepared, "--model", checkpoint, "--model", "demo-frontalizer")
    shapes = {path.stem: read_image(path).shape[:2] for path in Path("sheets").glob("*.png")}
    assert shapes == {"poses": (146, 930), "extreme": (146, 336), "pairs": (278, 270), "methods": (278, 336)}
    assert all(Path(f"sheets/{name}.pdf").read_bytes().startswith(b"%PDF") for name in shapes)


def test_sheets_reject_model_trained_on_test_subject(prepared):
    Path("seen.txt").write_text("synthetic-0/0007\n")
    assert "trained on these test" in run_failing_command(
        "sheets", prepared, "--model", "demo-frontalizer,trained-on=seen.txt"
    )
