"""A user's own images in directories, including what phones and file servers add to them."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.readers import read_dataset
from m2fpa_bench.results import load
from m2fpa_bench.store.prepared import PreparedDataset
from tests.support import collapse_whitespace, create_empty_files, run_command, run_failing_command, write_random_image

SUBJECT_PATHS = ["ann/1.jpg", "ann/2.jpg", "bob/1.jpg", "bob/2.jpg"]
ARCHIVE_PREFIXES = ["", "unpacked/door/"]


def read_empty_files(*paths):
    """Create `paths` as empty files under `photos/`, and read that directory."""
    return read_dataset(create_empty_files(Path("photos"), list(paths)))


def get_subjects_and_roles(samples):
    return samples.table[["subject", "role"]].to_numpy().tolist()


def get_diagnostic_parameters(samples, code):
    return [diagnostic.parameters for diagnostic in samples.diagnostics if diagnostic.has_code(code)]


@pytest.mark.parametrize("prefix", ARCHIVE_PREFIXES)
def test_read_dataset_accepts_one_directory_per_subject(prefix):
    samples = read_empty_files(*(prefix + path for path in ("Ann/1.jpg", "Ann/may/2.JPG", "Bo/1.png", "loose.jpg")))
    assert get_subjects_and_roles(samples) == [["Ann", "gallery"], ["Ann", "probe"], ["Bo", "gallery"]]
    assert get_diagnostic_parameters(samples, Code.FALLBACK_LAYOUT) == [{"layout": "a folder a person"}]
    assert get_diagnostic_parameters(samples, Code.UNKNOWN_IMAGES_SKIPPED) == [
        {"count": 1, "examples": [f"{prefix}loose.jpg"]}
    ]


@pytest.mark.parametrize("prefix", ARCHIVE_PREFIXES)
def test_read_dataset_accepts_one_directory_per_role(prefix):
    paths = ("Gallery/Ann/1.jpg", "Gallery/Cy.jpg", "Probes/Ann/1.jpg", "Probes/Bo/1.jpg")
    samples = read_empty_files(*(prefix + path for path in paths))
    expected = [["Ann", "gallery"], ["Ann", "probe"], ["Bo", "stranger"], ["Cy", "gallery"]]
    assert get_subjects_and_roles(samples) == expected


@pytest.mark.parametrize(
    ("paths", "expected_message"),
    [
        (["0001/White/Normal/renamed.jpg", "0002/White/Normal/renamed.jpg"], "damaged copy of m2fpa"),
        (["neutral_front/a.jpg", "smiling_front/a.jpg"], "damaged copy of london"),
        (["Al/a.jpg", "Bo/b.jpg", "./pairs.txt"], "damaged copy of lfw"),
        (["Al/Al_0001.jpg", "Bo/Bo_0001.jpg"], "--dataset folders"),
        (["gallery/ann/1.jpg", "probes/Ann/1.jpg"], "letter case"),
        (["gallery/ann/1.jpg", "others/ann/1.jpg"], "not both a gallery and probes"),
        (["door/ann/1.jpg", "desk/ann/1.jpg"], "do not say who is who"),
        (["staff/ann/1.jpg", "staff/bo/1.jpg", "cy/1.jpg"], "one person or several"),
        (["gallery/ann.jpg", "gallery/ann (2).jpg", "probes/ann/1.jpg"], "a second photograph of ann"),
    ],
)
def test_inspect_rejects_ambiguous_directories(tmp_path, paths, expected_message):
    assert expected_message in collapse_whitespace(
        run_failing_command("inspect", create_empty_files(tmp_path / "data", paths))
    )


@pytest.mark.parametrize("source", ["faces", "faces/train.rec"])
@pytest.mark.parametrize("other_file", ["property", "preview.png"])
def test_read_dataset_identifies_record_io(source, other_file, tmp_path):
    create_empty_files(tmp_path / "faces", ["train.rec", "train.idx", other_file])
    with pytest.raises(UserError, match=r"train.rec: it is an MXNet RecordIO file. Extract"):
        read_dataset(source)


def test_read_dataset_detects_symlink_cycle_without_inode_numbers(tmp_path, monkeypatch):
    real_stat = os.stat

    def get_status_without_inode(*arguments, **options):
        mode, _inode, _device, *other_fields = real_stat(*arguments, **options)
        return os.stat_result((mode, 0, 0, *other_fields))

    root = create_empty_files(tmp_path / "data", ["a/1.jpg", "a/deep/2.jpg", "b/1.jpg"])
    (root / "a/up").symlink_to(root)
    monkeypatch.setattr(os, "stat", get_status_without_inode)
    assert read_dataset(root).table.path.tolist() == ["a/1.jpg", "a/deep/2.jpg", "b/1.jpg"]


@pytest.mark.parametrize(
    "directory", ["ann/@eaDir/1.jpg", "#recycle/cy", "$RECYCLE.BIN", "ann/.@__thumb", "@Recycle", "ann/_thumbs"]
)
def test_read_dataset_skips_file_server_directories(directory):
    assert read_empty_files(*SUBJECT_PATHS, f"{directory}/small.jpg").table.path.tolist() == SUBJECT_PATHS


def test_read_dataset_treats_val_with_images_as_subject():
    samples = read_empty_files("Val/1.png", "Val/2.png", "ann/1.png", "ann/2.png")
    assert set(samples.table.subject) == {"Val", "ann"}


def test_read_dataset_merges_directories_with_equivalent_unicode_names():
    assert read_empty_files("Jo Sé/1.jpg", "Jo\u00a0Sé/2.jpg", "b/1.jpg").table.subject.nunique() == 2


@pytest.mark.parametrize(
    "directory", ["strangers", "Unknown", "visitors", "_unknown people", "not enrolled", "strangers2"]
)
@pytest.mark.parametrize(
    ("stranger_paths", "expected_subject_count"), [(["1.jpg", "2.jpg"], 1), (["ann/1.jpg", "y/1.jpg"], 2)]
)
@pytest.mark.parametrize("other_paths", [SUBJECT_PATHS, ["gallery/ann/1.jpg", "probes/ann/2.jpg"]])
def test_read_dataset_recognizes_directory_of_strangers(directory, stranger_paths, expected_subject_count, other_paths):
    table = read_empty_files(*other_paths, *(f"{directory}/{path}" for path in stranger_paths)).table
    is_stranger = table.role == "stranger"
    assert (is_stranger == table.path.str.startswith(directory)).all()
    assert table.subject[is_stranger].nunique() == expected_subject_count


@pytest.mark.parametrize("parent", ["probes/strangers", "probes/Unknown", "test/visitors"])
def test_read_dataset_separates_subdirectories_of_strangers(parent):
    samples = read_empty_files("gallery/ann/1.png", "probes/ann/2.png", f"{parent}/A/1.png", f"{parent}/B/1.png")
    strangers = samples.table.query("role == 'stranger'")
    assert strangers.subject.tolist() == [f"{Path(parent).name}/{name}" for name in "AB"]


@pytest.mark.parametrize("name", ["visitor 1", "guest_07", "Otherson"])
def test_read_dataset_treats_numbered_visitor_as_subject(name):
    assert "stranger" not in set(read_empty_files(*SUBJECT_PATHS, f"{name}/1.jpg", f"{name}/2.jpg").table.role)


def test_read_dataset_keeps_enrolled_subject_named_like_strangers():
    table = read_empty_files("gallery/Guest/1.png", "probes/Guest/day1/1.png", "probes/Guest/day2/1.png").table
    assert set(table.subject) == {"Guest"}
    assert table.role.tolist() == ["gallery", "probe", "probe"]


def test_read_dataset_treats_video_as_track():
    samples = read_empty_files(*SUBJECT_PATHS, "ann/door.MOV")
    assert set(samples.table.track) == {"", "ann/door.MOV"}
    assert [diagnostic.code for diagnostic in samples.diagnostics] == ["fallback_layout"]


def test_pose_command_logs_skipped_video(caplog):
    create_empty_files(Path("photos"), ["ann/door.MOV"])
    write_random_image(Path("photos/ann/1.jpg"), 0)
    run_command("pose", "photos", "--landmarks", "none")
    assert "ann/door.MOV" in caplog.text


@pytest.mark.slow
def test_unlabelled_directories_yield_gallery_and_threshold(shared_data_directory, sface_options):
    # Copy Pointing'04 under names that reveal no pose.
    source_directory = shared_data_directory / "data/pointing04"
    table = read_dataset(source_directory).table.query("series == '1' and abs(pitch) <= 30 and yaw % 30 == 0")
    degrees_by_path = {}
    for number, row in enumerate(table.sample(frac=1, random_state=0).itertuples()):
        path = f"guest-{row.subject}/{number}.jpg"
        degrees_by_path[path] = np.hypot(row.pitch, row.yaw)
        Path("all", path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_directory / row.path, f"all/{path}")

    prepare_output = run_command("prepare", "all", "--out", "enrolled")
    gallery_paths = PreparedDataset("enrolled").index.query("role == 'gallery'").path.tolist()
    assert len(gallery_paths) == 10
    assert all(degrees_by_path[path] <= 20 for path in gallery_paths)
    assert all(path in prepare_output for path in gallery_paths)

    # Enrol seven of the subjects with those images, which makes the other three strangers.
    shutil.copytree("all", "door/probes")
    for path in gallery_paths[:7]:
        os.renames(f"door/probes/{path}", f"door/gallery/{path}")
    assert "3 strangers: guest-08, guest-09, guest-10" in collapse_whitespace(run_command("prepare", "door"))
    assert "Poses are estimates" in collapse_whitespace(run_command("evaluate", *sface_options))
    assert 0.2 < load("results").metric("threshold@far=0.001").value.item() < 0.7
    assert 'id="rejections-map-sface-original"' in Path("results/report.html").read_text()
