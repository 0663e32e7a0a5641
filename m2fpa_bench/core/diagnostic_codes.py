"""Every diagnostic's code, severity and message.

Stored files hold a code as its member's name in lower case, so a member is never renamed or removed, and its
parameters keep their meaning. Its message can be reworded freely.

A message is a `str.format` template with two additions. Text between `[[` and `]]` is shown only if all of its
parameters are given. `{examples}` shows that list, and how many of the `count` items it omits.

Terms in the messages: a departure is a deviation from the dataset's evaluation protocol. Probes are matched against the
gallery (the enrolled images), and a stranger is a searched person who is not enrolled. A frontalizer generates a
frontal view of a face, and a recognizer computes its embedding. `original` scores the input images, `generated` scores
the frontalizer's outputs, and `fused` is the mean of those two scores. A track is the frames of one video.
"""

from enum import Enum, StrEnum, unique
from typing import NamedTuple


class Severity(StrEnum):
    """A `DEPARTURE` makes results incomparable with published ones. A `WARNING` is shown with every table."""

    NOTE = "note"
    WARNING = "warning"
    DEPARTURE = "departure"


class Message(NamedTuple):
    """`headline` is a warning's short form, which stands before its `template` and under each exported table."""

    severity: Severity
    template: str
    headline: str = ""


def _create_note(template: str) -> Message:
    return Message(Severity.NOTE, template)


def _create_departure(template: str) -> Message:
    return Message(Severity.DEPARTURE, template)


def _create_warning(headline: str, template: str) -> Message:
    return Message(Severity.WARNING, template, headline)


ANGLE_CONVENTION_HINT = (
    "most estimators and label files give AFLW's Euler angles, whose signs run against ours. Declare an estimator's as "
    "--model FILE,angles=aflw and a CSV's labels as `prepare FILE,angles=aflw`, or drop a declaration that is wrong."
)
# `suffix` is the file name suffix of degraded crops, such as `-blur-2`. Without one, this prefix is omitted.
_CROP_SUFFIX = "[[Of the crops *{suffix}: ]]"


@unique
class Code(Enum):
    """The kinds of diagnostic, grouped by the stage that reports them."""

    # Free text, from an extension or from a stored sentence that no migration knows.
    CUSTOM_NOTE = _create_note("{text}")
    CUSTOM_DEPARTURE = _create_departure("{text}")
    CUSTOM_WARNING = _create_warning("{headline}", "[[{text}]]")

    # Reading a dataset.
    UNKNOWN_IMAGES_SKIPPED = _create_note("Left out {count:,} images that are not part of the layout: {examples}.")
    OUTPUT_DIRECTORIES_SKIPPED = _create_note("Left out the outputs of m2fpa-bench in {examples}.")
    VIDEOS_SKIPPED = _create_note(
        "Left out {count:,} videos. Only `prepare` takes them, from your own folder of a person, and not the moving "
        "part of a live photo: {examples}."
    )
    FALLBACK_LAYOUT = _create_note("No known dataset was found, so the fallback layout was used: {layout}.")
    MISSING_GALLERY_IMAGES = _create_note("The copy lacks {count:,} images of Gallery.txt: {examples}.")
    UNKNOWN_IDENTITIES = _create_note(
        "Identities are unknown, so each photograph counts as a person, and someone may be in both splits."
    )
    VALIDATION_IMAGES_UNUSED = _create_note("{count:,} validation images are neither trained on nor tested.")
    ANGLE_COLUMN_READ = _create_note("The column {column} is read as the {angle}.")
    ANGLE_ASSUMED_ZERO = _create_note("No column names the {angle}, so it is taken to be 0.")
    EULER_ANGLES_CONVERTED = _create_note("The angles are AFLW's Euler angles, and were converted.")
    EXTREME_ANGLES_SKIPPED = _create_note(
        "{count:,} images have an angle past {max_degrees:d} degrees, and are left out as in papers."
    )
    NONSTANDARD_GALLERY_LIST = _create_departure(
        "The gallery list names {count:,} images other than Normal/above4-7, which is used."
    )
    MISSING_PAIR_IMAGES = _create_departure(
        "The copy lacks {count:,} images ({examples}); their pairs count as errors."
    )

    # Preparing it.
    VIDEO_SAMPLING = _create_note("Each video is a track of {fps:g} frames a second, and of at most {max_frames:d}.")
    VIDEOS_WITH_SEVERAL_PEOPLE = _create_note(
        "Videos with more than one face: {count:,} ({examples}). Each shows several people, or a face that could not "
        "be matched across a cut or an absence. The one that is seen longest, largest and most centrally was taken, "
        "so look at the contact sheet."
    )
    DAMAGED_VIDEOS = _create_note(
        "Truncated or damaged videos: {count:,} ({examples}). The frames that decode were used."
    )
    HDR_VIDEOS = _create_note(
        "HDR videos: {count:,} ({examples}). They were tone-mapped to sRGB, which also amplifies their compression "
        "artefacts."
    )
    RENDERED_VIEWS = _create_note(
        "Every view but the frontal one is rendered. {test_count:,} of {count:,} photographs are held out."
    )

    # Comparing the data with its protocol.
    SYNTHETIC_FACES = _create_departure("The faces are synthetic.")
    UNPUBLISHED_PROTOCOL = _create_departure("The protocol {protocol} is not a published one.")
    NONSTANDARD_GALLERY_LIGHT = _create_departure("The gallery's light is {light}, not the protocol's.")
    UNALIGNED_FACES = _create_departure("The faces were not aligned: each whole image was taken as the frame.")
    SMALL_CROPS = _create_departure("The crops have {size:d} pixels, and published figures rest on {expected:d}.")
    VALIDATION_SPLIT = _create_departure(
        "Validation: {count:,} training subjects that the run held out, and not the test's."
    )
    PROBE_SAMPLE = _create_departure("A subset: a seeded sample of at most {max_count:,} probes of each pose.")
    TOO_FEW_IMAGES = _create_departure("A subset: {count:,} {role}, where the protocol {protocol} has {expected:,}.")
    TOO_MANY_IMAGES = _create_departure(
        "Not the protocol's data: {count:,} {role}, where the protocol {protocol} has {expected:,}."
    )
    INCOMPLETE_POSES = _create_departure("These poses do not have the protocol's {expected:,} probes: {examples}.")
    TRAINING_COUNT_DIFFERS = _create_departure("{count:,} training images, where the protocol has {expected:,}.")
    PAIR_COUNT_DIFFERS = _create_departure(
        "A subset or another list: {count:,} pairs, where the protocol {protocol} has {expected:,}."
    )
    ENROLMENT_SPLIT = _create_departure("Enrolment chooses its own gallery and probes, which are not published.")

    # Selecting the rows to score.
    REPEATED_EDGES = _create_warning(
        "The crops have the old, repeated edges",
        "where a photograph ends near the face, these raise impostor scores and thresholds. Run `prepare` into a new "
        "folder to get black edges.",
    )
    DUPLICATE_PHOTOGRAPHS = _create_note("{count:,} photographs are listed under several names: {examples}.")
    AUTOMATIC_GALLERY = _create_note(
        "No gallery was given, so each person's most frontal good photograph is enrolled: {examples}."
    )
    BREAKDOWNS_SKIPPED = _create_note("No breakdown by {examples}, which has too many different values.")
    FAILED_GALLERY_IMAGES = _create_note(
        "{count:,} gallery images failed, and their people are enrolled by their others: {examples}."
    )
    GALLERY_COPIES_SKIPPED = _create_note(
        "{count:,} photographs are copies of an enrolled one, and are left out of the probes: {examples}."
    )
    GALLERY_COPIES = _create_warning(
        "{count:,} probes are copies of a gallery image[[ ({examples})]], which flatters the figures",
        "the notes name each.",
    )
    GALLERY_COPIES_SCORED = _create_note("These probes are copies of a gallery image, and were scored: {examples}.")
    FAILED_PROBES_WITHOUT_POSE = _create_warning(
        "{count:,} more probes failed and have no pose, so no pitch counts them beside these {probe_count:,}",
        "without --pitch they are misses ({examples}).",
    )
    IMAGES_WITHOUT_POSE = _create_note("{count:,} images have no given pose, and are left out.")
    PROBES_WITHOUT_SOURCE = _create_note(
        "{count:,} probes lack a given pose or another, frontal image, and are left out."
    )
    ENROLLED_VIEW_POSES = _create_note(
        "The views' most common poses, as pitch / yaw and in the order of their choice, are {examples}."
    )
    TOO_FEW_VIEWS = _create_note(
        "{count:,} people have too few good images for {view_count:d} views and a probe, so they are enrolled only as "
        "others to mistake: {examples}."
    )
    ENROLLED_VIEW_COPIES = _create_note("{count:,} probes are copies of an enrolled view, and are left out.")
    DETECTOR_NOT_DEGRADED = _create_note(
        "Degradations act on the aligned frame, so the detector is not tested: in service it fails more often too."
    )
    MEAN_TEMPLATES = _create_note("A subject's several gallery images are enrolled as the mean of their embeddings.")
    SINGLE_SUBJECT_GALLERY = _create_note(
        "The gallery holds one subject, so every aligned probe is a hit and Rank-1 says nothing."
    )
    NO_STRANGERS = _create_note(
        "There are no strangers, so the open set searches for each probe with its own subject left out."
    )
    STRANGERS = _create_note(
        "The open set's searches without a mate are {image_count:,} images of {count:,} strangers: {examples}."
        "[[ {failed_count:,} failed, and are left out.]]"
    )

    # The models and their outputs.
    # "Taught" means that the recognizer was used in the frontalizer's training loss.
    RECOGNIZER_TAUGHT_MODEL = _create_note(
        "{recognizer} also taught {frontalizer}, which flatters its generated and fused scores."
    )
    RECOGNIZER_VALIDATED_MODEL = _create_note(
        "{recognizer} also chose the checkpoints of {frontalizer}, which flatters its generated and fused scores."
    )
    CROP_OUTSIDE_FRAME = _create_note(
        "The crop of {model} reaches {pixels:.0f} pixels outside the frame, where it sees repeated edges."
    )
    PADDED_CROPS = _create_note("The images were 112x112 crops, so {model} saw {padding} as padding.")
    UNPUBLISHED_WEIGHTS = _create_note("{model} ran from {source}, which is not its published file.")
    SOURCE_SETTINGS = _create_note("The source {source} ran with {settings}.")
    IMPORTED_THRESHOLDS = _create_note("From {result}, for {recognizer}, {scoring}: {examples}.")
    DIMENSION_UNCHECKED = _create_note(
        "{result} predates the recording of embedding dimensions, so that of {recognizer} is unchecked."
    )
    MISSING_OUTPUTS = _create_note(
        _CROP_SUFFIX + "{file} lacks {count:,} images, which count as failed, among them {examples}."
    )
    EXTRA_OUTPUTS = _create_note(_CROP_SUFFIX + "{file} has {count:,} extra entries, which were ignored: {examples}.")
    UNREADABLE_OUTPUTS = _create_note("{count:,} images of {file} cannot be read and count as failed: {examples}.")
    OUTPUTS_KEYED_BY_PATH = _create_note(
        "{file} names its images by path, so nothing shows that it was made from this set's crops. The names in "
        "`export`'s manifest would."
    )
    ANGLE_COLUMN_SCORED = _create_note("The column {column} of {file} is scored as the {angle}.")
    ZERO_EMBEDDINGS = _create_note(
        "{recognizer} has a zero vector for {count:,} images, which count as failed: {examples}."
    )
    CROPS_RESIZED = _create_note("{model} works at {model_size:d} pixels, so the {size:d}-pixel crops were resized.")
    UNCHANGED_OUTPUTS = _create_note("{frontalizer} changed nothing: every output equals its input.")
    GENERATION_FAILURES = _create_note(
        "{frontalizer} could make no face of {count:,} images. They are failures in `generated`, and `fused` scores "
        "them as `original` does."
    )

    # Scoring.
    FRONTALITY_WITHOUT_DETECTOR = _create_note(
        "Frontality rests on the estimated yaw alone. `m2fpa-bench weights fetch yunet` adds the detector's measures."
    )
    NOT_FRONTAL = _create_warning(
        "{frontalizer} does not make profiles frontal",
        "[[at yaw ±{yaw:g}]][[from yaw ±{min_yaw:g} on]], their median {measure} is {generated:.1f} {unit}, where the "
        "inputs have {input:.1f} and true frontal images {frontal:.1f}[[, and a face is found in {found_percent:.0f}%]]"
        ". Its generated scores do not show frontalization.",
    )
    NO_GENERATED_FACE = _create_warning(
        "{frontalizer} does not make profiles frontal",
        "at yaw ±{yaw:g}, no face is found in them. Its generated scores do not show frontalization.",
    )
    BIASED_FID = _create_note(
        "FID rests on {count:,} frontal images, so it is biased upward and compares only on this set."
    )
    DUPLICATE_SUBJECTS = _create_warning(
        "One person may be listed under two names, which would raise the thresholds ({examples})",
        "they match each other as they match themselves. If so, give them one name and run `prepare` again.",
    )
    REVERSED_ANGLE = _create_warning(
        "The estimated {angle} and the labels run against each other", ANGLE_CONVENTION_HINT
    )
    FAILED_POSE_ESTIMATES = _create_note(
        "{count:,} of {image_count:,} images failed or got no answer. The means leave them out, and they are not "
        "within 15 degrees."
    )
