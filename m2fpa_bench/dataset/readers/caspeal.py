"""The reader for CAS-PEAL-R1. The images under `POSE/` are the probes, and `Gallery.txt` lists the gallery.

The gallery is the set of enrolled images, and the probes are matched against it. Only images of one subject and `scene`
are treated as views of each other, so the two sets get different scenes. A stem is a file name without its suffix.
"""

import re

import pandas as pd

from m2fpa_bench.core import text
from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import report_items
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.reader import Reader
from m2fpa_bench.dataset.samples import Samples, validate_unique_images
from m2fpa_bench.dataset.tree import FileTree, get_lowercase_stem, require_single_list_file

_EXAMPLE_PATH = "POSE/000001/MY_000001_IEU+00_PD+22_EN_A0_D0_T0_BB_M0_R1_S0.tif"
_STEM_REGEX = r"[FM][A-Z]_(?P<subject>\d{6})_I[A-Z]{2}[+-]\d\d_P(?P<tilt>[UMD])(?P<yaw>[+-]\d\d)\w*"
_STEM_PATTERN = re.compile(_STEM_REGEX, re.IGNORECASE)
_IMAGE_PATTERN = re.compile(rf"(?:^|/){_STEM_REGEX}\.\w+$", re.IGNORECASE)
# Paths that identify a copy of the dataset in which no image matches `_IMAGE_PATTERN`, for an error message.
_REMNANT_PATTERN = re.compile(r"(^|/)(facefp_2\.txt$|evaluation prototype/)", re.IGNORECASE)
# The subject looks up, straight ahead (middle) or down. Positive pitch, in degrees, is a view from above.
_PITCH_BY_TILT = {"U": -30.0, "M": 0.0, "D": 30.0}


def _read_gallery_stems(list_tree: FileTree) -> set[str]:
    """Return the file names in `Gallery.txt`, in lower case and without suffixes."""
    list_path = require_single_list_file(list_tree.find_files(r"gallery\.txt"), "Gallery.txt", list_tree.root)
    return {match[0].lower() for _, match in text.parse_list_entries(list_path, _STEM_PATTERN, _EXAMPLE_PATH)}


def read_caspeal(tree: FileTree, list_tree: FileTree) -> Samples:
    """Index the images in `tree`, with the gallery that `Gallery.txt` in `list_tree` defines."""
    images = tree.parse(_IMAGE_PATTERN)
    images["pitch"] = images.pop("tilt").str.upper().map(_PITCH_BY_TILT)
    images["stem"] = images.path.map(get_lowercase_stem)
    # The root itself may be the POSE directory.
    is_in_pose_directory = (f"/{tree.root.name}/" + images.path).str.contains("/pose/", case=False)
    if not is_in_pose_directory.any():
        raise UserError(f"{tree.root} has no POSE directory, which holds CAS-PEAL's probes.")

    gallery_stems = _read_gallery_stems(list_tree)
    # A gallery image outside POSE is preferred to one of the same name inside it.
    candidates = pd.concat([images[~is_in_pose_directory], images[is_in_pose_directory]]).drop_duplicates("stem")
    gallery = candidates[candidates.stem.isin(gallery_stems)].assign(role="gallery", scene="gallery")
    probes = images[is_in_pose_directory & ~images.path.isin(gallery.path)].assign(role="probe", scene="pose")
    validate_unique_images(probes, ["stem"])

    missing_stems = sorted(gallery_stems - set(gallery.stem))
    notes = report_items(Code.MISSING_GALLERY_IMAGES, missing_stems, max_examples=2)
    notes += tree.report_unread_files(images.path)
    table = pd.concat([gallery, probes]).drop(columns="stem")
    return Samples(layout="caspeal", dataset="caspeal", root=tree.root, table=table, diagnostics=notes)


READER = Reader(read_caspeal, _IMAGE_PATTERN, _EXAMPLE_PATH, _REMNANT_PATTERN)
