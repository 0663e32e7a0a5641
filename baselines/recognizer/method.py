"""`train --method recognizer`: fine-tuning a recognizer with CosFace's margin loss over the training subjects.

Each subject has a learned class centre in the embedding space. The loss is the cross-entropy of the scaled cosines
between an embedding and the centres, with a margin subtracted from the cosine of the true subject.

`self.add` gives a network an optimiser and returns the function to call for its forward pass, and `self.update` takes
one optimiser step on a loss. The setting `rate` is the peak learning rate, and `batch` the batch size. An item is one
training image.
"""

from dataclasses import replace
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.plugins import is_import_path
from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.loading.spec import resolve_model_spec
from m2fpa_bench.models.preprocessor import Preprocessor
from m2fpa_bench.models.runner import call_network
from m2fpa_bench.prepare.dataset import to_channels_first
from m2fpa_bench.training import Augmentation, Export, Method, Settings, losses
from m2fpa_bench.training.batch import Batch

# The classifier's name in stored runs.
_NETWORK_NAME = "recognizer"
_IMAGES_PER_INITIAL_CENTRE = 8


class MarginSettings(Settings):
    """The settings of training with a margin loss. The defaults change a pretrained network only slightly.

    Attributes:
        logit_scale: The factor from cosines to logits.
        margin: The value subtracted from the cosine of the true subject.
    """

    batch: int = 32
    rate: float = 2e-5
    steps: int = 500
    augmentation: Augmentation = Augmentation(mirror=0.5, colour=0.15, shift=2)
    logit_scale: float = 32
    margin: float = 0.35


class CosFaceClassifier(nn.Module):
    """A recognizer's network with CosFace's loss on its embeddings.

    Args:
        recognizer: The model whose network is trained.
        centres: (subject count, embedding size), the initial class centres.
        settings: The scale and the margin.
        norm: A layer that is applied to the embeddings, or `nn.Identity()`.
    """

    def __init__(self, recognizer: Recognizer, centres: Tensor, settings: MarginSettings, norm: nn.Module) -> None:
        super().__init__()
        self._recognizer = recognizer
        self._settings = settings
        self.network = recognizer.network
        self.norm = norm
        self.centres = nn.Parameter(centres)

    @override
    def forward(self, images: Tensor, subject_indices: Tensor) -> Tensor:
        """Return the mean loss of `images`, which are in the recognizer's input format, for `subject_indices` (N,)."""
        embeddings = self.norm(call_network(self._recognizer, self.network, images, {}).flatten(1))
        cosines = (F.normalize(embeddings) @ F.normalize(self.centres).T).float()
        margins = torch.zeros_like(cosines).scatter(1, subject_indices[:, None], self._settings.margin)
        return F.cross_entropy(self._settings.logit_scale * (cosines - margins), subject_indices)


class MarginMethod(Method):
    """The base class of the methods that train a recognizer. A subclass's `build` calls `register_classifier`."""

    # Items need no frontal target, and the step can be captured as a CUDA graph.
    paired = False
    capturable = True

    def register_classifier(
        self, recognizer: Recognizer, centres: Tensor, norm: nn.Module, weight_decay: float = 0
    ) -> None:
        """Wrap `recognizer` in a `CosFaceClassifier` with `centres` and `norm`, and add that for training."""
        subject_count = len(self.data.subjects)
        if subject_count < 2:
            raise UserError(
                f"A recognizer needs two training subjects or more, and the set has {subject_count}. Add subjects, or "
                "hold out fewer with --validate."
            )
        self.channels_last = losses.supports_channels_last(recognizer.network)
        self.recognizer = recognizer
        self.classifier = CosFaceClassifier(recognizer, centres, self.settings, norm)
        self._compiled_classifier = self.add(_NETWORK_NAME, self.classifier, weight_decay=weight_decay)
        self._preprocessor = Preprocessor(recognizer, self.data.size, self.to_device_tensor)

    @override
    def step(self, batch: Batch) -> dict[str, Tensor]:
        images = self._preprocessor(batch["input"].float()).contiguous(memory_format=self.memory_format)
        with self.autocast():
            loss = self._compiled_classifier(images, batch["subject"])
        self.update(_NETWORK_NAME, loss)
        return {"margin": loss}


class FineTuningMethod(MarginMethod):
    """The fine-tuning of the recognizer that `--recognizer` names, or else of the protocol's first."""

    defaults = MarginSettings()
    options = ("recognizer",)

    @override
    def build(self) -> None:
        # A teacher is a model that the run learns from. Its training subjects count as seen by the trained model too.
        (recognizer,) = self.setup.load_teachers(
            "recognizer", Recognizer, self.data.protocol.recognizers[:1], is_starting_point=True
        )
        network: Any = recognizer.network
        self._architecture = self._find_architecture(recognizer)
        self._architecture_arguments = getattr(network, "arguments", {})
        if not any(parameter.requires_grad for parameter in network.parameters()):
            raise UserError(
                f"Every parameter of {recognizer.name} has requires_grad=False, so fine-tuning would change nothing. "
                "Call requires_grad_(True) on those that should learn."
            )
        self.register_classifier(recognizer, self._compute_initial_centres(recognizer), nn.Identity())
        # Batch norms keep their running statistics, which small batches of few subjects would corrupt.
        self.classifier.eval()

    def _find_architecture(self, recognizer: Recognizer) -> str:
        """Return the entry point, or the `module:callable`, that builds the network when its checkpoint is loaded."""
        architecture = getattr(recognizer.network, "architecture", None)
        if architecture is not None:
            return str(architecture)
        for source in self.setup.teacher_sources["recognizer"]:
            model_spec = resolve_model_spec(source, True)
            if is_import_path(model_spec.source):
                return model_spec.source
        raise UserError(f"Nothing could build {recognizer.name} again from a checkpoint. Give it as module:callable.")

    def _compute_initial_centres(self, recognizer: Recognizer) -> Tensor:
        """Return each subject's mean embedding. Random centres would pull the network away from what it has learned."""
        network: Any = recognizer.network
        network.to(self.engine.device).eval()
        preprocessor = Preprocessor(recognizer, self.data.size, self.to_device_tensor)
        centres = []
        for subject_index in range(len(self.data.subjects)):
            subject_items = np.flatnonzero(self.data.labels == subject_index)
            evenly_spaced_indices = np.linspace(0, len(subject_items) - 1, _IMAGES_PER_INITIAL_CENTRE).astype(int)
            items = subject_items[evenly_spaced_indices].tolist()
            # The default augmentation changes nothing, so the seeds have no effect.
            seeds = [[0]] * len(items)
            frames = self.data.load_augmented_arrays(items, seeds, Augmentation())["input"]
            inputs = to_channels_first({"input": self.to_device_tensor(frames)})["input"]
            images = preprocessor(inputs.float()).contiguous()
            with torch.no_grad():
                embeddings = call_network(recognizer, network, images, {}).flatten(1)
                centres.append(F.normalize(embeddings).mean(0))
        return torch.stack(centres)

    @override
    def export(self) -> Export:
        # The faster inference backends that the original recognizer declared are not carried over.
        return Export(replace(self.recognizer, backends=()), self._architecture, self._architecture_arguments)
