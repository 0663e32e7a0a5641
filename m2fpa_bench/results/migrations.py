"""Migration of a `result.json` of an earlier format to the current one, as it is read.

Formats 1 to 3 stored their notes, warnings and departures (the reasons why a result is not comparable with published
results) only as sentences. Those are parsed here into diagnostics, which have a code and parameters.

A diagnostic's severity is one of those three kinds. `prepared_settings` and the record's `data.prepared` are the
settings with which `prepare` cropped the faces.
"""

from collections.abc import Mapping
from typing import Any

from m2fpa_bench.core.diagnostic_codes import Code, Severity
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic, format_texts
from m2fpa_bench.core.legacy_sentences import DATASET_SENTENCES, LegacyTemplate, parse_sentences

# The first version of the alignment that fills a crop with black beyond the photograph's edge. Earlier versions
# repeated the edge's pixels.
BLACK_EDGES_ALIGNMENT_VERSION = 3
# Each code with the sentence that released versions wrote for it, so never reword these. See `parse_sentences` for the
# template syntax.
LEGACY_SENTENCES: tuple[LegacyTemplate, ...] = (
    *DATASET_SENTENCES,
    (Code.SYNTHETIC_FACES, "The faces are synthetic."),
    (Code.UNPUBLISHED_PROTOCOL, "The protocol {protocol} is not a published one."),
    (Code.NONSTANDARD_GALLERY_LIGHT, "The gallery's light is {light}, not the protocol's."),
    (Code.UNALIGNED_FACES, "The faces were not aligned: each whole image was taken as the frame."),
    (Code.SMALL_CROPS, "The crops have {size:d} pixels, and published figures rest on {expected:d}."),
    (Code.VALIDATION_SPLIT, "Validation: {count:,} training subjects that the run held out, and not the test's."),
    (Code.PROBE_SAMPLE, "A subset: a seeded sample of at most {max_count:,} probes of each pose."),
    (Code.TOO_FEW_IMAGES, "A subset: {count:,} {role}, where the protocol {protocol} has {expected:,}."),
    (
        Code.TOO_MANY_IMAGES,
        "Not the protocol's data: {count:,} {role}, where the protocol {protocol} has {expected:,}.",
    ),
    (Code.INCOMPLETE_POSES, "These poses do not have the protocol's {expected:,} probes: {examples}."),
    (
        Code.PAIR_COUNT_DIFFERS,
        "A subset or another list: {count:,} pairs, where the protocol {protocol} has {expected:,}.",
    ),
    (Code.ENROLMENT_SPLIT, "Enrolment chooses its own gallery and probes, which are not published."),
    (
        Code.REPEATED_EDGES,
        "The crops have the old, repeated edges: where a photograph ends near the face, these raise impostor scores "
        "and thresholds. Run `prepare` into a new folder to get black edges.",
    ),
    (Code.DUPLICATE_PHOTOGRAPHS, "{count:,} photographs are listed under several names: {examples}."),
    (
        Code.AUTOMATIC_GALLERY,
        "No gallery was given, so each person's most frontal good photograph is enrolled: {examples}.",
    ),
    (Code.BREAKDOWNS_SKIPPED, "No breakdown by {examples}, which has too many different values."),
    (
        Code.FAILED_GALLERY_IMAGES,
        "{count:,} gallery images failed, and their people are enrolled by their others: {examples}.",
    ),
    (
        Code.GALLERY_COPIES_SKIPPED,
        "{count:,} photographs are copies of an enrolled one, and are left out of the probes: {examples}.",
    ),
    (
        Code.GALLERY_COPIES,
        "{count:,} probes are copies of a gallery image ({examples}), which flatters the figures: the notes name each.",
    ),
    (Code.GALLERY_COPIES_SCORED, "These probes are copies of a gallery image, and were scored: {examples}."),
    (
        Code.FAILED_PROBES_WITHOUT_POSE,
        "{count:,} more probes failed and have no pose, so no pitch counts them beside these {probe_count:,}: without"
        " --pitch they are misses ({examples}).",
    ),
    (Code.IMAGES_WITHOUT_POSE, "{count:,} images have no given pose, and are left out."),
    (Code.PROBES_WITHOUT_SOURCE, "{count:,} probes lack a given pose or another, frontal image, and are left out."),
    (
        Code.ENROLLED_VIEW_POSES,
        "The views' most common poses, as pitch / yaw and in the order of their choice, are {examples}.",
    ),
    (
        Code.TOO_FEW_VIEWS,
        "{count:,} people have too few good images for {view_count:d} views and a probe, so they are enrolled only as"
        " others to mistake: {examples}.",
    ),
    (Code.ENROLLED_VIEW_COPIES, "{count:,} probes are copies of an enrolled view, and are left out."),
    (
        Code.DETECTOR_NOT_DEGRADED,
        "Degradations act on the aligned frame, so the detector is not tested: in service it fails more often too.",
    ),
    (Code.MEAN_TEMPLATES, "A subject's several gallery images are enrolled as the mean of their embeddings."),
    (
        Code.SINGLE_SUBJECT_GALLERY,
        "The gallery holds one subject, so every aligned probe is a hit and Rank-1 says nothing.",
    ),
    (
        Code.NO_STRANGERS,
        "There are no strangers, so the open set searches for each probe with its own subject left out.",
    ),
    (
        Code.STRANGERS,
        "The open set's searches without a mate are {image_count:,} images of {count:,} strangers: {examples}.[[ "
        "{failed_count:,} failed, and are left out.]]",
    ),
    (
        Code.RECOGNIZER_TAUGHT_MODEL,
        "{recognizer} also taught {frontalizer}, which flatters its generated and fused scores.",
    ),
    (
        Code.RECOGNIZER_VALIDATED_MODEL,
        "{recognizer} also chose the checkpoints of {frontalizer}, which flatters its generated and fused scores.",
    ),
    (
        Code.CROP_OUTSIDE_FRAME,
        "The crop of {model} reaches {pixels:.0f} pixels outside the frame, where it sees repeated edges.",
    ),
    (Code.PADDED_CROPS, "The images were 112x112 crops, so {model} saw {padding} as padding."),
    (Code.UNPUBLISHED_WEIGHTS, "{model} ran from {source}, which is not its published file."),
    (Code.SOURCE_SETTINGS, "The source {source} ran with {settings}."),
    (Code.IMPORTED_THRESHOLDS, "From {result}, for {recognizer}, {scoring}: {examples}."),
    (
        Code.MISSING_OUTPUTS,
        "[[Of the crops *{suffix}: ]]{file} lacks {count:,} images, which count as failed, among them {examples}.",
    ),
    (
        Code.EXTRA_OUTPUTS,
        "[[Of the crops *{suffix}: ]]{file} has {count:,} extra entries, which were ignored: {examples}.",
    ),
    (Code.UNREADABLE_OUTPUTS, "{count:,} images of {file} cannot be read and count as failed: {examples}."),
    (
        Code.OUTPUTS_KEYED_BY_PATH,
        "{file} names its images by path, so nothing shows that it was made from this set's crops. The names in "
        "`export`'s manifest would.",
    ),
    (Code.ANGLE_COLUMN_SCORED, "The column {column} of {file} is scored as the {angle}."),
    (Code.CROPS_RESIZED, "{model} works at {model_size:d} pixels, so the {size:d}-pixel crops were resized."),
    (Code.UNCHANGED_OUTPUTS, "{frontalizer} changed nothing: every output equals its input."),
    (
        Code.GENERATION_FAILURES,
        "{frontalizer} could make no face of {count:,} images. They are failures in `generated`, and `fused` scores "
        "them as `original` does.",
    ),
    (
        Code.FRONTALITY_WITHOUT_DETECTOR,
        "Frontality rests on the estimated yaw alone. `m2fpa-bench weights fetch yunet` adds the detector's measures.",
    ),
    (
        Code.NOT_FRONTAL,
        "{frontalizer} does not make profiles frontal: [[at yaw ±{yaw:g}]][[from yaw ±{min_yaw:g} on]], their median "
        "{measure} is {generated:.1f} {unit}, where the inputs have {input:.1f} and true frontal images "
        "{frontal:.1f}[[, and a face is found in {found_percent:.0f}%]]. Its generated scores do not show "
        "frontalization.",
    ),
    (
        Code.NO_GENERATED_FACE,
        "{frontalizer} does not make profiles frontal: at yaw ±{yaw:g}, no face is found in them. Its generated "
        "scores do not show frontalization.",
    ),
    (Code.BIASED_FID, "FID rests on {count:,} frontal images, so it is biased upward and compares only on this set."),
    (
        Code.DUPLICATE_SUBJECTS,
        "One person may be listed under two names, which would raise the thresholds ({examples}): they match each "
        "other as they match themselves. If so, give them one name and run `prepare` again.",
    ),
    (
        Code.REVERSED_ANGLE,
        "The estimated {angle} and the labels run against each other: most estimators and label files give AFLW's "
        "Euler angles, whose signs run against ours. Declare an estimator's as --model FILE,angles=aflw and a CSV's "
        "labels as `prepare FILE,angles=aflw`, or drop a declaration that is wrong.",
    ),
    (
        Code.FAILED_POSE_ESTIMATES,
        "{count:,} of {image_count:,} images failed or got no answer. The means leave them out, and they are not "
        "within 15 degrees.",
    ),
    # Formats 1 and 2.
    (
        Code.BIASED_FID,
        "FID rests on {count:,} frontal images, so it is biased upward and compares only on this same set.",
    ),
    (
        Code.FAILED_POSE_ESTIMATES,
        "{count:,} of {image_count:,} images failed. The means leave them out, and they are not within 15 degrees.",
    ),
    (Code.MISSING_OUTPUTS, "{file} lacks {count:,} images, which count as misses, among them {examples}."),
    (Code.UNREADABLE_OUTPUTS, "{count:,} images of {file} cannot be read and count as misses: {examples}."),
    (
        Code.GALLERY_COPIES_SCORED,
        "{count:,} probes are copies of a gallery image, which flatters the figures: {examples}.",
    ),
)


def check_crop_edges(prepared_settings: Mapping[str, Any]) -> list[Diagnostic]:
    """Return a warning if crops with `prepared_settings` repeat edge pixels, as alignment once did.

    The `landmarks` modes `none` and `aligned112` are exempt, because their images were already cropped elsewhere.
    """
    if prepared_settings["alignment"] >= BLACK_EDGES_ALIGNMENT_VERSION or prepared_settings["landmarks"] in (
        "none",
        "aligned112",
    ):
        return []
    return [create_diagnostic(Code.REPEATED_EDGES)]


def _create_format_3_warnings(prepared_settings: Mapping[str, Any], diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    """Return the warnings that format 3 added: for repeated edges, and for probes that copy a gallery image."""
    warnings = check_crop_edges(prepared_settings)
    for diagnostic in diagnostics:
        if diagnostic.has_code(Code.GALLERY_COPIES_SCORED):
            warnings.append(create_diagnostic(Code.GALLERY_COPIES, count=diagnostic.parameters["count"]))
    return warnings


def migrate_summary(record: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a `result.json` of any known format, as `Summary` names them.

    For formats 1 and 2, this also modifies `record["data"]` in place.
    """
    if record["format"] >= 4:
        return record
    diagnostics = []
    for severity in (Severity.DEPARTURE, Severity.NOTE, Severity.WARNING):
        diagnostics += parse_sentences(record.get(f"{severity}s", ()), severity, LEGACY_SENTENCES)
    if record["format"] < 3:
        # Format 1 had only one version of the alignment, and no pose estimator.
        record["data"]["prepared"] = {"alignment": 1, "estimator": None} | record["data"]["prepared"]
        diagnostics = _create_format_3_warnings(record["data"]["prepared"], diagnostics) + diagnostics
    return record | {"diagnostics": diagnostics, "warnings": format_texts(diagnostics, Severity.WARNING)}
