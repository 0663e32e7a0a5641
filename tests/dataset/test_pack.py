"""insightface's `.bin` packs, which are pickles of encoded images and same-person flags."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from m2fpa_bench.dataset.readers import read_dataset
from tests.support import run_failing_command

IMAGES = [bytes([200, number]) * 3 for number in range(20)]
FLAGS = [True, False] * 5


class CreatesFileWhenUnpickled:
    def __reduce__(self):
        return open, ("side-effect", "w")


@pytest.mark.parametrize("pickle_protocol", [2, 4, 5])
@pytest.mark.parametrize(
    ("images", "flags"),
    [
        (IMAGES, FLAGS),
        ([np.frombuffer(image, np.uint8).reshape(-1, 1) for image in IMAGES], np.array(FLAGS)),
        (list(map(bytearray, IMAGES)), list(np.array(FLAGS, int))),
    ],
    ids=["bytes", "numpy arrays", "bytearrays and numpy scalars"],
)
def test_read_dataset_accepts_pack_variants(pickle_protocol, images, flags):
    Path("pack.bin").write_bytes(pickle.dumps((images, flags), pickle_protocol))
    samples = read_dataset("pack.bin")
    assert list(samples.encoded.values()) == IMAGES
    assert samples.pairs.same.tolist() == FLAGS
    assert samples.pairs.fold.tolist() == list(range(1, 11))


def test_read_dataset_accepts_python_2_pack():
    def encode_list(opcodes):
        return pickle.EMPTY_LIST + pickle.MARK + b"".join(opcodes) + pickle.APPENDS

    images = encode_list(pickle.SHORT_BINSTRING + bytes([len(image)]) + image for image in IMAGES)
    flags = encode_list(pickle.NEWTRUE if flag else pickle.NEWFALSE for flag in FLAGS)
    Path("pack.bin").write_bytes(pickle.PROTO + b"\x02" + images + flags + pickle.TUPLE2 + pickle.STOP)
    assert list(read_dataset("pack.bin").encoded.values()) == IMAGES


def test_inspect_rejects_pack_that_would_run_code():
    Path("pack.bin").write_bytes(pickle.dumps(([CreatesFileWhenUnpickled()], [])))
    assert "asks to run" in run_failing_command("inspect", "pack.bin")
    assert not Path("side-effect").exists()


def test_inspect_rejects_pack_with_wrong_flag_count():
    Path("pack.bin").write_bytes(pickle.dumps((IMAGES, FLAGS[:-1])))
    assert "10 true or false flags" in run_failing_command("inspect", "pack.bin")
