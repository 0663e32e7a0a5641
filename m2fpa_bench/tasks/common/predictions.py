"""The models' outputs for the images of a prepared set, and the ways in which they are compared.

A row is an image's position in the index of the prepared set (the aligned face crops that `prepare` wrote). A source
is a version of the images: `original`, `generated` (by a frontalizer), or one of a task's `sources`. A scoring says
which source supplies the probes, and which the gallery; `results.scoring.Scoring` lists the built-in ones.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pandas as pd

from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.results.scoring import Scoring

ORIGINAL_SOURCE = "original"
GENERATED_SOURCE = "generated"
# In the rotation task, the real photographs that the generated images should resemble.
TARGET_SOURCE = "target"
# The failure reason of an image that was prepared, but for which a model gave no output.
MISSING_OUTPUT_REASON = "missing from the model's outputs"


class GalleryAndProbes(NamedTuple):
    """The outputs in which the probes are looked up, and those in which the gallery is. Both are indexed by row."""

    probes: RowValues
    gallery: RowValues


class ScoringInputs(NamedTuple):
    """What one model is scored on under one scoring.

    Attributes:
        model_name: The recognizer or other model.
        scoring: The scoring's name, as a plain string.
        comparisons: The similarities of these are averaged. Only `fused` has more than one.
    """

    model_name: str
    scoring: str
    comparisons: Sequence[GalleryAndProbes]


@dataclass(frozen=True)
class Predictions:
    """Everything that inference computed for one evaluation.

    Attributes:
        outputs: Embeddings or other outputs, by model name and then by source.
        image_quality: Image metrics against the true frontal image, by source and then by metric name.
        fid: The Fréchet inception distance, by source.
        faces: The generated images that the report shows.
        extras: Additional tables for the result, by name.
        declined: The reason for each row from which the frontalizer could generate no face.
        poses: In the rotation task, the estimated (pitch, yaw, roll) in degrees, by source.
        unpooled: If each track (a video of one face) got one embedding from its frames', the predictions before that.
    """

    outputs: dict[str, dict[str, RowValues]]
    image_quality: dict[str, dict[str, RowValues]] = field(default_factory=dict)
    fid: dict[str, float] = field(default_factory=dict)
    faces: RowValues | None = None
    extras: dict[str, pd.DataFrame] = field(default_factory=dict)
    declined: Mapping[int, str] = field(default_factory=dict)
    poses: dict[str, RowValues] = field(default_factory=dict)
    unpooled: "Predictions | None" = None

    def iter_scorings(self, real_gallery: bool, gallery: "Predictions | None" = None) -> Iterator[ScoringInputs]:
        """Yield the inputs of every scoring of every model.

        Args:
            real_gallery: Whether to include `generated-probe`: frontalized probes against the original gallery.
            gallery: The predictions that supply the gallery, if not these. Probes that `--degrade` corrupted use those
                of the unchanged images.
        """
        for model_name, probe_outputs in self.outputs.items():
            gallery_outputs = (gallery or self).outputs[model_name]
            original = GalleryAndProbes(probe_outputs[ORIGINAL_SOURCE], gallery_outputs[ORIGINAL_SOURCE])
            yield ScoringInputs(model_name, Scoring.ORIGINAL.value, [original])
            for source, source_outputs in probe_outputs.items():
                if source not in (ORIGINAL_SOURCE, GENERATED_SOURCE):
                    yield ScoringInputs(model_name, source, [GalleryAndProbes(source_outputs, original.gallery)])
            if GENERATED_SOURCE not in probe_outputs:
                continue

            generated = GalleryAndProbes(probe_outputs[GENERATED_SOURCE], gallery_outputs[GENERATED_SOURCE])
            yield ScoringInputs(model_name, Scoring.GENERATED.value, [generated])
            if real_gallery:
                against_original = GalleryAndProbes(generated.probes, original.gallery)
                yield ScoringInputs(model_name, Scoring.GENERATED_PROBE.value, [against_original])
            # The M2FPA paper fuses by the mean of two distances, which ranks as the mean of two cosines does. A probe
            # that the frontalizer declined is scored by its original image alone: `excused` rows may lack a value
            # without failing.
            optional_probes = replace(generated.probes, excused=list(self.declined))
            yield ScoringInputs(model_name, Scoring.FUSED.value, [original, generated._replace(probes=optional_probes)])
