"""Writing a small copy of a trained checkpoint, for the models that ship with the package."""

from dataclasses import replace
from pathlib import Path

from m2fpa_bench.dataset.samples import is_synthetic
from m2fpa_bench.models.interface import Model
from m2fpa_bench.models.loading.checkpoint import load_torch_file, save_checkpoint
from m2fpa_bench.models.loading.load import load_model


def save_compact_checkpoint(checkpoint_path: Path, model_class: type[Model], output_path: Path) -> None:
    """Copy the checkpoint of a `model_class` to `output_path`, with 16-bit weights.

    A checkpoint holds exact and perceptual hashes (signatures) of its training photographs, to detect leaked test data.
    They are dropped if all training subjects are synthetic, because the generator's seed in the subjects' names already
    identifies the images. They are also dropped if the checkpoint lists no subjects.
    """
    checkpoint = load_torch_file(checkpoint_path)
    model = load_model(checkpoint_path, model_class)
    if all(map(is_synthetic, model.trained_on or ())):
        model = replace(model, trained_photos=None, trained_signatures=None)
    # The last argument is `half`, which stores the weights as float16.
    save_checkpoint(
        output_path, model, checkpoint["architecture"], checkpoint["arguments"], checkpoint["training"], True
    )
