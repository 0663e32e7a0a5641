"""The picture that `reproduce` writes: some test images, beside each frontalizer's output for them.

A frontalizer is a model that generates a frontal view of a face.
"""

from collections.abc import Sequence

import pandas as pd

from m2fpa_bench.core.image_arrays import encode_image
from m2fpa_bench.evaluate.pictures import select_rows_across_subjects
from m2fpa_bench.evaluate.sheets import draw_methods_sheet
from m2fpa_bench.inference.model_set import LoadedModel
from m2fpa_bench.models import Frontalizer
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.spec import resolve_model_spec
from m2fpa_bench.store.prepared import PreparedDataset


def render_contact_sheet(prepared: PreparedDataset, probes: pd.DataFrame, models: Sequence[str], device: str) -> bytes:
    """Return the picture as the contents of a PNG file.

    Args:
        prepared: The dataset of aligned faces.
        probes: The rows of its test images, from which a few of different subjects are chosen.
        models: The frontalizers, as `--model` takes them.
        device: The torch device that runs them.
    """
    engine = Engine.from_options(device)
    frontalizers = [LoadedModel(resolve_model_spec(model), Frontalizer, engine) for model in models]
    return encode_image(draw_methods_sheet(prepared, select_rows_across_subjects(probes), frontalizers, engine), ".png")
