"""The schema of the key `arguments` in `result.json`, from which `verify` repeats an evaluation."""

from typing import Literal

from pydantic import Field

from m2fpa_bench.core.records import StrictModel


class Arguments(StrictModel):
    """The options of `evaluate` that determine a result, as JSON values. Paths are stored as they were given.

    Their meanings and defaults are declared in `m2fpa_bench.evaluate.options.EvaluateOptions`.
    """

    # The directory of aligned face crops that `prepare` wrote.
    prepared: str
    # The frontalizer, or the model that the task scores, such as a pose estimator.
    model: str | None
    recognizers: tuple[str, ...]
    task: str | None
    protocol: str | None
    split: Literal["test", "validation"]
    # The maximum number of probes of each pose, or None for all.
    sample: int | None = Field(ge=1)
    seed: int = Field(ge=0, lt=2**32)
    pitches: tuple[str, ...]
    # The lighting condition of the gallery images, or None for the protocol's.
    gallery_light: str | None
    # Whether frontalized probes are also scored against the original gallery.
    real_gallery: bool
    # The operating points: each k of Rank-k, false accept rates, and false positive identification rates.
    ranks: tuple[int, ...]
    fars: tuple[float, ...]
    fpirs: tuple[float, ...]
    threshold: tuple[float | str, ...]
    # An earlier result whose thresholds are applied.
    threshold_from: str | None
    # Image corruptions to apply to the probes, such as `blur=2`.
    degrade: tuple[str, ...]
    # The image quality columns by which probes are discarded in error-versus-discard curves.
    quality: tuple[str, ...]
    # How a subject's gallery images are combined: by their highest score, or by their mean embedding.
    template: Literal["max", "mean"]
    # The names of perceptual image metrics, such as `fid`.
    perceptual: tuple[str, ...]
    # Whether the report shows face images, or None for the default of the dataset.
    faces: bool | None
    allow_code: bool
    device: str | None
    precision: str | None
