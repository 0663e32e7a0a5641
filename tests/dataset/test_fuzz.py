"""Fuzz tests: for a valid file with random edits, each parser returns a result or raises a UserError."""

import pickle
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.inspect import inspect
from m2fpa_bench.dataset.landmarks import load_provided_landmarks
from m2fpa_bench.dataset.pose import format_signed_angle, list_grid_poses, parse_angle
from m2fpa_bench.dataset.samples import Samples
from m2fpa_bench.models.loading.spec import resolve_model_spec
from tests.support import create_empty_files

DATASET_CSV = b"path,subject,yaw,role\na.png,a,0,gallery\nb.png,a,30,probe\n"
SAMPLES = Samples("own", "own", Path(), pd.DataFrame({"path": ["a.png", "b.png"], "subject": "a"}))
# For each file's path, valid content and a function that parses the file.
PARSER_CASES = {
    "dataset.csv": (DATASET_CSV, lambda: inspect("dataset.csv")),
    "landmarks.csv": (
        b"path,x1,y1,x2,y2,x3,y3,x4,y4,x5,y5\na.png,10,11,20,11,15,16,11,22,19,22\n",
        lambda: load_provided_landmarks(SAMPLES, Path("landmarks.csv")),
    ),
    "protocol.toml": (
        b'name = "p"\nbin = 15\ngallery = { yaw = [0] }\ntest = { yaw = { max = 40 } }\n',
        lambda: inspect("dataset.csv", protocol="protocol.toml"),
    ),
    "m2fpa/gallery0.txt": (b"0001/White/Normal/above4-7.jpg 1\n" * 2, lambda: inspect("m2fpa")),
    "lfw/pairs.txt": (b"2\t1\n" + b"Al\t1\t2\nAl\t1\tBo\t1\n" * 2, lambda: inspect("lfw")),
    "pack.bin": (pickle.dumps(([bytes([index]) for index in range(20)], [True] * 10), 2), lambda: inspect("pack.bin")),
    "model_spec": (
        b"x=dataset.csv,size=112,range=-1:1,like=ir50",
        lambda: resolve_model_spec(Path("model_spec").read_bytes().decode("latin1")),
    ),
}
INSERTIONS = st.binary(max_size=4) | st.sampled_from(
    [b",", b'"', b"\n", b";", b"-", b"9" * 30, b"nan", b"inf", b"[", b"\\", b"="]
)


@pytest.mark.parametrize("path", PARSER_CASES)
def test_parser_returns_result_or_user_error_for_damaged_file(path, tmp_path):
    create_empty_files(tmp_path, ["a.png", "b.png", "m2fpa/0001/White/Normal/above4-7.jpg", "lfw/Al/Al_0001.jpg"])
    Path("dataset.csv").write_bytes(DATASET_CSV)
    valid_content, parse_file = PARSER_CASES[path]
    Path(path).write_bytes(valid_content)
    assert parse_file() is not None

    @given(
        st.lists(st.tuples(st.integers(0, len(valid_content)), st.integers(0, 6), INSERTIONS), min_size=1, max_size=3)
    )
    def check_edited_file(edits):
        content = valid_content
        for offset, deleted_count, inserted_bytes in edits:
            content = content[:offset] + inserted_bytes + content[offset + deleted_count :]
        Path(path).write_bytes(content)
        try:
            assert parse_file() is not None
        except UserError as error:
            assert str(error)

    check_edited_file()


@given(st.sampled_from(list_grid_poses("m2fpa")), st.sampled_from([str, format_signed_angle, "{:.2f}°".format]))
def test_parse_angle_inverts_formatting(pose, format_angle):
    valid_yaws = {grid_pose.yaw for grid_pose in list_grid_poses("m2fpa")}
    assert parse_angle(format_angle(pose.yaw), valid_yaws) == pose.yaw
