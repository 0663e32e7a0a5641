"""The reader for a user's own images and videos in directories (`--dataset folders`).

There are two arrangements: one directory per subject (`NAME/*.jpg`), or one per role with the subjects inside
(`gallery/NAME/`, `probes/NAME/`). The gallery is the set of enrolled images, and probes are matched against it. A
directory with a name such as `strangers` or `unknown` holds strangers: subjects who are not enrolled. `TEST_ROLE` marks
an image that `resolve_test_roles` has yet to assign. A track is a group of frames that is scored as one sample.
"""

import re
from pathlib import PurePosixPath

import pandas as pd

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import create_diagnostic
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.text import normalize_name
from m2fpa_bench.core.video import is_video
from m2fpa_bench.dataset.containers import validate_no_containers
from m2fpa_bench.dataset.reader import Reader
from m2fpa_bench.dataset.roles import ROLE_BY_SYNONYM, TEST_ROLE, is_stranger_group, resolve_test_roles
from m2fpa_bench.dataset.samples import Samples
from m2fpa_bench.dataset.tree import FileTree

# For each file's relative path, its normalized directory names and file name. There are at least two components.
_ComponentsByPath = dict[str, list[str]]

_LAYOUT_HINT = "Arrange the images as NAME/*.jpg, or as gallery/NAME/ beside probes/NAME/; or list them in a CSV."
# The ending of a name such as `ann_2`, `ann copy` or `ann (2)`.
_COPY_SUFFIX = re.compile(r"(?i)([ _-]+(\d+|copy)| ?\(\d+\))$")


def _split_paths(paths: list[str]) -> _ComponentsByPath:
    """Split `paths` into components, without the common parent directories that unpacking an archive leaves.

    A file that is then in no directory is omitted.
    """
    components_by_path = {path: list(map(normalize_name, path.split("/"))) for path in paths}
    while _has_common_parent(components_by_path):
        components_by_path = {path: components[1:] for path, components in components_by_path.items()}
    return {path: components for path, components in components_by_path.items() if len(components) > 1}


def _has_common_parent(components_by_path: dict[str, list[str]]) -> bool:
    """Return whether all files are under one directory that has subdirectories."""
    top_names = {components[0] for components in components_by_path.values()}
    return len(top_names) == 1 and any(len(components) > 2 for components in components_by_path.values())


def _get_subject(components: list[str]) -> str:
    """Return the first of `components`, or the first two for a path such as `strangers/NAME/1.jpg`."""
    if len(components) > 2 and is_stranger_group(components[0]):
        return "/".join(components[:2])
    return components[0]


def _get_directory_role(components: list[str]) -> str | None:
    return ROLE_BY_SYNONYM.get(components[0].lower())


def _is_under_role_directory(components: list[str]) -> bool:
    """Return whether a path is `ROLE/NAME/...` or `gallery/NAME.jpg`. In `Val/1.jpg`, Val is a subject."""
    role = _get_directory_role(components)
    return role == "gallery" or (role is not None and len(components) > 2)


def _get_name_under_role(components: list[str]) -> str:
    """Return NAME from `ROLE/NAME/...` or `ROLE/NAME.jpg`."""
    return components[1] if len(components) > 2 else PurePosixPath(components[1]).stem


def _read_role_directories(tree: FileTree, components_by_path: _ComponentsByPath) -> pd.DataFrame:
    """Return the path, subject and role of each file. A probe whose subject cannot be enrolled becomes a stranger.

    A subject can be enrolled if it has an image under a gallery or test directory.
    """
    gallery_subjects = {
        _get_name_under_role(components)
        for components in components_by_path.values()
        if _get_directory_role(components) == "gallery"
    }
    rows = []
    for path, components in components_by_path.items():
        if _is_under_role_directory(components):
            name = _get_name_under_role(components)
            # An enrolled subject may have a name such as Guest, and is still one person.
            subject = name if name in gallery_subjects else _get_subject([name, *components[2:]])
            rows.append((path, subject, _get_directory_role(components)))
        elif is_stranger_group(components[0]):
            rows.append((path, _get_subject(components), "stranger"))
    table = pd.DataFrame(rows, columns=["path", "subject", "role"])

    can_be_probe = table.role.isin(["probe", TEST_ROLE])
    can_be_gallery = table.role.isin(["gallery", TEST_ROLE])
    if not can_be_probe.any() or not can_be_gallery.any():
        raise UserError(
            f"{tree.root} has a directory named after a role, but not both a gallery and probes. {_LAYOUT_HINT}"
        )
    enrolled_subjects = set(table.subject[can_be_gallery])
    table.loc[(table.role == "probe") & ~table.subject.isin(enrolled_subjects), "role"] = "stranger"
    _validate_no_numbered_gallery_names(table, enrolled_subjects, components_by_path)
    return table


def _validate_no_numbered_gallery_names(
    table: pd.DataFrame, enrolled_subjects: set[str], components_by_path: _ComponentsByPath
) -> None:
    """Raise a UserError for a file such as `gallery/ann (2).jpg` that has no probes, if `ann` is enrolled too."""
    gallery_only_rows = table[~table.subject.isin(table.subject[table.role != "gallery"])]
    for path, subject in zip(gallery_only_rows.path, gallery_only_rows.subject, strict=True):
        base_name = _COPY_SUFFIX.sub("", subject)
        if len(components_by_path[path]) == 2 and base_name != subject and base_name in enrolled_subjects:
            raise UserError(
                f"{path} may be a second photograph of {base_name}, or another person. "
                "Give each person a directory in the gallery, with all of their photographs in it."
            )


def _validate_no_ambiguous_directories(subject_paths: list[list[str]]) -> None:
    """Raise a UserError for a directory with only subdirectories, which could be albums or different subjects."""
    directories_with_files = {components[0] for components in subject_paths if len(components) == 2}
    subdirectories_by_directory: dict[str, set[str]] = {}
    for directory, subdirectory, *_ in subject_paths:
        if directory not in directories_with_files:
            subdirectories_by_directory.setdefault(directory, set()).add(subdirectory)
    for directory, subdirectories in subdirectories_by_directory.items():
        if len(subdirectories) > 1:
            raise UserError(
                f"{directory} holds only directories ({format_truncated_list(sorted(subdirectories))}), so it may be "
                "one person or several. If they are people, move them up beside the others. "
                f"If {directory} is one, put a photograph directly in that directory, or add --tracks."
            )


def _validate_subject_case(subjects: pd.Series) -> None:
    names = subjects.drop_duplicates()
    has_case_variant = names.str.casefold().duplicated(keep=False)
    if has_case_variant.any():
        raise UserError(
            f"The directories {format_truncated_list(map(repr, names[has_case_variant]))} differ only in letter case. "
            "Spell one person one way, and give different people different names."
        )


def _get_track_name(path: str, components: list[str], subject: str, has_track_directories: bool) -> str:
    """Return a video's path, the directory of a still image that is a frame of a track, or else ""."""
    if is_video(path):
        return path
    subject_components = subject.split("/")
    subject_depth = len(subject_components)
    if components[0] != subject_components[0]:  # The first component is a role's directory.
        subject_depth += 1
    is_in_subdirectory = len(components) > subject_depth + 1
    return path.rpartition("/")[0] if has_track_directories and is_in_subdirectory else ""


def read_image_directories(tree: FileTree, list_tree: FileTree, has_track_directories: bool = False) -> Samples:
    """Index the images and videos in `tree`.

    Args:
        tree: The user's files.
        list_tree: Unused, since this layout has no list files.
        has_track_directories: Whether each subdirectory of a subject's directory is one track.
    """
    media_paths = [*tree.images, *tree.videos]
    components_by_path = _split_paths(media_paths)
    non_stranger_paths = [
        components for components in components_by_path.values() if not is_stranger_group(components[0])
    ]
    has_files_in_top_directories = any(len(components) == 2 for components in components_by_path.values())
    if any(map(_is_under_role_directory, non_stranger_paths)):
        table = _read_role_directories(tree, components_by_path)
        layout_description = "a folder a role, with a folder a person in it"
    elif components_by_path and (has_track_directories or has_files_in_top_directories):
        if not has_track_directories:
            _validate_no_ambiguous_directories(non_stranger_paths)
        subjects = list(map(_get_subject, components_by_path.values()))
        table = pd.DataFrame({"path": list(components_by_path), "subject": subjects, "role": TEST_ROLE})
        layout_description = "a folder a person"
    else:
        validate_no_containers(tree.root, tree.other_files)
        raise UserError(
            f"The names in {tree.root} ({format_truncated_list(media_paths, 2)}) do not say who is who. {_LAYOUT_HINT}"
        )
    table["track"] = [
        _get_track_name(path, components_by_path[path], subject, has_track_directories)
        for path, subject in zip(table.path, table.subject, strict=True)
    ]
    _validate_subject_case(table.subject)
    notes = [create_diagnostic(Code.FALLBACK_LAYOUT, layout=layout_description), *tree.report_unread_files(table.path)]
    # "own" is the layout name of a user's CSV. The result has it too, since later commands treat both alike.
    return resolve_test_roles(Samples(layout="own", dataset="own", root=tree.root, table=table, diagnostics=notes))


READER = Reader(read_image_directories, is_user_data=True)
