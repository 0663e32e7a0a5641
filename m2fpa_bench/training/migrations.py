"""Everything that resuming a run of an earlier release requires.

A run stores a record (`run.json`, with a copy in each checkpoint) and a training state (`state.pt`). The record's
formats are:

1. Only the method `m2fpa-gan` existed. Its settings and its teachers' hashes were top-level fields, and the teachers'
   names were not recorded. A teacher is a model that the run learns from: an identity recognizer or a start checkpoint.
2. Any method could be trained, but the precision was not recorded.
3. The present format.

A method migrates its own settings, in `Method.restore_settings`.

An identity recognizer is the face recognizer in a loss, and a start checkpoint gives the initial weights. In a record,
`teachers` holds their hashes and `sources` their names, both by role. `ckpt.pt` is the latest exported model, and
`best.pt` is the one with the best validation result.
"""

from collections.abc import Mapping
from typing import Any

from m2fpa_bench.models.interface import Model


def migrate_run_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a run record of any format under their present names. `format` keeps its stored value."""
    if record["format"] > 1:
        return record
    record = dict(record)
    settings = {name: record.pop(name, None) for name in ("preset", "losses")}
    identity_hashes = record.pop("identity", None)
    start_hash = record.pop("start", None)
    teachers = {}
    if identity_hashes:
        teachers["identity"] = identity_hashes
    if start_hash:
        teachers["start"] = [start_hash]
    # LightCNN was the identity recognizer, unless the user named another.
    sources = {"identity": ["lightcnn29v2"]}
    return record | {"method": "m2fpa-gan", "settings": settings, "teachers": teachers, "sources": sources}


def migrate_checkpoint_record(record: dict[str, Any]) -> dict[str, Any]:
    """Migrate the copy of the run record in a checkpoint's `training`, which had no `format` field in format 1."""
    return migrate_run_record({"format": 1} | record)


def migrate_training_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the contents of a `state.pt` of any release with the keys that `Trainer.load_state_dict` reads.

    Format 1 stored the networks under `gan`, and earlier releases did not store `autocast`, which is whether any step
    has used autocast.
    """
    return {"method": state.get("gan"), "autocast": False, **state}


def migrate_best_candidates(
    candidates: Mapping[int, Mapping[str, Any]], photo_fields: Mapping[str, Any], model: Model
) -> dict[int, Mapping[str, Any]]:
    """Update the checkpoints that `state.pt` holds as candidates for `best.pt`.

    A checkpoint of an earlier release has no signatures (perceptual hashes) of its training photographs. Its mean face,
    the average frontal training image, may be of so few subjects that one could be recognized.

    Args:
        candidates: The checkpoints, by step.
        photo_fields: The hashes and signatures of the training photographs, under their checkpoint keys.
        model: The model that the run now exports. If it has no mean face, the candidates lose theirs.
    """
    updated_fields = dict(photo_fields)
    if getattr(model, "mean_face", None) is None:
        updated_fields["mean_face"] = None
    return {step: {**checkpoint, **updated_fields} for step, checkpoint in candidates.items()}


def infer_stored_precision(stored_precision: str | None, is_on_gpu: bool) -> str:
    """Return the precision of a stored run. Formats 1 and 2 omit it, and defaulted to bfloat16 only on a GPU."""
    return stored_precision or ("bfloat16" if is_on_gpu else "float32")


def has_teacher_names(record_format: int) -> bool:
    """Return whether a run record of `record_format` has its teachers' names. For format 1 they are assumed."""
    return record_format > 1


def has_provenance(state: Mapping[str, Any]) -> bool:
    """Return whether a `state.pt` lists the subjects that were trained on. Early releases kept them in `ckpt.pt`."""
    return "trained_on" in state
