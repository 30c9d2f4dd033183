"""The images below a directory, and the class that its layout gives each."""

import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from conceptfilter.errors import InputError
from conceptfilter.images.labels import is_unsorted_label
from conceptfilter.names import is_image_name
from conceptfilter.runtime import log

EXPORT_MARKER = ".gcd-export"

_SYSTEM_DIRECTORY = re.compile(
    r"""\..* | RECYCLE[RD] | FOUND\.\d{3}
    | (?i: __MACOSX | \$RECYCLE\.BIN | System\ Volume\ Information | Network\ Trash\ Folder | Temporary\ Items
        | lost\+found | [#@~](recycle|snapshots?) | @(eaDir|tmp|share(snap|bin)|Recently-Snapshot|Transcode|Syno\w+)
        | @?_*thumb(s|nails) | @__\w+ | .*\.(lrdata|photoslibrary) )""",
    re.VERBOSE,
)
_EXPORTED_CLUSTER = re.compile(r"\d{3,}( .*)?")
_SPLIT = re.compile(r"(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval(uation)?)([-_ ]?(set|data|images|\d+))?", re.I)
_LABELLED = re.compile(r"(labell?ed|known|sorted|classified|classes)([-_ ](data|images|photos))?", re.I)
_CONTAINER = re.compile(r"images?|imgs?|photos|pictures|data(set)?|raw", re.I)
_PREFIXED_SPLIT = re.compile(r".+[-_ ](train|test|val|valid|pred)", re.I)
_UNLABELLED = re.compile(
    r"(?i:[\W\d_]*(un(labell?ed|known|sorted|classified)|to[-_ ]?(sort|label|do)|inbox)"
    r"([-_ ](data|images|photos))?[\W\d_]*|DCIM|Camera Roll)"
    r"|[1-9]\d\d(?=.*[A-Z])[A-Z\d_]{5}"  # a camera's directory, such as 100CANON
)
_YEAR = r"(19|20)\d\d"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|tember|ober|ember)?"
_DATE = re.compile(
    rf"({_YEAR}([-_.](0?[1-9]|1[0-2])|(0[1-9]|1[0-2])[0-3]\d|[-_. ]{_MONTH}\b)"
    rf"|([0-3]?\d[-_.][0-3]?\d[-_.]|{_MONTH}[-_. ]){_YEAR})(\D.*)?",
    re.I,
)

type Parts = tuple[str, ...]


class AmbiguousLayoutError(InputError):
    """The directory's images are known, but their classes are not."""


def list_image_files(root: Path, reports_other_files: bool = True) -> list[Path]:
    paths, ignored = [], Counter[str]()
    for path in sorted(_walk_files(root)):
        if is_image_name(path.name):
            paths.append(path)
        else:
            ignored[path.suffix.lower() or "no extension"] += 1
    if ignored and reports_other_files:
        suffixes = ", ".join(suffix for suffix, _ in ignored.most_common(5))
        log.info(f"Ignored {ignored.total():,} files in {root} that are not of a supported image type ({suffixes}).")
    return paths


def read_directory_labels(root: Path, paths: Sequence[Path]) -> list[str]:
    """Return the name of each image's class directory, or "" if it has none."""
    directories = [path.parts[len(root.parts) : -1] for path in paths]
    labels = _label_directories(root, set(directories), is_declared=False)
    return [labels[parts] for parts in directories]


def _label_directories(root: Path, directories: set[Parts], is_declared: bool) -> dict[Parts, str]:
    """Label `directories`, which contain images and are relative to `root`. `is_declared`: below "labelled"."""
    children: dict[str, set[Parts]] = defaultdict(set)
    for parts in directories - {()}:
        children[parts[0]].add(parts[1:])
    unlabelled = {name for name in children if is_unsorted_label(name) or _UNLABELLED.fullmatch(name)}
    wrappers: set[str] = set()
    if not is_declared:
        unlabelled |= _find_date_directories(root, children)
        wrappers = _find_wrappers(root, {name: children[name] for name in children.keys() - unlabelled})
    labels: dict[Parts, str] = {(): ""}
    for name, subpaths in children.items():
        inner = _label_directories(root / name, subpaths, bool(_LABELLED.fullmatch(name))) if name in wrappers else None
        labels |= {(name, *parts): inner[parts] if inner else "" if name in unlabelled else name for parts in subpaths}
    return labels


def _find_wrappers(root: Path, children: dict[str, set[Parts]]) -> set[str]:
    """Return the children that hold class directories or a split, and are not classes themselves."""
    has_subdirectories = {name for name, subpaths in children.items() if subpaths != {()}}
    wrappers = {name for name in children if _SPLIT.fullmatch(name) or _LABELLED.fullmatch(name)}
    prefixed = {name: match[1].lower() for name in children if (match := _PREFIXED_SPLIT.fullmatch(name))}
    if len(set(prefixed.values())) > 1:  # alone, such a name may be a class: "freight train"
        wrappers |= prefixed.keys()
    containers = set(filter(_CONTAINER.fullmatch, children))
    if not (classes := children.keys() - wrappers - containers):
        return set(children)
    wrappers |= containers & has_subdirectories
    # Beside other classes, "train" may be the vehicle and "valid" a verdict.
    if ambiguous_names := sorted(
        name for name in wrappers if name in has_subdirectories or name.lower() not in ("train", "valid")
    ):
        _raise_ambiguous(
            root / ambiguous_names[0], f"a split or a group of classes, but {min(classes)!r} beside it like a class"
        )
    if len(children) == 1:
        ((name, subpaths),) = children.items()
        if () not in subpaths and len(subpaths) > 1:
            _raise_ambiguous(root / name, "the only class, or like the parent of the class directories")
    return set()


def _find_date_directories(root: Path, children: dict[str, set[Parts]]) -> set[str]:
    """Return the children that group images by date, and so are no classes."""
    are_numbers_dates = all(re.fullmatch(_YEAR, name) or _DATE.fullmatch(name) for name in children if name.isdecimal())
    dates = set()
    for name, subpaths in children.items():
        is_year = are_numbers_dates and re.fullmatch(_YEAR, name)
        if is_year or (_DATE.fullmatch(name) and (are_numbers_dates or not name.isdecimal())):
            subdirectories = {parts[0] for parts in subpaths if parts}
            has_only_dates = all(child.isdecimal() or _DATE.fullmatch(child) for child in subdirectories)
            if not has_only_dates or (is_year and not subdirectories):
                _raise_ambiguous(root / name, "a date, but it or its subdirectories may be classes")
            dates.add(name)
    return dates


def _raise_ambiguous(directory: Path, description: str) -> NoReturn:
    raise AmbiguousLayoutError(
        f"{directory} looks like {description}; put the class directories in a directory 'labelled' and the other "
        "images in 'unlabelled', or give a CSV manifest"
    )


def _walk_files(root: Path) -> Iterator[Path]:
    """Visit each directory once, and linked ones last, so that a directory is listed at its real location."""
    pending, visited = deque([root]), set()
    while pending:
        directory = pending.popleft()
        if (real_path := directory.resolve()) in visited:
            continue
        visited.add(real_path)
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            if directory == root:
                raise
            log.warning(f"Skipped the directory {directory}: {error.strerror}")
            continue
        if directory != root and _is_export(directory, entries):
            log.warning(f"Ignored {directory}, which --export created.")
            continue
        for entry in entries:
            if entry.is_file(follow_symlinks=False) or not os.path.isdir(entry):  # the first needs no system call
                if not entry.name.startswith("."):
                    yield Path(entry)
            elif _SYSTEM_DIRECTORY.fullmatch(entry.name):
                continue
            elif not entry.is_symlink():
                pending.appendleft(Path(entry))
            elif not root.resolve().is_relative_to(Path(entry).resolve()):
                pending.append(Path(entry))


def _is_export(directory: Path, entries: Sequence[os.DirEntry[str]]) -> bool:
    """An export has a marker file. One that has lost it still consists of numbered directories of links."""
    if any(entry.name == EXPORT_MARKER for entry in entries):
        return True
    if _SPLIT.fullmatch(directory.name) or directory.name.lower().startswith("label"):
        return False
    clusters = [entry for entry in entries if not entry.name.startswith(".")]
    is_numbered = bool(clusters) and all(
        entry.is_dir() and _EXPORTED_CLUSTER.fullmatch(entry.name) for entry in clusters
    )
    links = (path for entry in clusters for path in Path(entry).glob("[!.]*"))
    return is_numbered and any(" " in entry.name for entry in clusters) and all(path.is_symlink() for path in links)
