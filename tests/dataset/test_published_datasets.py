"""The readers and protocols of Pointing'04, London, Multi-PIE, CAS-PEAL, LFW and CFP."""

import shutil
from itertools import product
from pathlib import Path

import pytest

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.dataset.inspect import inspect
from m2fpa_bench.dataset.protocol import load_protocol
from m2fpa_bench.dataset.readers import detect_layouts, multipie, read_dataset
from m2fpa_bench.dataset.split import Split
from m2fpa_bench.dataset.tree import FileTree
from m2fpa_bench.results import load
from tests.support import (
    COARSE_RECOGNIZER_OPTIONS,
    MINIMAL_TRAINING_OPTIONS,
    create_empty_files,
    read_rank1_csv,
    run_command,
    run_failing_command,
)


def copy_image(source_path, target_path):
    target_path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source_path, target_path)


def get_role_counts(inspection):
    return [inspection.counts[role] for role in ("training images", "gallery images", "probes")]


def test_pointing04_reader_converts_angle_signs(shared_data_directory):
    row = (
        read_dataset(shared_data_directory / "data/pointing04")
        .table.set_index("path")
        .loc["Person08/person08123-30+45.jpg"]
    )
    assert (row.subject, row.series, row.pitch, row.yaw) == ("08", "1", 30, -45)


def test_pointing04_default_protocol_has_expected_probe_count(shared_data_directory):
    assert inspect(shared_data_directory / "data/pointing04").counts["probes"] == 1840


def test_pointing04_split_protocol_has_expected_counts(shared_data_directory):
    assert get_role_counts(inspect(shared_data_directory / "data/pointing04", protocol="pointing04-split")) == [
        930,
        5,
        920,
    ]


def test_london_reader_parses_labels(shared_data_directory):
    row = (
        read_dataset(shared_data_directory / "data/london")
        .table.set_index("path")
        .loc["smiling_left_3quarter/003_07.jpg"]
    )
    assert (row.subject, row.yaw, row.expression, row.split) == ("003", -45, "smiling", "test")


@pytest.mark.parametrize(("protocol", "expected_counts"), [("london", [0, 102, 816]), ("london-split", [660, 36, 288])])
def test_london_protocol_has_expected_counts(shared_data_directory, protocol, expected_counts):
    inspection = inspect(shared_data_directory / "data/london", protocol=protocol)
    assert get_role_counts(inspection) == expected_counts
    assert not inspection.departures


def list_multipie_paths():
    """Return image paths with as many subjects and sessions as the complete Multi-PIE has."""
    sessions_by_subject = {subject: (1, 2, 3, 4) if subject <= 21 else (1, 2, 3) for subject in range(1, 201)}
    test_subjects = [subject for subject in range(201, 347) if subject not in range(213, 222)]
    for index, subject in enumerate(test_subjects):
        sessions_by_subject[subject] = (1, 2, 4) if index < 26 else (1 + index % 3, 4)
    # The protocol must ignore the elevated camera 081 and the second recording.
    captures = [*product(["01"], [*multipie.CAMERA_IDS, "081"], range(20)), ("02", "051", 7)]
    return [
        f"session{session:02d}/multiview/{subject:03d}/{recording}/{camera_id[:2]}_{camera_id[2]}/"
        f"{subject:03d}_{session:02d}_{recording}_{camera_id}_{light:02d}.png"
        for subject, sessions in sessions_by_subject.items()
        for session in sessions
        for recording, camera_id, light in captures
    ]


def test_multipie_default_protocol_has_counts_of_setting_2():
    tree = FileTree(Path(), sorted(list_multipie_paths()), [], [])
    assert detect_layouts(tree) == ["multipie"]
    samples = multipie.read_multipie(tree, tree)
    split = Split.from_protocol(samples.table, load_protocol(None, samples.layout))
    assert len(split.train) == split.protocol.expected.train == 161460
    assert len(split.gallery) == 137
    assert len(split.probes) == 72000
    assert not samples.departures
    assert not split.find_departures()


@pytest.fixture(scope="module")
def prepared_multipie(shared_data_directory, find_photograph, tmp_path_factory):
    """Photographs of Pointing'04 under Multi-PIE's file names: one training and four test subjects, two lights."""
    directory = tmp_path_factory.mktemp("multipie")
    yaw_by_camera = dict(zip(multipie.CAMERA_IDS[::3], range(-90, 91, 45), strict=True))
    for subject, camera_id, (series, light) in product(range(1, 6), yaw_by_camera, [(1, 7), (2, 6)]):
        file_name = f"{199 + subject}_02_01_{camera_id}_{light:02d}_cropped.jpg"
        copy_image(find_photograph(subject, 0, yaw_by_camera[camera_id], series), directory / "images" / file_name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("M2FPA_BENCH_WEIGHTS", str(shared_data_directory / "models"))
        run_command("prepare", directory / "images", "--parser", "landmarks", "--out", directory / "prepared")
    return directory / "prepared"


def test_multipie_subset_is_scored_with_departure(prepared_multipie, sface_options):
    run_command("evaluate", prepared_multipie, *sface_options)
    summary = load("results").summary
    assert any(diagnostic.has_code(Code.TOO_FEW_IMAGES) for diagnostic in summary.diagnostics)
    assert summary.settings.gallery_light == "07"
    assert read_rank1_csv("results").probes.sum() == 32
    assert read_rank1_csv("results").hits.sum() >= 30


def test_multipie_gallery_light_option_is_zero_padded(prepared_multipie):
    run_command("evaluate", prepared_multipie, *COARSE_RECOGNIZER_OPTIONS, "--gallery-light", "6")
    assert load("results").summary.settings.gallery_light == "06"


def test_multipie_subset_can_be_trained_on(prepared_multipie):
    run_command("train", prepared_multipie, *MINIMAL_TRAINING_OPTIONS, "--steps", 1)


def test_multipie_setting_1_has_no_probes_in_session_2(prepared_multipie):
    assert "no probes" in run_failing_command(
        "evaluate", prepared_multipie, *COARSE_RECOGNIZER_OPTIONS, "--protocol", "multipie-setting1"
    )


def format_caspeal_stem(subject, pose_code, resolution=1):
    return f"MY_{subject:06d}_IEU+00_P{pose_code}_EN_A0_D0_T0_BB_M0_R{resolution}_S0"


def test_caspeal_reader_requires_gallery_list(tmp_path):
    create_empty_files(tmp_path, [f"POSE/000001/{format_caspeal_stem(1, 'M+15')}.tif"])
    assert "Gallery.txt is missing" in run_failing_command("inspect", tmp_path)


def test_caspeal_subset_is_scored_at_labelled_poses(find_photograph, sface_options):
    gallery_lines = []
    for subject in range(1, 5):
        gallery_stem = format_caspeal_stem(subject, "M+00")
        copy_image(find_photograph(subject), Path(f"caspeal/FRONTAL/Normal/{gallery_stem}.tif"))
        gallery_lines.append(f"FRONTAL\\Normal\\{gallery_stem}\r\n")
        for pose_code, pitch, yaw in (("U-45", -30, -45), ("D+30", 30, 30), ("M+15", 0, 15)):
            probe_stem = format_caspeal_stem(subject, pose_code, resolution=0)
            copy_image(find_photograph(subject, pitch, yaw, 2), Path(f"caspeal/POSE/{subject:06d}/{probe_stem}.tif"))
    list_path = Path("caspeal/Evaluation Prototype/Gallery/Gallery.txt")
    list_path.parent.mkdir(parents=True)
    list_path.write_text("".join(gallery_lines))
    run_command("prepare", "caspeal", "--parser", "none")
    run_command("evaluate", *sface_options)
    assert read_rank1_csv("results")[["pitch", "yaw", "hits"]].to_numpy().tolist() == [
        [-30, -45, 4],
        [0, 15, 4],
        [30, 30, 4],
    ]


def test_caspeal_complete_dataset_has_no_departures(tmp_path):
    subjects = range(1040)
    pose_codes = [f"{tilt}{yaw:+03d}" for tilt in "UMD" for yaw in range(-45, 46, 15)]
    gallery = [f"FRONTAL/Normal/{format_caspeal_stem(subject, 'M+00')}_G" for subject in subjects]
    probes = [f"POSE/{subject:06d}/{format_caspeal_stem(subject, code)}" for subject in subjects for code in pose_codes]
    # The real dataset lacks eight of the probes.
    create_empty_files(tmp_path, [f"{path}.tif" for path in gallery + probes[8:]])
    (tmp_path / "Gallery.txt").write_text("\n".join(gallery))
    assert not inspect(tmp_path).departures


def assert_valid_pairs(samples, expected_pair_count):
    """Assert that the ten folds are balanced, that the flags agree with the subjects, and that no image is missing."""
    pairs = samples.pairs
    assert pairs.groupby(["fold", "same"]).size().tolist() == [expected_pair_count // 20] * 20
    subject_by_path = samples.table.set_index("path").subject
    has_equal_subjects = pairs["first"].map(subject_by_path) == pairs["second"].map(subject_by_path)
    assert (has_equal_subjects == pairs.same).all()
    assert not samples.departures


def test_lfw_reader_parses_official_pair_list(shared_data_directory, tmp_path):
    images = set()
    for line in (shared_data_directory / "data/lfw/pairs.txt").read_text().splitlines()[1:]:
        fields = line.split()
        second_subject = fields[0] if len(fields) == 3 else fields[2]
        images |= {(fields[0], fields[1]), (second_subject, fields[-1])}
    create_empty_files(tmp_path, [f"{subject}/{subject}_{int(number):04d}.jpg" for subject, number in images])
    assert_valid_pairs(read_dataset(tmp_path, lists=shared_data_directory / "data/lfw"), 6000)


def test_lfw_inspection_counts_only_present_images(shared_data_directory, tmp_path):
    inspection = inspect(
        create_empty_files(tmp_path, ["Abel_Pacheco/Abel_Pacheco_0001.jpg"]), lists=shared_data_directory / "data/lfw"
    )
    assert [inspection.counts[name] for name in ("images", "subjects", "pairs")] == [1, 1, 6000]
    assert inspection.missing[0].startswith("7,700 files")


def test_cfp_reader_parses_official_pair_lists(shared_data_directory, tmp_path):
    images = [*product(["frontal"], range(1, 11)), *product(["profile"], range(1, 5))]
    paths = [
        f"Data/Images/{subject:03d}/{view}/{number:02d}.jpg" for subject in range(1, 501) for view, number in images
    ]
    assert_valid_pairs(
        read_dataset(create_empty_files(tmp_path, paths), lists=shared_data_directory / "data/cfp"), 7000
    )


@pytest.mark.parametrize("has_indices", [True, False])
def test_cfp_reader_accepts_alternative_image_lists(shared_data_directory, tmp_path, has_indices):
    create_empty_files(tmp_path, ["Data/Images/001/frontal/01.jpg"])
    shutil.copytree(shared_data_directory / "data/cfp/Protocol/Split", tmp_path / "Protocol/Split")
    for view_letter in "FP":
        official_list = (shared_data_directory / f"data/cfp/Protocol/Pair_list_{view_letter}.txt").read_text()
        entries = [line if has_indices else line.split()[1] for line in official_list.replace("../", "").splitlines()]
        (tmp_path / f"Protocol/image_list_{view_letter}.txt").write_text("\n".join(entries))
    assert read_dataset(tmp_path).pairs.equals(read_dataset(tmp_path, lists=shared_data_directory / "data/cfp").pairs)
