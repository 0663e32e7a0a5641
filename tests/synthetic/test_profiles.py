import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.synthetic.profiles import render_profiles, select_test_subjects
from tests.support import run_command, run_failing_command

CELEBA_HQ_OPTIONS = ("--parser", "none", "--views", 1, "--test-images", 3)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=7), st.integers(1, 20), st.integers(0, 99))
def test_select_test_subjects_reaches_nearest_total(image_counts, target_count, seed):
    subsets = (subset for size in range(1, len(image_counts) + 1) for subset in combinations(image_counts, size))
    min_error = min(abs(sum(subset) - target_count) for subset in subsets)
    subjects = select_test_subjects(pd.Series(image_counts), target_count, seed)
    assert abs(sum(image_counts[subject] for subject in subjects) - target_count) == min_error


def test_select_test_subjects_is_exact_at_celeba_hq_size():
    image_counts = pd.Series(np.random.default_rng(0).integers(1, 10, 6217))
    assert image_counts[select_test_subjects(image_counts, 3451, 0)].sum() == 3451


@pytest.fixture(scope="module")
def pointing04_profiles(shared_data_directory, tmp_path_factory):
    """The prepared set of 20 rendered views of each frontal photograph of Pointing'04."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("M2FPA_BENCH_WEIGHTS", str(shared_data_directory / "models"))
        directory = tmp_path_factory.mktemp("profiles") / "prepared"
        return render_profiles(shared_data_directory / "data/pointing04", directory, parser="landmarks", views=20)


@pytest.mark.slow
def test_rendered_views_preserve_identity(pointing04_profiles, sface_options):
    dataset = PreparedDataset(pointing04_profiles)
    index = dataset.index
    series = index.path.str[17]  # Each subject was photographed in two series.
    is_frontal = (index.pitch == 0) & (index.yaw == 0)
    gallery = index[is_frontal & (series == "2")]
    probes = index[~is_frontal & (series == "1") & (index.yaw.abs() <= 60)]
    run_recognizer = create_runner(load_model(sface_options[1], Recognizer), Engine())
    scores = run_recognizer(dataset.read_crops(probes.index)) @ run_recognizer(dataset.read_crops(gallery.index)).T
    assert (gallery.subject.to_numpy()[scores.argmax(axis=1)] == probes.subject).mean() >= 0.95


@pytest.mark.slow
def test_profiles_put_each_subject_in_one_split(pointing04_profiles):
    assert PreparedDataset(pointing04_profiles).index.groupby("subject").split.nunique().max() == 1


@pytest.fixture(scope="module")
def profiles_checkpoint(pointing04_profiles):
    run_directory = pointing04_profiles.with_name("run")
    options = ("--preset", "small", "--without", "ip", "--steps", 2, "--batch-size", 2)
    run_command("train", pointing04_profiles, *options, "--out", run_directory)
    return run_directory / "ckpt.pt"


@pytest.mark.slow
def test_model_trained_on_profiles_frontalizes_photograph(profiles_checkpoint, weights_directory, find_photograph):
    assert "Wrote 1 faces" in run_command("frontalize", find_photograph(3, 0, 45), "--model", profiles_checkpoint)


@pytest.mark.slow
def test_model_trained_on_profiles_is_rejected_on_source_subjects(
    profiles_checkpoint, shared_data_directory, sface_options
):
    run_command("prepare", shared_data_directory / "data/pointing04", "--pitch", 90, "--parser", "none")
    assert "trained on these test subjects" in run_failing_command(
        "evaluate", *sface_options, "--model", profiles_checkpoint
    )


@pytest.fixture
def celeba_hq_directory(weights_directory, find_photograph):
    """Two photographs of each of three subjects, in CelebA-HQ's layout, without its identity files."""
    Path("hq/CelebA-HQ-img").mkdir(parents=True)
    for number in range(6):
        shutil.copyfile(find_photograph(1 + number // 2, series=1 + number % 2), f"hq/CelebA-HQ-img/{number}.jpg")
    return Path("hq")


def find_diagnostics(dataset, code):
    return [diagnostic for diagnostic in dataset.diagnostics if diagnostic.has_code(code)]


def test_profiles_report_unknown_identities(celeba_hq_directory):
    run_command("profiles", celeba_hq_directory, *CELEBA_HQ_OPTIONS, "--size", 64)
    assert find_diagnostics(PreparedDataset("prepared"), Code.UNKNOWN_IDENTITIES)


def test_profiles_render_each_view_at_its_labelled_yaw(celeba_hq_directory):
    run_command("profiles", celeba_hq_directory, "--parser", "none", "--views", 8, "--size", 64)
    dataset = PreparedDataset("prepared")
    rows = dataset.index[dataset.index.yaw.abs() >= 45]
    x = dataset.get_landmarks(rows.index)[..., 0]
    nose_offsets = x[:, 2] - x[:, [0, 1, 3, 4]].mean(axis=1)
    assert len(rows) > 10
    assert (np.sign(nose_offsets) == np.sign(rows.yaw)).all()


def test_profiles_render_at_512_pixels(celeba_hq_directory):
    for number in range(1, 6):
        (celeba_hq_directory / f"CelebA-HQ-img/{number}.jpg").unlink()
    run_command("profiles", celeba_hq_directory, "--parser", "none", "--views", 1, "--size", 512)
    assert PreparedDataset("prepared").read_crops([0, 1]).shape == (2, 512, 512, 3)


def test_profiles_hold_out_whole_celeba_identities(celeba_hq_directory):
    mapping_lines = [f"{number:<10}{number + 99:<10}{number + 100:06d}.jpg\n" for number in range(6)]
    mapping_text = "idx       orig_idx  orig_file\n" + "".join(mapping_lines)
    (celeba_hq_directory / "CelebA-HQ-to-CelebA-mapping.txt").write_text(mapping_text)
    identity_lines = [f"{number + 100:06d}.jpg {7 + number // 2}\n" for number in range(6)]
    (celeba_hq_directory / "identity_CelebA.txt").write_text("".join(identity_lines))
    run_command("profiles", celeba_hq_directory, *CELEBA_HQ_OPTIONS)
    dataset = PreparedDataset("prepared")
    (diagnostic,) = find_diagnostics(dataset, Code.RENDERED_VIEWS)
    assert diagnostic.parameters == {"test_count": 2, "count": 6}
    assert dataset.list_subjects(dataset.index) == ["celeba-hq/7", "celeba-hq/8", "celeba-hq/9"]
