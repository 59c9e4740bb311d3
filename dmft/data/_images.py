"""A folder of images by class as a Task."""

import os
import pathlib
import re
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from .._arrays import as_int, flag
from ..problem._tasks import Task

if TYPE_CHECKING:
    from PIL import Image

_COMPANIONS = {".txt", ".csv", ".json", ".xml", ".md", ".db", ".ini"}
_LARGEST_SIZE = 4096
_PARTS = {
    "train": "train|training",
    "test": "test|testing|holdout|heldout|eval|evaluation",
    "val": "val|valid|validation|dev",
}
_NO_LABEL = re.compile(r"images?|imgs?|unknown|unlabell?ed|.*(test|val|pred).*")


def read_images(
    folder: str | os.PathLike,
    *,
    size: int | None = None,
    gray: bool = False,
    background: str | None = None,
) -> Task:
    """Read a folder in which each subfolder is a class. Pixels are scaled to [0, 1].

    If there is a subfolder `train`, the classes are in that, and `test` and `val` beside it are the
    test and validation sets. Where `test` is missing or has no labels, as in TinyImagenet, `val` is
    the test set. Names such as `training`, `seg_test` and `valid` do as well. Any other folder of
    images beside them is an error, as is a held-out image of a class that training lacks.
    `x` is [example, row, column, colour], or without the last axis where all images are gray.

    Args:
        folder: its path. A class's images may lie at any depth.
        size: scale every image to this many pixels square. Without it they must be of one size.
        gray: whether to drop the colour.
        background: the colour that shows through transparent pixels, such as "white". By default
            it is black, and an image that would vanish against black is an error.

    Returns:
        A Task whose classes are the folders' names, sorted: by value if all are numbers.
    """
    root, size = pathlib.Path(folder).expanduser(), size and as_int(size, "size")
    gray = flag(gray, "gray")
    if size and size > _LARGEST_SIZE:
        raise ValueError(f"`size` is {size:,}, and the limit is {_LARGEST_SIZE:,}")
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {root}")
    train, *others = _parts(root)
    parts = [_listing(train)]
    for other in others:
        parts += _held_out(other, set(parts[0].values()))
    paths = [path for part in parts for path in part]
    images = [_pixels(path, size, gray, background) for path in paths]
    for path, image in zip(paths, images, strict=True):
        if image.shape[:2] != images[0].shape[:2]:
            raise ValueError(
                f"{path} is {image.shape[1]} × {image.shape[0]} pixels, and {paths[0]} is "
                f"{images[0].shape[1]} × {images[0].shape[0]}: pass `size=`"
            )
    if any(image.ndim == 3 for image in images):
        images = [image if image.ndim == 3 else np.dstack([image] * 3) for image in images]
    arrays = np.split(np.stack(images), np.cumsum([*map(len, parts)])[:-1])
    (x, labels), *held = zip(arrays, ([*part.values()] for part in parts), strict=True)
    test, validation = (*held, None, None)[:2]
    return Task(x, labels=labels, test=test, validation=validation, channel_axis=-1)


def _parts(root: pathlib.Path) -> list[pathlib.Path]:
    """The folder of training images, and then those of test and validation images, if any."""
    folders = [path for path in _visible(root) if path.is_dir()]
    roles = {path: _role(path) for path in folders}
    held = [path for path in folders if roles[path] in ("test", "val")]
    # Beside "bus" and "car", a "train" with no folders in it is a class.
    if not any(roles[path] == "train" and _subfolders(path) for path in folders):
        classes = {path.name for path in folders}
        for path in held:
            if _subfolders(path) & (classes - {path.name}) or all(roles.values()):
                raise ValueError(
                    f"{path} seems held out, and is no class: each class needs a subfolder of "
                    f"{root / 'train'}"
                )
        return [root]
    chosen = {}
    for path in folders:
        if roles[path] is not None and roles[path] not in chosen:
            chosen[roles[path]] = path
        elif _has_images(path):
            raise ValueError(
                f"{path} holds images that would not be read: {root} may have one `train`, one "
                "`test` and one `val`. Rename it or move it away."
            )
    return [chosen[role] for role in _PARTS if role in chosen]


def _role(folder: pathlib.Path) -> str | None:
    words = re.findall("[a-z]+", folder.name.lower())
    found = [
        role
        for role, names in _PARTS.items()
        if any(re.fullmatch(f"({names})(set|data|images)?", word) for word in words)
    ]
    return found[0] if len(found) == 1 else None


def _subfolders(folder: pathlib.Path) -> set[str]:
    return {path.name for path in _visible(folder) if path.is_dir()}


def _has_images(folder: pathlib.Path) -> bool:
    from PIL import Image

    return any(path.suffix.lower() in Image.registered_extensions() for path in _files(folder, ()))


def _held_out(root: pathlib.Path, classes: set[str]) -> list[dict[pathlib.Path, str]]:
    """Its listing; or nothing, with a warning, if its images have no labels to be scored by."""
    found, annotations = _listing(root, loose=True), root / "val_annotations.txt"
    if annotations.exists():  # TinyImagenet's: a file's name, its class, and a box
        rows = (line.split() for line in annotations.read_text("utf-8-sig", "replace").splitlines())
        labels = {row[0]: row[1] for row in rows if len(row) > 1}
        found = {path: labels.get(path.name, "") for path in found}
    elif (
        len(folders := {path.parent for path in found}) == 1
        and not set(found.values()) & classes
        and ((only := folders.pop()) == root or _NO_LABEL.fullmatch(only.name.lower()))
    ):
        warnings.warn(f"{root} is left out, since its images have no labels", stacklevel=3)
        return []
    for path, label in found.items():
        if label not in classes:
            raise ValueError(
                f"{path} is in no class of training: put it in a folder that is named as one of "
                "theirs, or move it away"
            )
    return [found]


def _listing(root: pathlib.Path, *, loose: bool = False) -> dict[pathlib.Path, str]:
    """Each image's class. Any other file that is no known companion will be an error."""
    found = {}
    for path in _files(root, ()):
        inside = path.relative_to(root).parts
        if path.suffix.lower() not in _COMPANIONS:
            if len(inside) == 1 and not loose:
                raise ValueError(f"{path} is in no class: each class needs a subfolder of {root}")
            found[path] = inside[0]
    if not found:
        raise ValueError(f"{root} holds no images: each class needs a subfolder of them")
    empty = [p.name for p in _visible(root) if p.is_dir() and p.name not in found.values()]
    if empty and not loose:
        warnings.warn(f"{root}: {empty} hold no images, so they are no classes", stacklevel=3)
    return found


def _visible(folder: pathlib.Path) -> list[pathlib.Path]:
    return sorted(p for p in folder.iterdir() if p.name[0] != "." and p.name != "__MACOSX")


def _files(folder: pathlib.Path, above: tuple[pathlib.Path, ...]) -> Iterator[pathlib.Path]:
    """The files at any depth, through symbolic links. `above` are the folders that led here."""
    if folder.resolve() in above:
        raise ValueError(f"{folder} is a link to a folder that holds it: remove the link")
    for path in _visible(folder):
        if path.is_dir():
            yield from _files(path, (*above, folder.resolve()))
        elif path.is_file():
            yield path
        elif path.is_symlink():
            raise ValueError(f"{path} is a link to {path.readlink()}, which is missing")


def _pixels(path: pathlib.Path, size: int | None, gray: bool, background: str | None) -> np.ndarray:
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]) as file:
            if file.format != "MPO" and getattr(file, "is_animated", False):
                warnings.warn(f"{path} has several frames, and the first is read", stacklevel=3)
            image = ImageOps.exif_transpose(file)
            deep = image.mode.startswith("I")
            if image.mode == "F":
                raise ValueError("its pixels are floats, of unknown scale")
            if deep and (np.asarray(image, np.int64) >> 16).any():
                raise ValueError("its pixels do not fit in 16 bits, so their scale is unknown")
            plain = gray or image.mode in ("1", "L", "LA")
            if image.has_transparency_data and not deep:
                image = _opaque(image.convert("RGBA"), background)
            image = image.convert("F" if deep else "L" if plain else "RGB")
            if size:
                image = image.resize((size, size), Image.Resampling.BOX)
            return np.asarray(image, np.float32) / (65535 if deep else 255)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image ({error})") from None


def _opaque(image: "Image.Image", background: str | None) -> "Image.Image":
    from PIL import Image

    flat = Image.alpha_composite(Image.new("RGBA", image.size, background or "black"), image)
    alpha, shown = np.asarray(image)[..., 3], np.asarray(flat)[..., :3]
    if background is None and alpha.min() < 255 and shown.max() < 32:
        raise ValueError('it is dark on a transparent ground: pass `background="white"`')
    return flat
