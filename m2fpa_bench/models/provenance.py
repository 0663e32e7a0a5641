"""The record of what a model was trained on, which `evaluate` uses to detect test data that leaked into training.

Training subjects are identified by name, as `dataset/id`, and training photographs by hashes of their content.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.text import normalize_name
from m2fpa_bench.core.weights import PUBLISHED_MODELS

# In a list of training subjects, it stands for those of a pretrained model that declared none.
UNKNOWN_SUBJECTS_MARKER = "unknown/others"
# The exact and the perceptual hashes of the training photographs. They have these names in `Model`, in checkpoints, in
# a training run's `state.pt` and in ONNX metadata.
PHOTO_FIELDS = ("trained_photos", "trained_signatures")
_TRUNCATED_HASH_DIGIT_COUNT = 16
# `dataset/id` in group 1, followed by a file name or a label, as in `m2fpa/0001/a.jpg` or `m2fpa/0001 17`.
_SUBJECT_WITH_SUFFIX = re.compile(r"^([^/]*/[^/,;\t]+?)(?:[/,;\t].*| +\d+)$")


def truncate_hashes(hex_digests: Iterable[bytes]) -> np.ndarray:
    """Return the first 64 bits of each hexadecimal digest as int64, or 0 for an empty one.

    For M2FPA's training images the result takes 2 MB, and about one evaluation in a billion has a collision between a
    training and a test photograph.
    """
    values = [int(digest[:_TRUNCATED_HASH_DIGIT_COUNT] or b"0", 16) for digest in hex_digests]
    return np.array(values, np.uint64).view(np.int64)


def get_model_identifiers(name: str, weights_hash: str | None, code_hash: str | None) -> set[str]:
    """Return the strings by which a model is recognized in another model's training record.

    They are the hash of its weights, or else of its code. A published model's name is one too, so that it matches
    whichever file it was loaded from.
    """
    identifiers = set()
    content_hash = weights_hash or code_hash
    if content_hash:
        identifiers.add(content_hash)
    if name in PUBLISHED_MODELS:
        identifiers.add(name)
    return identifiers


def parse_training_record(stored_record: object) -> dict[str, Any] | None:
    """Convert the `training` entry of a checkpoint to the record that results store, or None if it describes no run.

    `taught_by` identifies the recognizers in the training losses, and `validated_by` those used for validation. The
    defaults serve checkpoints of format 1, when `m2fpa-gan` was the only method.

    The stored `teachers` holds the hashes of the models that the run used, by role, such as `identity` (the identity
    loss) or `validation`. `held_out` lists the validation subjects, and `code` is the hash of the user's source code.
    """
    if not isinstance(stored_record, Mapping) or not {"steps", "seed"} <= stored_record.keys():
        return None
    recognizer_hashes_by_role = stored_record.get("teachers", {"identity": stored_record.get("identity") or ()})
    all_recognizer_hashes = [digest for digests in recognizer_hashes_by_role.values() for digest in digests if digest]
    format_1_settings = {name: stored_record.get(name) for name in ("preset", "losses")}
    record = {
        "method": stored_record.get("method", "m2fpa-gan"),
        "settings": stored_record.get("settings", format_1_settings),
        "seed": stored_record["seed"],
        "step": stored_record["steps"],
        "precision": stored_record.get("precision"),
        "code": stored_record.get("code"),
        "held_out": stored_record.get("held_out", []),
        "taught_by": stored_record.get("taught_by", all_recognizer_hashes),
        "validated_by": [digest for digest in recognizer_hashes_by_role.get("validation", ()) if digest],
    }
    return json.loads(json.dumps(record))  # The round trip leaves only JSON types, such as lists for tuples.


def describe_training_subjects(subjects: Sequence[str] | None) -> str:
    """Summarize a list of training subjects, as in "162 subjects of m2fpa". None means that they are unknown."""
    if subjects is None:
        return "unknown"
    if UNKNOWN_SUBJECTS_MARKER in subjects:
        named_subjects = [subject for subject in subjects if subject != UNKNOWN_SUBJECTS_MARKER]
        return f"{describe_training_subjects(named_subjects)}, and unknown others"
    datasets, counts = np.unique([subject.partition("/")[0] for subject in subjects], return_counts=True)
    descriptions = [f"{count:,} subjects of {dataset}" for dataset, count in zip(datasets, counts, strict=True)]
    return ", ".join(descriptions) or "nobody"


def _normalize_subject(subject: str) -> tuple[str, str]:
    """Return the dataset and the id without the differences of a handwritten list: case, punctuation, leading zeros.

    This errs toward reporting an overlap.
    """
    dataset, _, subject_id = normalize_name(subject).casefold().partition("/")
    return re.sub(r"\W", "", dataset), subject_id.strip().lstrip("0")


def validate_no_subject_overlap(
    model_name: str, training_subjects: Sequence[str] | None, test_subjects: Sequence[str]
) -> None:
    """Raise a UserError if the model was trained on any of `test_subjects`. All subjects are `dataset/id`."""
    normalized_training_subjects = set()
    for line in training_subjects or ():
        normalized_training_subjects.add(_normalize_subject(line))
        # A line of a handwritten list may carry a file name or a label after the id.
        normalized_training_subjects.add(_normalize_subject(_SUBJECT_WITH_SUFFIX.sub(r"\1", line)))
    overlap = [subject for subject in test_subjects if _normalize_subject(subject) in normalized_training_subjects]
    if overlap:
        raise UserError(
            f"{model_name} was trained on these test subjects, so the result would mean nothing: "
            f"{format_truncated_list(overlap)}. "
            "Choose a --protocol that tests other people."
        )
