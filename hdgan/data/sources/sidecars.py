"""One caption file per image, in the image's directory or in a parallel one."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from hdgan.data.file_index import FileIndex, normalize_filename
from hdgan.data.path_names import SPLIT_ALIASES
from hdgan.data.sources.base import CaptionRow, CaptionSource, ReadContext
from hdgan.data.sources.columns import has_letters
from hdgan.data.sources.json_documents import read_json_captions
from hdgan.runtime.errors import UserError

SIDECAR_EXTENSIONS = (".txt", ".caption", ".json")
SAMPLE_FILES = 20

SidecarPair = tuple[str, str]  # A caption file and its image.


def find_images(name: str, index: FileIndex) -> list[str]:
    """Return the images that the file `name` can describe: those in its directory, or else the most similar paths."""
    directory, _, file_name = name.rpartition("/")
    if not file_name.lower().endswith(SIDECAR_EXTENSIONS):
        return []
    images = index.list_images_named(normalize_filename(file_name.rpartition(".")[0]), directory)
    if len(images) < 2:
        return images
    components = set(directory.split("/"))

    def get_similarity(image: str) -> tuple[bool, int]:
        image_directory = image.rpartition("/")[0]
        return image_directory == directory, len(components.intersection(image_directory.split("/")))

    max_similarity = max(map(get_similarity, images))
    return [image for image in images if get_similarity(image) == max_similarity]


def open_sidecars(names: list[str], context: ReadContext) -> tuple[list[CaptionSource], list[str]]:
    """Return the sidecar sources among the files `names`, and the files that are not sidecars."""
    pairs: dict[str, list[SidecarPair]] = defaultdict(list)
    remaining_names = []
    image_directories = {posixpath.dirname(image) for image in context.index.images}
    for name in names:
        directory = posixpath.dirname(name)
        images = find_images(name, context.index)
        # A caption file whose image was deleted does not describe an image of the same name in another directory.
        if images and posixpath.dirname(images[0]) != directory and directory in image_directories:
            images = []
        for image in images:
            pairs[_get_source_name(name, image)].append((name, image))
        if not images:
            remaining_names.append(name)
    sources = [
        CaptionSource(source_name, "folder", partial(_read_rows, source_pairs, context), group=source_name)
        for source_name, source_pairs in sorted(pairs.items(), key=lambda item: item[0].endswith(".json"))
        if _has_captions(source_name, source_pairs, context)
    ]
    return sources, remaining_names


def _get_source_name(name: str, image: str) -> str:
    """Return a glob such as `*.txt`, `*.*.txt` for `cat.jpg.txt`, or `text/*.txt`."""
    stem, _, extension = name.lower().rpartition(".")
    pattern = (
        f"*.*.{extension}"
        if stem.endswith("/" * ("/" in stem) + posixpath.basename(image.lower()))
        else f"*.{extension}"
    )
    components, image_components = name.split("/")[:-1], image.split("/")[:-1]
    if components == image_components:
        return pattern
    depth = next(
        (index for index, component in enumerate(components) if component not in image_components), len(components)
    )
    return "/".join([*components[: depth + 1], pattern])


def _has_captions(source_name: str, pairs: list[SidecarPair], context: ReadContext) -> bool:
    """Exclude JSON metadata without captions, and annotations such as YOLO's, which contain only numbers."""
    if source_name.endswith(".json"):
        return any(_read_captions(name, context, is_sampling=True)[0] for name, _ in pairs[:SAMPLE_FILES])
    if "/" not in source_name:
        return True
    captions = [caption for name, _ in pairs[:SAMPLE_FILES] for caption in context.index.read_captions(name)[0]]
    if captions and not any(map(has_letters, captions)):
        context.report.ignored_files.append(f"{source_name}: contains numbers, not captions")
        return False
    return True


def _read_rows(pairs: list[SidecarPair], context: ReadContext) -> Iterator[CaptionRow]:
    previous: SidecarPair = ("", "")
    for name, image in pairs:
        if name == previous[0] and posixpath.dirname(image) != posixpath.dirname(previous[1]):
            raise UserError(
                f"{context.index.root / name} could describe {previous[1]} or {image}. "
                "Give the caption directory the same subdirectories as the image directory."
            )
        previous = name, image
        captions, error = _read_captions(name, context)
        # Subdirectories that only the caption directory has are splits or classes, as in text_c10/class_00001.
        extra_names = [component for component in name.split("/")[:-1] if component not in image.split("/")][1:]
        split = next(
            (SPLIT_ALIASES[component.lower()] for component in extra_names if component.lower() in SPLIT_ALIASES), None
        )
        label = "/".join(component for component in extra_names if component.lower() not in SPLIT_ALIASES)
        yield CaptionRow(name, image, captions, label or None, split, error=error)


def _read_captions(name: str, context: ReadContext, is_sampling: bool = False) -> tuple[list[str], str | None]:
    """Return a file's captions and error message. With `is_sampling`, ambiguous JSON keys count as captions."""
    lines, error = context.index.read_captions(name)
    if error or not name.lower().endswith(".json"):
        return lines, error
    try:
        return read_json_captions("\n".join(lines), str(context.index.root / name), context), None
    except ValueError as exception:
        return [], f"{name} is not valid caption JSON ({exception})"
    except UserError:
        if is_sampling:
            return lines, None
        raise
