from pathlib import Path

import pytest

from m2fpa_bench.dataset.tree import FileTree


def list_videos(still_path, video_path):
    return FileTree(Path(), [still_path], [video_path], []).videos


@pytest.mark.parametrize(
    ("still_name", "video_name"),
    [
        ("IMG_0042.HEIC", "IMG_0042.MOV"),
        ("IMG_0042.JPG", "IMG_0042.MP4"),
        ("IMG_0042(1).jpeg", "IMG_0042(1).mp4"),
        ("IMG_E0042.JPG", "IMG_0042.MOV"),
        ("IMG_0042-edited.JPG", "IMG_0042.MP4"),
        ("IMG_0042.HEIC", "IMG_0042_HEVC.MOV"),
        ("IMG_0042.HEIC", "IMG_0042.HEIC.MOV"),
        ("PXL_20240101_120000123.MP.jpg", "PXL_20240101_120000123.MP.mp4"),
        ("20240101_120000.jpg", "20240101_120000.mp4"),
        ("beach.heic", "beach.mov"),
    ],
)
def test_file_tree_excludes_video_of_live_photo(still_name, video_name):
    assert list_videos(f"ann/{still_name}", f"ann/{video_name}") == []


@pytest.mark.parametrize(
    ("still_path", "video_path"),
    [
        ("ann/1.jpg", "ann/1.mp4"),
        ("ann/IMG_0042.JPG", "ann/IMG_0043.MP4"),
        ("ann/IMG_0042.JPG", "bob/IMG_0042.MP4"),
        ("2024-01-01/door.jpg", "2024-01-01/door.mp4"),
    ],
)
def test_file_tree_keeps_unrelated_video(still_path, video_path):
    assert list_videos(still_path, video_path) == [video_path]
