"""The parameters that make one synthetic person differ from another.

Lengths are in millimetres. The origin is level with the eyes, on the head's vertical axis: x points to the image's
right, y up, and z toward the frontal camera. Strengths have no unit, nor do palette positions, which run from 0 to 1
along a list of colours in `paint`.

The parameters are drawn in the order of their fields, so reordering the fields changes every person.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np


def _create_uniform_field(mean: float, max_deviation: float) -> Any:
    """Return a dataclass field that defaults to `mean`, and is drawn uniformly within `max_deviation` of it."""
    return field(default=mean, metadata={"max_deviation": max_deviation})


@dataclass(frozen=True)
class _UniformParameters:
    """A base for dataclasses whose fields all come from `_create_uniform_field`."""

    @classmethod
    def from_rng(cls, rng: np.random.Generator) -> Self:
        """Draw every field independently."""
        values = {
            parameter.name: parameter.default + parameter.metadata["max_deviation"] * rng.uniform(-1, 1)
            for parameter in fields(cls)
        }
        return cls(**values)


@dataclass(frozen=True)
class HeadShape(_UniformParameters):
    """The geometry of a head. The defaults give an average one."""

    width: float = _create_uniform_field(74, 7)  # From the midline to the side of the skull, at eye level.
    jaw: float = _create_uniform_field(0.8, 0.11)  # The width at the mouth, as a fraction of `width`.
    chin_drop: float = _create_uniform_field(48, 8)  # From the mouth down to the chin.
    chin_forward: float = _create_uniform_field(0, 7)  # The chin's shift along z.
    forehead_back: float = _create_uniform_field(0, 6)  # The forehead's shift along -z.
    cheek_protrusion: float = _create_uniform_field(3, 3)
    eye_x: float = _create_uniform_field(31.5, 3.5)  # From the midline to each eye.
    eye_socket_depth: float = _create_uniform_field(8, 3)
    nose_drop: float = _create_uniform_field(37, 5)  # From the eyes down to the nose tip.
    nose_half_width: float = _create_uniform_field(16, 4)
    nose_forward: float = _create_uniform_field(22, 6)  # The tip's protrusion from the skull.
    nose_bridge_prominence: float = _create_uniform_field(0.5, 0.3)  # 0 is flat, and 1 is high.
    mouth_drop: float = _create_uniform_field(71, 4)  # From the eyes down to the mouth.
    mouth_half_width: float = _create_uniform_field(25, 5)
    lip_thickness: float = _create_uniform_field(8, 3.2)
    ear_half_height: float = _create_uniform_field(30, 6)
    ear_angle: float = _create_uniform_field(0.42, 0.25)  # Radians away from the skull.
    hairline_y: float = _create_uniform_field(58, 20)
    hair_peak: float = _create_uniform_field(0, 13)  # How far the hairline dips at the middle of the forehead.
    hairline_slope: float = _create_uniform_field(0, 0.2)  # Positive values lower the hairline on the image's right.
    hair_thickness: float = _create_uniform_field(9, 6)
    hair_length: float = _create_uniform_field(-20, 160)  # Of the hair that hangs down. Below 0 there is none.
    sideburn_drop: float = _create_uniform_field(8, 22)  # From the eyes down to the end of the sideburns.


@dataclass(frozen=True)
class TextureParameters(_UniformParameters):
    """The colours and painted features of a head. A strength below 0 means that the feature is absent."""

    skin_tone: float = _create_uniform_field(0.5, 0.5)  # A palette position, from light to dark.
    skin_warmth: float = _create_uniform_field(0, 1)  # Positive values add red and remove blue.
    blush_strength: float = _create_uniform_field(0.15, 0.15)
    hair_tone: float = _create_uniform_field(0.5, 0.5)  # A palette position, from black to blond.
    grey_hair_strength: float = _create_uniform_field(-0.7, 1.5)
    iris_tone: float = _create_uniform_field(0.5, 0.5)  # A palette position, from dark brown to blue.
    eye_half_width: float = _create_uniform_field(14.5, 2.5)
    eye_half_height: float = _create_uniform_field(5.6, 1.7)
    eye_slope: float = _create_uniform_field(0.04, 0.14)  # Positive values raise the outer corner.
    lash_thickness: float = _create_uniform_field(1.4, 0.8)
    eye_shadow_strength: float = _create_uniform_field(0.2, 0.2)
    brow_y: float = _create_uniform_field(18, 5)
    brow_half_thickness: float = _create_uniform_field(3.8, 2.2)
    brow_arch_height: float = _create_uniform_field(3.5, 3.5)
    brow_slope: float = _create_uniform_field(0, 0.2)  # Positive values raise the outer end.
    brow_half_length: float = _create_uniform_field(21, 4)
    lip_redness: float = _create_uniform_field(0.55, 0.45)
    nasolabial_fold_strength: float = _create_uniform_field(0.1, 0.1)
    forehead_wrinkle_strength: float = _create_uniform_field(0, 0.16)
    moustache_strength: float = _create_uniform_field(-0.3, 1.25)
    goatee_strength: float = _create_uniform_field(-0.3, 1.25)
    beard_strength: float = _create_uniform_field(-0.4, 1.3)
    freckle_strength: float = _create_uniform_field(0, 0.3)
    lens_half_width: float = _create_uniform_field(24, 2)  # Of the person's glasses.
    lens_half_height: float = _create_uniform_field(16, 4)


@dataclass(frozen=True)
class Expression:
    """The strengths of a smile and of surprise, from 0 to 1, and whether the person wears glasses."""

    smile: float = 0
    surprise: float = 0
    has_glasses: bool = False


# The keys are the attributes of the M2FPA dataset.
EXPRESSION_BY_ATTRIBUTE = {
    "Normal": Expression(),
    "Happy": Expression(smile=1),
    "Surprise": Expression(surprise=1),
    "WearGlasses": Expression(has_glasses=True),
}


@dataclass(frozen=True)
class Person:
    """One synthetic identity. `noise_seed` determines the fine detail of the skin and the hair."""

    shape: HeadShape
    texture: TextureParameters
    noise_seed: int

    @classmethod
    def from_seed(cls, seed: int, subject_id: int) -> "Person":
        """Return the person with the number `subject_id` in the dataset of `seed`."""
        rng = np.random.default_rng([seed, subject_id, 0])
        return cls(HeadShape.from_rng(rng), TextureParameters.from_rng(rng), int(rng.integers(2**32)))
