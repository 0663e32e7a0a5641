"""A model file that cannot be loaded is reported with its true cause."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.io import savemat
from torch import nn

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.models import Frontalizer, Recognizer
from m2fpa_bench.models.loading.checkpoint import save_checkpoint
from m2fpa_bench.models.loading.load import load_model

EMBEDDINGS = {"names": ["a.png", "b.png"], "embeddings": np.eye(2)}


@pytest.mark.parametrize(
    ("file_name", "write_file", "format_name"),
    [
        ("features.parquet", pd.DataFrame({"path": ["a.png"]}).to_parquet, "Parquet"),
        ("features.mat", lambda path: savemat(path, EMBEDDINGS), "MATLAB"),
        ("features.pkl", lambda path: path.write_bytes(pickle.dumps(EMBEDDINGS, 0)), "Python pickle"),
        ("features.bin", lambda path: path.write_bytes(pickle.dumps(EMBEDDINGS)), "Python pickle"),
        ("features.json", lambda path: path.write_text("{}"), "JSON"),
    ],
)
def test_load_model_names_unsupported_embedding_format(file_name, write_file, format_name):
    write_file(Path(file_name))
    with pytest.raises(UserError, match=f"is a {format_name}.*numpy.savez"):
        load_model(file_name, Recognizer)


@pytest.mark.parametrize("published_name", ["", "ir50=", "irse50="])
def test_load_model_identifies_adaface_checkpoint(published_name):
    keys = ["model.body.0.res_layer.2.running_mean", "model.body.23.res_layer.0.weight", "head.kernel"]
    torch.save({"state_dict": dict.fromkeys(keys, torch.ones(1))}, "adaface.ckpt")
    with pytest.raises(UserError, match=r"is an AdaFace.*onnx,channels=bgr,range=-1:1") as error:
        load_model(f"{published_name}adaface.ckpt", Recognizer)
    assert "ir50=" not in str(error.value)


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [
        ("return {}['width']", r"raised KeyError\('width'\) \(.*user_network.py, line 3\)"),
        ("return nn.Conv2d(3, 3, 1, groups=2)", r"raised ValueError.*user_network.py, line 3\)"),
        ("open('absent.yaml')", r"raised FileNotFoundError.*user_network.py, line 3\)"),
        ("pass", "needs a torch.nn.Module from user_network:build, got NoneType"),
    ],
)
def test_load_model_reports_error_of_user_build_function(statement, expected_message, tmp_path, monkeypatch):
    Path("user_network.py").write_text(f"from torch import nn\ndef build(size):\n    {statement}\n")
    monkeypatch.syspath_prepend(tmp_path)
    model = Frontalizer("mine", nn.Conv2d(3, 3, 1), size=64, channels="rgb", range=(0, 1))
    save_checkpoint(Path("best.pt"), model, "user_network:build", {"size": 64}, {})
    try:
        with pytest.raises(UserError, match=expected_message):
            load_model("best.pt", Frontalizer, allow_code=True)
    finally:
        sys.modules.pop("user_network", None)
