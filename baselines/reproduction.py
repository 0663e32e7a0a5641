"""The setup that `reproduce benchmark` and `reproduce table4` share: their data, recognizers and output directory.

The scale sets the size of a reproduction. `paper` trains full-size networks on the user's prepared set, the directory
of aligned faces that `prepare` writes. `london` trains small ones under the protocol `london-split`. `small` and `ci`
train small ones on synthetic subjects, which are rendered unless a prepared set is given.

A protocol selects the training and test images, and a preset is a named set of a GAN's default settings. A scene is a
subject's images that differ only in pose.

Several jobs may share an output directory, each training some of the models. A record in it makes sure that they agree.
A rank is one process of a torchrun job.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from m2fpa_bench.core import fingerprint, limits
from m2fpa_bench.core.errors import UserError, validate_choices, validate_range
from m2fpa_bench.core.files import validate_output_directory
from m2fpa_bench.core.records import DirectoryRecord
from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.models.loading.spec import resolve_model_specs
from m2fpa_bench.prepare.dataset import FrontalPairs
from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.synthetic import demo

_SCALE_NAMES = ("paper", "london", "small", "ci")
_SYNTHETIC_SCALE_NAMES = ("small", "ci")
# Seeds from here on differ from the demo's and from that of its models' training set, so all subjects are new to them.
_FIRST_SUBJECT_SEED = 2 * demo.SEED_COUNT
_LOCK_FILE_NAME = ".shared.lock"
# Columns of a prepared set's index. `crop` is the stored image's hash, `role` its use, such as `train`, and `track`
# groups the frames of one video.
_HASHED_COLUMNS = ["path", "subject", "crop", "pitch", "yaw", "scene", "role", "track"]


class SyntheticSet(NamedTuple):
    """The synthetic dataset to render. `subject_count` includes the test subjects, and `pitches` are in degrees."""

    subject_count: int
    test_subject_count: int
    scene_count: int
    pitches: list[float]


class ReproductionRecord(DirectoryRecord):
    """The JSON file with everything that the jobs of one output directory must agree on.

    Attributes:
        format: The version of this file's layout.
        scale: The scale's name.
        prepared: The absolute path of the user's prepared set, or None for synthetic subjects.
        recognizers: The SHA-256 of each recognizer's weights, by its name.
        steps: The value of `--steps`.
        batch_size: The value of `--batch-size`.
        seed: The value of `--seed`.
        data: A hash of the user's prepared set. It is None for synthetic subjects, and in a record of format 1.
    """

    format: int = 2
    scale: str
    prepared: str | None
    recognizers: dict[str, str | None]
    steps: int | None
    batch_size: int | None
    seed: int
    data: str | None = None


class ReproductionContext:
    """The validated inputs of a reproduction. Creating it checks what could otherwise fail after hours of training.

    Args:
        record_class: The kind of record that marks `output_directory`.
        output_directory: Where the reproduction is written.
        scale: The scale's name.
        prepared: The user's prepared set. The default is `prepared`, or synthetic subjects at `small` and `ci`.
        recognizers: The recognizers as `--recognizer` takes them. The default is the protocol's, or the demo's.

    Attributes:
        prepared: The user's prepared set, or None if subjects are rendered.
        protocol: The protocol's name, or None for the prepared set's default.
        preset: The GANs' preset.
        data: The training images, each paired with its frontal image. For synthetic subjects,
            `initialize_output_directory` sets it.
    """

    data: FrontalPairs

    def __init__(
        self,
        record_class: type[ReproductionRecord],
        output_directory: Path,
        scale: str,
        prepared: str | Path | None,
        recognizers: Sequence[str],
    ) -> None:
        validate_choices([scale], _SCALE_NAMES, "Unknown scale")
        validate_output_directory(output_directory, record_class.FILE)
        is_synthetic_scale = scale in _SYNTHETIC_SCALE_NAMES
        self._record_class = record_class
        self.output_directory = output_directory
        self.scale = scale
        self.prepared = prepared or (None if is_synthetic_scale else "prepared")
        self.protocol = "london-split" if scale == "london" else None
        self.preset = "paper" if scale == "paper" else "small"
        if self.prepared:
            self.data = FrontalPairs(self.prepared, protocol=self.protocol)
            # This raises a UserError if the test split cannot be scored at pitch 0.
            self.data.prepared.create_scorable_split(self.data.protocol, [0])
        if not recognizers:
            recognizers = demo.RECOGNIZERS if is_synthetic_scale else self.data.protocol.recognizers
        self.recognizers = list(recognizers)
        self._recognizer_specs = resolve_model_specs(self.recognizers)
        for recognizer_spec in self._recognizer_specs:
            load_model(recognizer_spec, Recognizer)

    def validate_has_masks(self, required_by: str) -> None:
        """Raise a UserError if the user's set lacks face-parsing masks. `required_by` names what needs them."""
        if self.prepared and not self.data.has_masks:
            raise UserError(
                f"{required_by} needs masks, and {self.prepared} was prepared with --parser none. Prepare it again "
                "with another --parser."
            )

    @contextmanager
    def lock_shared_files(self) -> Iterator[None]:
        """Hold the lock that serialises the jobs of the output directory. Only a job's main rank takes it."""
        self.output_directory.mkdir(parents=True, exist_ok=True)
        lock = (
            FileLock(self.output_directory / _LOCK_FILE_NAME) if RankInfo.from_environment().is_main else nullcontext()
        )
        with lock:
            yield

    def _compute_data_hash(self) -> str:
        """Return a hash of the protocol, and of every image's crop, subject, pose and role."""
        table = self.data.prepared.index.filter(_HASHED_COLUMNS)
        return fingerprint.hash_values(
            self.data.protocol.hash, fingerprint.hash_bytes(table.to_csv(index=False).encode())
        )

    def _write_or_verify_record(self, record: ReproductionRecord) -> None:
        """Write `record`, or raise a UserError if the directory was started with other settings or data.

        A stored record of format 1 has no hash of the data, and gets the present one.
        """
        if (self.output_directory / record.FILE).exists():
            stored_record = self._record_class.read(self.output_directory)
            # The data's hash is compared apart from the settings, for a clearer message.
            record.write_or_verify(self.output_directory, stored_record.model_copy(update={"data": record.data}))
            if stored_record.data not in (None, record.data):
                raise UserError(
                    f"{self.prepared} has other images or labels than when the {record.KIND} in "
                    f"{self.output_directory} was started, so its results would not be comparable. "
                    "Choose another --out."
                )
        record.write(self.output_directory)

    def initialize_output_directory(
        self, steps: int | None, batch_size: int | None, seed: int, synthetic_set: SyntheticSet | None
    ) -> None:
        """Write or verify the directory's record, and render `synthetic_set` if the user gave no prepared set.

        Args:
            steps: The value of `--steps`.
            batch_size: The value of `--batch-size`.
            seed: The seed of the training runs and of the synthetic subjects.
            synthetic_set: The scale's synthetic dataset, if it has one.
        """
        validate_range("The batch size", batch_size, 1, limits.MAX_TRAINING_BATCH_SIZE)
        validate_range("The seed", seed, 0, demo.SEED_COUNT - 1)
        record = self._record_class(
            data=self._compute_data_hash() if self.prepared else None,
            scale=self.scale,
            prepared=str(Path(self.prepared).resolve()) if self.prepared else None,
            recognizers={spec.name: spec.sha256 for spec in self._recognizer_specs},
            steps=steps,
            batch_size=batch_size,
            seed=seed,
        )
        with self.lock_shared_files():
            if RankInfo.from_environment().is_main:
                self._write_or_verify_record(record)
            if not self.prepared:
                assert synthetic_set is not None
                subject_seed = _FIRST_SUBJECT_SEED + seed
                self.data = FrontalPairs(
                    demo.create_small_prepared_set(self.output_directory, subject_seed, *synthetic_set)
                )
