"""The built-in values of a result's column `scoring`."""

from enum import StrEnum


class Scoring(StrEnum):
    """Which images' embeddings are compared. A task may add scorings, one for each of its `sources`.

    A probe is an image that is searched for among the enrolled images, the gallery. To frontalize a face is to generate
    a frontal view of it.
    """

    # Neither probes nor gallery are frontalized.
    ORIGINAL = "original"
    # Probes and gallery are both frontalized.
    GENERATED = "generated"
    # Frontalized probes against the original gallery.
    GENERATED_PROBE = "generated-probe"
    # The mean of the original and the generated similarity.
    FUSED = "fused"
