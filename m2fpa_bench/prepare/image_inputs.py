"""The inputs of the `frontalize` and `pose` commands: image files and directories that belong to no dataset."""

from collections.abc import Sequence
from pathlib import Path

from m2fpa_bench.core import weights
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.dataset.tree import FileTree
from m2fpa_bench.prepare.align import Aligner, list_alignment_weights

logger = get_logger(__name__)

# One image file or directory, or several.
ImageInputs = str | Path | Sequence[str | Path]


def to_path_list(images: ImageInputs) -> list[Path]:
    """Return `images` as a list of paths."""
    if isinstance(images, str | Path):
        return [Path(images)]
    return [Path(path) for path in images]


def find_images(images: ImageInputs, output_path: Path) -> dict[Path, str]:
    """List the image files among `images` and, recursively, inside its directories.

    Args:
        images: Files and directories.
        output_path: The command's output. Images below it are skipped, so that a second run does not read them.

    Returns:
        For each image's absolute path, its path relative to the input directory, or the name of an input file.
    """
    input_paths = to_path_list(images)
    resolved_output_path = output_path.resolve()
    relative_paths: dict[Path, str] = {}
    for input_path in input_paths:
        if not input_path.exists():
            raise UserError(f"{input_path} does not exist.")
        # A single file becomes a tree of one image.
        tree = (
            FileTree.from_directory(input_path)
            if input_path.is_dir()
            else FileTree(input_path.parent, [input_path.name], [], [])
        )
        for diagnostic in tree.report_skipped_files():
            logger.warning(f"{input_path}: {diagnostic.format_text()}")
        root = tree.root.resolve()
        for relative_path in tree.images:
            if resolved_output_path not in (root / relative_path).parents:
                relative_paths[root / relative_path] = relative_path
    if not relative_paths:
        raise UserError(f"There is no image in {format_truncated_list(input_paths)}, outside the output directory.")
    return relative_paths


def create_aligner(landmarks: str, size: int, device: str) -> Aligner:
    """Return an aligner for images that come without landmarks or face boxes. It warps a face to a standard crop.

    Args:
        landmarks: The value of `--landmarks`, `METHOD` or `METHOD=FILE`.
        size: The side of a crop, in pixels.
        device: The torch device, for the methods that use torch.
    """
    method, weights_path = weights.parse_name_and_path(landmarks)
    if method == "given":
        raise UserError(
            "--landmarks given needs a dataset that lists the landmarks. Choose a detector, such as yunet, or use "
            "`prepare`."
        )
    return Aligner(method, weights.locate_all_weights(list_alignment_weights(method, weights_path)), size, device)
