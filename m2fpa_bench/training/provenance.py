"""The provenance of a trained model: the subjects and photographs that it has seen, and the models it learned from.

Checkpoints store it, so that `evaluate` can refuse a test set that leaked into training. A teacher is a model that a
run learns from, such as an identity recognizer or a start checkpoint. Whatever a teacher has seen counts as seen. So do
the validation subjects, because they select the best checkpoint.

An identity recognizer is the face recognizer in a loss, and a start checkpoint gives the initial weights. A signature
is a perceptual hash that also matches re-encoded, resized and mirrored copies of a photograph. `state.pt` is the file
from which a run resumes.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from m2fpa_bench.models.provenance import PHOTO_FIELDS, UNKNOWN_SUBJECTS_MARKER, get_model_identifiers
from m2fpa_bench.store.signatures import merge_signatures
from m2fpa_bench.training.method import Method
from m2fpa_bench.training.migrations import has_provenance
from m2fpa_bench.training.record import RunRecord, read_checkpoint, read_state
from m2fpa_bench.training.validation import VALIDATION_ROLE, Validator


def collect_provenance(
    method: Method, validator: Validator | None, stored_provenance: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the provenance of the model that `method` trains, under its keys in `state.pt`.

    Args:
        method: The method, with its data and its teachers.
        validator: The run's validator, if it holds out subjects.
        stored_provenance: What a resumed run had already recorded, under the same keys.

    Returns:
        `trained_on`, the sorted subjects; `trained_photos`, the photographs' hashes; `trained_signatures`, their
        perceptual signatures; and `taught_by`, the sorted identifiers of all direct and indirect teachers.
    """
    subjects = {*method.data.subjects, *method.data.held_out, *(stored_provenance.get("trained_on") or ())}
    photo_hashes = [method.data.compute_photo_hashes(), stored_provenance.get("trained_photos")]
    signatures: list[Any] = [method.data.compute_signatures()]
    if validator:
        photo_hashes.append(validator.compute_photo_hashes())
        signatures.append(validator.compute_signatures())
    signatures.append(stored_provenance.get("trained_signatures"))
    if method.setup.has_unknown_subjects:
        subjects.add(UNKNOWN_SUBJECTS_MARKER)

    teacher_ids = set(stored_provenance.get("taught_by") or ())
    for role, teachers in method.setup.teachers.items():
        for teacher in teachers:
            subjects.update(teacher.trained_on or ())
            photo_hashes.append(teacher.trained_photos)
            signatures.append(teacher.trained_signatures)
            # A recognizer that only validates contributes no gradient.
            if role != VALIDATION_ROLE:
                teacher_ids |= get_model_identifiers(teacher.name, teacher.fingerprint, teacher.code)
                teacher_ids.update((teacher.training or {}).get("taught_by", ()))

    merged_hashes = np.unique(np.concatenate([np.asarray(array) for array in photo_hashes if array is not None]))
    merged_signatures = merge_signatures(np.asarray(array) for array in signatures if array is not None)
    return {
        "trained_on": sorted(subjects),
        "trained_photos": torch.tensor(merged_hashes),
        "trained_signatures": torch.tensor(merged_signatures),
        "taught_by": sorted(teacher_ids),
    }


def read_provenance_to_skip_start_checkpoint(
    output_directory: Path, stored_run: RunRecord, start_option: object
) -> Mapping[str, Any] | None:
    """Return the stored provenance of a resumed run, so that the caller need not load its `--start` file again.

    The weights come from `state.pt`, so that file would supply only its provenance, and it may have changed since.

    Args:
        output_directory: The run's directory.
        stored_run: The run's record. Its `teachers` and `sources` hold the teachers' hashes and names, by role.
        start_option: The value of `--start` in the present command, or None.

    Returns:
        The keys of `collect_provenance`, or None if the run had no start checkpoint, the user names another one, or the
        run has not stored its provenance yet.
    """
    if "start" not in stored_run.teachers:
        return None
    if start_option and [str(start_option)] != stored_run.sources.get("start"):
        return None
    contents = read_state(output_directory)
    if not contents:
        return None
    if not has_provenance(contents):
        contents = read_checkpoint(output_directory)
        if not stored_run.matches_checkpoint(contents):
            return None
    # A checkpoint has `taught_by` inside `training`.
    fields = {**contents.get("training", {}), **contents}
    return {key: fields.get(key) for key in ("trained_on", *PHOTO_FIELDS, "taught_by")}
