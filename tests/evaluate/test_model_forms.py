"""One model gives the same result in every form: by name, as a file, as code, as an object or as its outputs."""

from pathlib import Path

import numpy as np
import pytest
import torch

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.evaluate.export import export_onnx
from m2fpa_bench.models import Frontalizer, Recognizer
from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.results import load
from tests.evaluate.support import find_diagnostics, skip_report_rendering
from tests.support import COARSE_RECOGNIZER_OPTIONS, run_command, run_failing_command, write_image

DECLARATION = ",size=48,channels=rgb,range=-1:1,crop=five-point-centre,mirror=yes"


def build_bare_network():
    return load_model("demo-ir", Recognizer).network


def load_ranks(result_directory="results"):
    return load(result_directory).probes[["scoring", "path", "hit", "rank"]]


def evaluate_reference(prepared, tmp_path_factory, **options):
    """Evaluate for a module-scoped fixture, and return each probe's rank."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        skip_report_rendering(monkeypatch)
        return load_ranks(evaluate(prepared, tmp_path_factory.mktemp("reference") / "results", **options))


@pytest.fixture(scope="module")
def recognizer_ranks(prepared, tmp_path_factory):
    ranks = evaluate_reference(prepared, tmp_path_factory, recognizers=["demo-ir"])
    assert 0 < ranks.hit.sum() < len(ranks)
    return ranks


@pytest.fixture(scope="module")
def recognizer_files(exported_frames, tmp_path_factory):
    """A directory with demo-ir as r.onnx and r.pt2, and its embeddings in reverse order as r.npz."""
    directory = tmp_path_factory.mktemp("recognizer")
    model = load_model("demo-ir", Recognizer)
    export_onnx(model, directory / "r.onnx")
    torch.export.save(torch.export.export(model.network, (torch.zeros(3, 3, 48, 48),)), directory / "r.pt2")
    manifest, frames = exported_frames
    embeddings = create_runner(model, Engine())(frames)
    np.savez(directory / "r.npz", names=manifest.name.tolist()[::-1], embeddings=embeddings[::-1])
    return directory


@pytest.mark.parametrize(
    "specification",
    ["{}/r.onnx", f"{{}}/r.pt2{DECLARATION}", f"{__name__}:build_bare_network{DECLARATION}", "mine={}/r.npz"],
    ids=["onnx", "pt2", "code", "embeddings"],
)
def test_recognizer_form_gives_same_ranks(prepared, recognizer_files, recognizer_ranks, specification):
    run_command("evaluate", prepared, "--recognizer", specification.format(recognizer_files), "--allow-code")
    assert load_ranks().equals(recognizer_ranks)


def test_recognizer_object_gives_same_ranks(prepared, recognizer_ranks):
    model = load_model("demo-ir", Recognizer)
    evaluate(prepared, recognizers=[Recognizer("mine", model.network, **model.input)])
    assert load_ranks().equals(recognizer_ranks)


@pytest.mark.parametrize(
    ("specification", "options", "message"),
    [
        (f"{{}}/r.pt2{DECLARATION}", [], "--allow-code"),
        ("{}/r.pt2", ["--allow-code"], "Declare the channels, range"),
        ("{}/r.pt2,like=ir50,size=112", ["--allow-code"], "takes the shape"),
        ("insightface={}/r.onnx", [], "declares its own size"),
    ],
)
def test_evaluate_rejects_wrongly_declared_recognizer(prepared, recognizer_files, specification, options, message):
    assert message in run_failing_command(
        "evaluate", prepared, "--recognizer", specification.format(recognizer_files), *options
    )


@pytest.fixture(scope="module")
def frontalizer_ranks(prepared, tmp_path_factory):
    return evaluate_reference(prepared, tmp_path_factory, model="demo-frontalizer", recognizers=["demo-lightcnn"])


@pytest.fixture(scope="module")
def generated_faces(exported_frames):
    """The outputs of demo-frontalizer by their exported names."""
    manifest, frames = exported_frames
    faces = create_runner(load_model("demo-frontalizer", Frontalizer), Engine())(frames)
    return dict(zip(manifest.name, faces, strict=True))


@pytest.fixture
def faces_directory(generated_faces):
    for name, face in generated_faces.items():
        write_image(Path("faces", f"{name}.png"), face)
    return Path("faces")


@pytest.fixture
def first_probe_name(exported_frames):
    manifest, _ = exported_frames
    return manifest.name[manifest.role == "probe"].iloc[0]


def evaluate_frontalizer(prepared, model):
    run_command("evaluate", prepared, "--recognizer", "demo-lightcnn", "--model", model)
    return load("results")


@pytest.mark.slow
def test_frontalizer_as_onnx_gives_same_ranks_and_training_subjects(prepared, frontalizer_ranks):
    run_command("export", "--model", "demo-frontalizer", "--out", "g.onnx")
    evaluate_frontalizer(prepared, "g.onnx")
    assert load_ranks().equals(frontalizer_ranks)
    assert load_model("g.onnx", Frontalizer).trained_on == load_model("demo-frontalizer", Frontalizer).trained_on


@pytest.mark.slow
def test_frontalizer_as_state_dict_gives_same_ranks(prepared, frontalizer_ranks):
    state_dict = load_model("demo-frontalizer", Frontalizer).network.state_dict()
    torch.save({f"module.{key}": tensor for key, tensor in state_dict.items()}, "bare.pt")
    evaluate_frontalizer(prepared, "bare.pt")
    assert load_ranks().equals(frontalizer_ranks)


@pytest.mark.slow
def test_frontalizer_as_directory_gives_same_ranks(prepared, frontalizer_ranks, faces_directory):
    result = evaluate_frontalizer(prepared, faces_directory)
    assert load_ranks().equals(frontalizer_ranks)
    assert result.metric("l1_mean_face").value.notna().all()


@pytest.mark.slow
def test_frontalizer_as_directory_gives_same_sheet(prepared, faces_directory):
    run_command("sheets", prepared, "--model", faces_directory, "--out", "from-directory")
    run_command("sheets", prepared, "--model", "demo-frontalizer", "--out", "from-model")
    assert Path("from-directory/poses.png").read_bytes() == Path("from-model/poses.png").read_bytes()


@pytest.mark.slow
def test_faces_directory_reports_missing_and_extra_files(prepared, faces_directory, first_probe_name):
    (faces_directory / f"{first_probe_name}.png").rename(faces_directory / "stray.png")
    result = evaluate_frontalizer(prepared, faces_directory)
    (missing,) = find_diagnostics(result, Code.MISSING_OUTPUTS)
    (extra,) = find_diagnostics(result, Code.EXTRA_OUTPUTS)
    assert missing.parameters["examples"][0].startswith(first_probe_name)
    assert extra.parameters == {"count": 1, "examples": ["stray.png"], "file": "faces"}
    assert result.rank1.groupby("scoring").failed.sum().to_dict() == {"original": 0, "generated": 1, "fused": 1}


@pytest.mark.slow
def test_faces_directory_rejects_two_files_for_one_image(prepared, faces_directory, generated_faces, first_probe_name):
    write_image(faces_directory / "again" / f"{first_probe_name}.jpg", generated_faces[first_probe_name])
    message = run_failing_command("evaluate", prepared, "--recognizer", "demo-lightcnn", "--model", faces_directory)
    assert f"several entries for {first_probe_name}" in message


def save_embeddings_without(role, exported_frames):
    """Write an embedding for every image but the first that has `role`, and return the file's name."""
    manifest, frames = exported_frames
    embeddings = frames.reshape(len(frames), -1)[:, ::97]
    is_included = manifest.index != manifest.index[manifest.role == role][0]
    np.savez("embeddings.npz", names=manifest.path[is_included].tolist(), embeddings=embeddings[is_included])
    return "embeddings.npz"


@pytest.mark.usefixtures("full_report")
def test_embeddings_file_counts_missing_probe_as_failed(prepared, exported_frames):
    run_command("evaluate", prepared, "--recognizer", save_embeddings_without("probe", exported_frames))
    assert load("results").rank1[["probes", "failed"]].sum().tolist() == [96, 1]


def test_embeddings_file_requires_every_gallery_image(prepared, exported_frames):
    file_name = save_embeddings_without("gallery", exported_frames)
    assert "gallery images are missing" in run_failing_command("evaluate", prepared, "--recognizer", file_name)


def test_embeddings_file_rejects_declared_training_on_test_subject(prepared, exported_frames):
    file_name = save_embeddings_without("probe", exported_frames)
    Path("seen.txt").write_text("synthetic-0/0007\n")
    message = run_failing_command("evaluate", prepared, "--recognizer", f"{file_name},trained-on=seen.txt")
    assert "trained on these test subjects" in message


@pytest.mark.parametrize("file_name", ["objects.npz", "bare.npy"])
def test_embeddings_file_in_wrong_format_names_the_right_one(prepared, file_name):
    np.savez("objects.npz", names=np.array([{}], object), embeddings=np.ones((1, 8)))
    np.save("bare.npy", np.ones((100, 8)))
    assert "numpy.savez(FILE, names=list(" in run_failing_command("evaluate", prepared, "--recognizer", file_name)


@pytest.mark.usefixtures("full_report")
def test_evaluate_finds_recognizer_by_entry_point(prepared, tmp_path, monkeypatch):
    metadata_directory = tmp_path / "plugin-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[m2fpa_bench.models]\nplugged = tests.support:create_coarse_recognizer\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert "plugged" in run_command("evaluate", prepared, "--recognizer", "plugged")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--recognizer", "arcface"), "The names are"),
        (("--recognizer", "absent.onnx"), "does not exist"),
        (("--recognizer", "absent.module:build"), "Could not build"),
        (("--recognizer", "demo-ir,size=big"), "Cannot use size=big"),
        ((*COARSE_RECOGNIZER_OPTIONS, *COARSE_RECOGNIZER_OPTIONS), "Two recognizers are called coarse"),
    ],
)
def test_evaluate_rejects_invalid_recognizer(prepared, arguments, message):
    assert message in run_failing_command("evaluate", prepared, *arguments)


def test_evaluate_suggests_checkpoint_for_run_directory(prepared, checkpoint):
    assert f"name its {checkpoint}" in run_failing_command(
        "evaluate", prepared, *COARSE_RECOGNIZER_OPTIONS, "--model", checkpoint.parent
    )


@pytest.fixture(scope="module")
def onnx_file(tmp_path_factory):
    """A small recognizer that records training on a test subject."""
    network = torch.nn.Sequential(torch.nn.AvgPool2d(8), torch.nn.Flatten(), torch.nn.Linear(192, 16)).eval()
    model = Recognizer("r", network, size=64, channels="rgb", range=(0, 1), trained_on=["synthetic-0/5/a.jpg"])
    return export_onnx(model, tmp_path_factory.mktemp("onnx") / "r.onnx")


@pytest.fixture
def external_weights_file(onnx_file):
    """The weights of a copy of that model, `split.onnx`."""
    import onnx

    onnx.save(onnx.load(onnx_file), "split.onnx", save_as_external_data=True, location="split.data")
    return Path("split.data")


def test_onnx_fingerprint_covers_external_weights(external_weights_file):
    original_fingerprint = load_model("split.onnx", Recognizer).fingerprint
    external_weights_file.write_bytes(external_weights_file.read_bytes()[::-1])
    assert load_model("split.onnx", Recognizer).fingerprint != original_fingerprint


def test_onnx_names_missing_external_weights(prepared, external_weights_file):
    external_weights_file.unlink()
    assert "split.data, which is missing" in run_failing_command("evaluate", prepared, "--recognizer", "split.onnx")


def test_onnx_keeps_recorded_training_subjects_beside_declared_ones(prepared, onnx_file):
    Path("more.txt").write_text("lfw/Al\n")
    assert "test subjects" in run_failing_command(
        "evaluate", prepared, "--recognizer", f"{onnx_file},trained-on=more.txt"
    )
