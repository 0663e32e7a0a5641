"""The table of the kinds of degradation that `--degrade` accepts.

A kind is one way to degrade an image, such as blur. Its level is its strength, in the kind's own unit. To add a kind,
write its function in `camera` or `occlusions`, and add it to `KINDS`.

Pixel lengths refer to a face crop of 128x128 pixels. A stop is a halving of the light.
"""

from dataclasses import dataclass

_CAMERA_MODULE = "m2fpa_bench.degrade.camera"
_OCCLUSION_MODULE = "m2fpa_bench.degrade.occlusions"


@dataclass(frozen=True)
class DegradationKind:
    """The definition of one kind of degradation.

    Attributes:
        module_name: The module of its image operation, which is imported on first use.
        function_name: The operation's name in that module.
        unit: What a level measures.
        default_levels: The levels that are used when the user gives none, mildest first.
        level_range: The lowest and the highest valid level.
        sentence_template: The start of a sentence in the report, with `{}` in the position of the level.
        is_random: Whether the operation draws random numbers, and so depends on `--seed`.
        has_integer_levels: Whether a level must be a whole number.
    """

    module_name: str
    function_name: str
    unit: str
    default_levels: tuple[float, ...]
    level_range: tuple[float, float]
    sentence_template: str
    is_random: bool = False
    has_integer_levels: bool = False

    @property
    def is_occlusion(self) -> bool:
        """Whether it draws an object onto the face, for which it needs the head pose and the landmarks."""
        return self.module_name == _OCCLUSION_MODULE


KINDS = {
    "resolution": DegradationKind(
        _CAMERA_MODULE,
        "reduce_resolution",
        unit="pixels between the eyes",
        default_levels=(16, 12, 8),
        level_range=(2, 140),
        sentence_template="At {} pixels between the eyes",
    ),
    "blur": DegradationKind(
        _CAMERA_MODULE,
        "apply_gaussian_blur",
        unit="sigma, in pixels",
        default_levels=(1, 2, 3),
        level_range=(0.1, 20),
        sentence_template="Under a blur of sigma {}",
    ),
    "motion": DegradationKind(
        _CAMERA_MODULE,
        "apply_motion_blur",
        unit="smear, in pixels",
        default_levels=(5, 10, 15),
        level_range=(1, 64),
        sentence_template="With a motion of {} pixels",
    ),
    "jpeg": DegradationKind(
        _CAMERA_MODULE,
        "apply_jpeg_compression",
        unit="JPEG quality",
        default_levels=(30, 15, 8),
        level_range=(1, 100),
        sentence_template="At a JPEG quality of {}",
        has_integer_levels=True,
    ),
    "noise": DegradationKind(
        _CAMERA_MODULE,
        "add_gaussian_noise",
        unit="sigma, in grey levels",
        default_levels=(5, 10, 20),
        level_range=(0.1, 128),
        sentence_template="With noise of {} grey levels",
        is_random=True,
    ),
    "dark": DegradationKind(
        _CAMERA_MODULE,
        "simulate_underexposure",
        unit="stops too dark",
        default_levels=(2, 4, 6),
        level_range=(0.1, 12),
        sentence_template="At {} stops too dark",
        is_random=True,
    ),
    "mask": DegradationKind(
        _OCCLUSION_MODULE,
        "draw_face_mask",
        unit="mm above the mouth",
        default_levels=(20, 45, 60),
        level_range=(1, 70),
        sentence_template="With a mask that ends {} mm above the mouth",
    ),
    "sunglasses": DegradationKind(
        _OCCLUSION_MODULE,
        "draw_sunglasses",
        unit="percent of light blocked",
        default_levels=(60, 85, 97),
        level_range=(1, 100),
        sentence_template="With sunglasses that block {}%",
    ),
}
