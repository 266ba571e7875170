"""Reads the classes in the class files and annotation files of this field's tools. See docs/reference/classes.md."""

import csv
import io
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from la_neuron.core.errors import LaNeuronWarning, PromptError
from la_neuron.core.queries.labels import (
    ALONE_ON_A_LINE,
    ID_KEYS,
    NAME_KEYS,
    PHRASE_KEYS,
    Category,
    Entry,
    categories_of,
    entries_in_text,
    entries_of,
)
from la_neuron.core.storage.text import WRAPPING, decode_text

MAX_TEXT_MIB = 4
MAX_ANNOTATION_MIB = 2048  # LVIS's training file has 1,100
TITLE_ROWS = 10
DENSE_IDS = 0.8  # of the numbers from the lowest id to the highest. COCO uses 80 of 90
DISTINCT_NAMES = 0.9  # beside ids. "10 mph, 20 mph" has fewer, so its numbers are part of the names

LIST_KEYS = ("id2label", "names", "labels", "classes", "categories", "detection_categories", "label")
NAME_COLUMNS = (*NAME_KEYS, "names", "labels", "classes", "categories")
NUMBER_COLUMNS = (*ID_KEYS, "value", "number", "no", "no.", "nr", "#", "")  # pandas leaves its index unheaded
BOX_COLUMNS = ("xmin", "x1", "bbox", "bboxx", "filename", "image", "imageid", "imagepath")
COLOUR_COLUMNS = ("color", "colour", "r")
# A person may mean these when typing them. In a class file they stand for what was not labelled.
UNLABELLED = re.compile(r"background|bg|void|unlabell?ed|ignored?( regions)?|dont_?care|dummy|none|null|reserved", re.I)

_WORDNET_OR_FREEBASE = r"(?:n\d{8}|/[mg]/\w+)"
_RGB = r"\d{1,3}(?:[ ,\t]+\d{1,3}){2}"
_COLOUR = rf"(?:[(\[]?{_RGB}[)\]]?|#[0-9a-fA-F]{{6}})"
_BESIDE_A_NAME = (  # each is taken off only if every line has it
    rf"^{_WORDNET_OR_FREEBASE}[\s,:]+",
    rf"^{_COLOUR}[\s,;]+",
    rf"[\s,;:]+{_COLOUR}(?::[^:]*:[^:]*)?$",  # CVAT's labelmap.txt adds parts and actions
    r"::[^:]*:[^:]*$",  # and may leave out the colour
    r"^[-*\u2022] ",
)
_ID_FIRST = re.compile(r"(?P<id>[0-9]{1,10})(?P<gap>\s*[:,;)]\s*|\.?\s+)(?P<name>[^=\s].*)")
_ID_LAST = re.compile(r"(?P<name>.*?\S)(?P<gap>\s?[:,;]\s*|\s+)(?P<id>[0-9]{1,10})")
_NOT_CLASSES = {
    r"(?:^|[\s,])(?:-?[\d.]+[\s,]+){3}-?[\d.]+(?:$|[\s,])": "its lines are boxes. Give the file that names the classes",
    r"\.(?i:jpe?g|png|bmp|tiff?|webp)$": "its lines are images. Give the file that names the classes",
    r"^(classes|train|valid|names|backup|eval|results)\s*=": "it is Darknet's data file. Give its file of names",
}
_NO_LIST = "it holds no list of labels, and no mapping from class to phrase. Give the tool's file of classes"


def read_class_file(path: Path) -> tuple[Category, ...]:
    notes: list[str] = []
    with _reading(path):
        entries = _with_own_synonyms(_with_usable_ids(_entries(path.expanduser(), notes), notes), notes)
        unlabelled = [each for each in entries if not each.phrases and UNLABELLED.fullmatch(str(each.name))]
        categories = categories_of(replace(each, is_real=False) if each in unlabelled else each for each in entries)
    if unlabelled:
        notes.append(
            f"{unlabelled[0].name!r} keeps its id but is not asked for, as that name usually marks what is unlabelled. "
            "To find it, give it a phrase"
        )
    asked = {each.name: each.id for each in categories if each.phrases}
    if repeat := next((each for each in categories if not each.phrases and each.name in asked), None):
        notes.append(f"{repeat.name!r} has the ids {asked[repeat.name]} and {repeat.id}. Its boxes get the first")
    for note in notes:
        warnings.warn(f"in {path}, {note}", LaNeuronWarning, stacklevel=2)
    return categories


def class_names(path: Path) -> tuple[dict[int, str], list[str]]:
    """The names by id, for reading annotations, and what the user should be told about the file."""
    notes: list[str] = []
    with _reading(path):
        categories = categories_of(_with_usable_ids(_entries(path, notes), []))
    names = {at if each.id is None else each.id: each.name for at, each in enumerate(categories)}
    return names, [f"in {path}, {note}" for note in notes]


def read_yaml(path: Path) -> Any:
    with _reading(path):
        return _yaml(_text(path, MAX_TEXT_MIB))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, csv.Error) as cause:
        raise PromptError(f"cannot read the labels in {path}: {getattr(cause, 'strerror', cause)}") from None


def _with_usable_ids(entries: list[Entry], notes: list[str]) -> list[Entry]:
    if all(isinstance(each.id, str) and any(map(str.isalpha, each.id)) for each in entries):  # a database's keys
        return [replace(each, id=None) for each in entries]
    if ignored := [each for each in entries if str(each.id) == "-1"]:
        notes.append(f"{ignored[0].name!r} has the id -1, so it is not asked for")
    return [each for each in entries if each not in ignored]


def _with_own_synonyms(entries: list[Entry], notes: list[str]) -> list[Entry]:
    """In lists of synonyms, such as YOLO-World's, one word may stand in two classes. The model can answer it once."""
    owners: dict[str, int] = {}
    for at, each in enumerate(entries):
        owners.setdefault(str(each.name), at)
    kept, shared = list(entries), None
    for at, each in enumerate(entries):
        if len(each.phrases) > 1 and each.name == each.phrases[0]:
            own = tuple(phrase for phrase in each.phrases if owners.setdefault(str(phrase), at) == at)
            shared = shared or next((phrase for phrase in each.phrases if phrase not in own), None)
            kept[at] = replace(each, name=own[0], phrases=own) if own else replace(each, phrases=())
    if shared:
        notes.append(f"phrases such as {shared!r:.60} stand in several classes. Each is asked for one of them only")
    return kept


def _entries(path: Path, notes: list[str]) -> list[Entry]:
    suffix = path.suffix.lower()
    if suffix == ".xml":
        return _xml(path)
    if suffix == ".json":
        return _document(_json(_text(path, MAX_ANNOTATION_MIB)), notes)
    text = _text(path, MAX_TEXT_MIB)
    if suffix in (".yaml", ".yml") or re.fullmatch(r"(?s)\s*(\{.*\}|\[\s*['\"].*\])\s*", text):  # or Python's spelling
        return _document(_yaml(text), notes)
    if re.search(r"^\s*item\s*:?\s*\{", text, re.MULTILINE):
        return _label_map(text)
    entries = _table(text, notes) if suffix in (".csv", ".tsv") else _headed_table(text) or _list(text, notes)
    if len(entries) > 1 and entries[0].id is None and re.search(r"^[^#\s].*\n\s*\n\s*[^#\s]", text, re.MULTILINE):
        notes.append("empty lines take no id. To reserve a class id, write 'unused' on its line")
    return entries


def _text(path: Path, limit_mib: int) -> str:
    size = path.stat().st_size or MAX_TEXT_MIB * 2**20  # a pipe has none
    if size > limit_mib * 2**20:
        raise ValueError(f"it is over {limit_mib:,} MiB. Give a file with the classes alone")
    with path.open("rb") as file:
        return WRAPPING.sub("", decode_text(file.read(size)))


def _list(text: str, notes: list[str]) -> list[Entry]:
    """One class a line, commas and all. A single line is read as a string is."""
    lines = [line.strip() for line in text.split("\n")]
    # labelme numbers its classes from the line after __ignore__.
    lines = [line.rstrip(",;\t ") for line in lines if line not in ("", "__ignore__") and not re.match(r"#\s|#$", line)]
    if lines and len(words := set(map(_key, lines[0].split()))) == 2 and words & {*ID_KEYS} and words & {*NAME_KEYS}:
        del lines[0]
    for pattern, problem in _NOT_CLASSES.items():
        if lines and all(re.search(pattern, line[:500]) for line in lines):
            raise ValueError(problem)
    for pattern in _BESIDE_A_NAME:
        if all(re.search(pattern, line[:500]) for line in lines):
            lines = [re.sub(pattern, "", line) for line in lines]
    if len(lines) == 1 and not re.fullmatch(r"\d+\s*[:\t][^,;]+", lines[0]):
        return entries_in_text(lines[0])
    pairs = _numbered(lines, notes) or [(None, line) for line in lines]
    return [replace(entry, id=id_) for id_, name in pairs for entry in entries_in_text(name, ALONE_ON_A_LINE)]


def _numbered(lines: list[str], notes: list[str]) -> list[tuple[int | None, str]]:
    """The ids and names, if every line starts or ends with an id. After a mere space it may be part of a name."""
    for pattern in (_ID_FIRST, _ID_LAST):
        parts = [found for line in lines if (found := pattern.fullmatch(line[:500]))]
        if not parts or len(parts) < len(lines):
            if parts and len(parts) == len(lines) - 1 > 1 and all(each["gap"] != " " for each in parts):
                odd = next(line for line in lines if not pattern.fullmatch(line[:500]))
                raise ValueError(f"every line has an id but {odd!r:.60}. Give it one, or start it with '# '")
            continue
        ids, names = [int(each["id"]) for each in parts], [each["name"] for each in parts]
        if all(name.isdecimal() for name in names):
            continue
        if any(each["gap"] != " " for each in parts):
            return list(zip(ids, names, strict=True))
        if len(set(ids)) == len(ids) and len(set(names)) >= DISTINCT_NAMES * len(names):
            is_dense = len(ids) >= DENSE_IDS * (max(ids) - min(ids) + 1)
            if min(ids) <= 1 and not is_dense and pattern is _ID_FIRST:
                notes.append(
                    f"the number in {lines[-1]!r:.60} is read as an id. If it is a part of the name, quote the line"
                )
            if min(ids) <= 1 and (is_dense or pattern is _ID_FIRST or min(ids) == 0):
                return list(zip(ids, names, strict=True))
            if pattern is _ID_FIRST:
                raise ValueError(
                    f"the number in {lines[0]!r:.60} may be an id or a part of the name. "
                    "Put a colon after each id, or each name in double quotes"
                )
    return []


def _label_map(text: str) -> list[Entry]:
    """TensorFlow's .pbtxt. An item's keypoints have ids and names of their own, which are passed over."""
    items: list[dict[str, str]] = []
    depth = 0
    for brace, key, value in re.findall(r"""#.*|([{}])|(\w+)\s*:\s*("[^"\n]*"|'[^'\n]*'|-?\d+)""", text):
        depth += {"{": 1, "}": -1}.get(brace, 0)
        if brace == "{" and depth == 1:
            items.append({})
        elif key and depth == 1 and items:
            items[-1][key] = value[1:-1] if value[0] in "\"'" else value
    return list(entries_of(items))


def _table(text: str, notes: list[str]) -> list[Entry]:
    """Without a header, its rows may hold no more than the lines of a list do: a name, an id, a colour."""
    text = re.sub(r"\Asep=.\n", "", text)
    if entries := _headed_table(text, single_column=True):
        return entries
    rows = max((_rows(text, delimiter) for delimiter in ",;\t|"), key=lambda rows: min(map(len, rows), default=0))
    rows = [[cell for cell in row if cell] for row in rows]
    if (
        rows
        and list(map(_key, rows[0])) != ["title"]
        and {_key(cell) for cell in rows[0]} <= {*ID_KEYS, *PHRASE_KEYS, *NAME_COLUMNS, *COLOUR_COLUMNS}
    ):
        if len(rows) > 1:
            raise ValueError("it has no column of names. Give the column of class names the header 'name'")
        return []
    if len(rows) == 1 or all(len(row) == 1 for row in rows):
        return [Entry(cell) for row in rows for cell in row]
    if all(sum(not re.fullmatch(rf"\d+|{_COLOUR}|{_WORDNET_OR_FREEBASE}", cell) for cell in row) <= 1 for row in rows):
        entries = _list("\n".join("\t".join(row) for row in rows), notes)
        if not any("\t" in str(each.name) for each in entries):
            return entries
    raise ValueError("it has several columns. Add a header row: 'name', and if it has them 'id' and 'phrase'")


def _headed_table(text: str, single_column: bool = False) -> list[Entry]:
    tables = [_rows(text, delimiter) for delimiter in (",;\t|" if single_column else "\t")]
    for rows in sorted(tables, key=lambda rows: -max(map(len, rows), default=0)):
        # The widest first, as a title above the header may say "Classes" too.
        for at, row in sorted(enumerate(rows[: TITLE_ROWS + 1]), key=lambda each: -sum(map(bool, each[1]))):
            header = [_key(cell) for cell in row]
            is_table = single_column or (len(row) > 1 and not any(map(str.isdecimal, row)))
            if is_table and header != ["title"] and set(header) & set(NAME_COLUMNS) and _is_header(at, rows):
                return _records(header, [each for each in rows[at + 1 :] if each != row])
    return []


def _rows(text: str, delimiter: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return [cells for row in rows if any(cells := [cell.strip() for cell in row]) and not cells[0].startswith("# ")]


def _key(cell: str) -> str:
    return re.sub(r"[\s_-]", "", cell).casefold()


def _is_header(at: int, rows: list[list[str]]) -> bool:
    """Only titles stand above a header: "label" further down a list is a label, and so it is in a lone row of them."""
    widths = [sum(map(bool, row)) for row in rows[: at + 1]]
    is_over_rows = len(rows) > at + 1 and not any(map(str.isdecimal, rows[at]))
    return is_over_rows and all(width < widths[-1] for width in widths[:-1])


def _records(header: list[str], rows: list[list[str]]) -> list[Entry]:
    def columns(keys: Iterable[str]) -> list[list[str]]:
        places = [header.index(key) for key in keys if key in header]
        return [[row[at] if at < len(row) else "" for row in rows] for at in places]

    def is_code(column: list[str]) -> bool:
        return all(re.fullmatch(rf"[\d.]*|{_WORDNET_OR_FREEBASE}", cell) for cell in column)

    names, *others = sorted(columns(NAME_COLUMNS), key=is_code)
    has_boxes = bool(set(header) & set(BOX_COLUMNS))  # then a row is a box, and `id` numbers the rows
    if is_code(names) and (has_boxes or not all(map(str.isdecimal, names))):
        raise ValueError("it gives its classes as codes, with no names. Give the file that names them")
    numbers = columns(key for key in NUMBER_COLUMNS if "id" in key[2:] or not has_boxes) + others
    ids = next((each for each in numbers if 2 * sum(cell[:1].isdecimal() for cell in each) > len(each)), None)
    phrases = [*columns(PHRASE_KEYS), [""] * len(rows)][0]
    entries = [
        Entry(name, (phrase,) if phrase else (), ids[at] if ids else None)
        for at, (name, phrase) in enumerate(zip(names, phrases, strict=True))
        if name or ids
    ]
    return list(dict.fromkeys(each for each in entries if each.name)) if has_boxes else entries


def _record(pairs: list[tuple[Any, Any]]) -> dict[Any, Any] | None:
    """Annotations are let go as they are parsed, or a large file would take ten times its size in memory."""
    record = dict(pairs)
    if "image_id" in record:
        return None
    if len(record) < len(pairs) and (lost := [key for key, value in pairs if record[key] != value]):
        raise ValueError(f"it has the key {lost[0]!r:.60} twice. Change one")
    return record


def _json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_record)
    except json.JSONDecodeError as cause:
        raise ValueError(f"it is not valid JSON ({cause})") from None


def _yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.BaseLoader):  # it builds only text, so a class named "no" stays one
        size = 0  # in characters, with every alias written out

        def compose_node(self, parent: Any, index: Any) -> Any:
            before = self.size
            node: Any = super().compose_node(parent, index)
            if not hasattr(node, "size"):
                node.size = self.size - before + len(node.value) + 1
            self.size = before + node.size
            if self.size > 2 * MAX_TEXT_MIB * 2**20:
                raise ValueError(f"its aliases stand for over {MAX_TEXT_MIB} MiB. Write the values out")
            return node

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            mapping = super().construct_mapping(node, deep)
            return mapping if len(mapping) == len(node.value) else _record(self.construct_pairs(node))

    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as cause:
        raise ValueError(f"it is not valid YAML ({' '.join(str(cause).split())[:200]})") from None


def _document(data: Any, notes: list[str]) -> list[Entry]:
    """The classes alone, or under a well-known key of a data set's description, a model's config or annotations."""
    while isinstance(data, dict) and (keys := [key for key in LIST_KEYS if isinstance(data.get(key), list | dict)]):
        if keys == ["label"] and len(data) > 1 and all(map(_is_text, data.values())):  # a class of that name
            break
        if keys[0] == "names" and str(data.get("nc", len(data["names"]))) != str(len(data["names"])):
            notes.append(f"the class file says nc: {data['nc']!s:.20}, but has {len(data['names'])} names")
        data = data[keys[0]]
    if isinstance(data, dict):
        return list(entries_of(_mapping(data)))
    if isinstance(data, list) and all(isinstance(each, str | list) or _is_class(each) for each in data):
        return _sequence(data)
    raise ValueError(_NO_LIST)


def _is_class(item: object) -> bool:
    return isinstance(item, dict) and any(_key(key) in NAME_KEYS for key in item)


def _sequence(items: list[Any]) -> list[Entry]:
    entries = list(entries_of(items))
    records = [each for each in items if isinstance(each, dict)]
    if any(each.keys() & {"bbox", "points", "image", "annotations", "data"} for each in records):
        raise ValueError(_NO_LIST)
    # CVAT's and Supervisely's ids are those of a database, and their own exports count from the top.
    if any("shape" in each or each.keys() >= {"attributes", "color"} for each in records):
        return [replace(each, id=None) for each in entries]
    # Roboflow lists its project as a category, which is the parent of the others and has no boxes.
    parents = [each.get("supercategory") for each in records]
    if parents[:1] == ["none"] and entries[0].name in parents[1:]:
        entries[0] = replace(entries[0], is_real=False)
    return entries


def _mapping(data: dict[str, Any]) -> object:
    """As Python would hold it: a file's keys are text, and so are YAML's numbers here."""
    if all(key.isdecimal() for key in data):
        return {int(key): _without_codes(value) for key, value in data.items()}
    if all(re.fullmatch(_WORDNET_OR_FREEBASE, key) for key in data):
        return list(data.values())
    if all(str(value).isdecimal() for value in data.values()):
        return {name: int(value) for name, value in data.items()}
    if all(re.fullmatch(_COLOUR, str(value).replace("'", "")) for value in data.values()):
        return list(data)
    is_config = data.keys() & {"nc", "names", "model_type"} or data.keys() >= {"train", "val"}
    if is_config or not all(value is None or _is_text(value) for value in data.values()):
        raise ValueError(_NO_LIST)
    return data


def _without_codes(value: Any) -> Any:
    is_coded = isinstance(value, list) and len(value) > 1 and re.fullmatch(_WORDNET_OR_FREEBASE, str(value[0]))
    return value[1:] if is_coded else value


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(each, str) for each in value))


def _xml(path: Path) -> list[Entry]:
    """CVAT's annotations, which list their labels first, or Label Studio's configuration."""
    names = []
    try:
        with path.open("rb") as file:
            for _, element in ElementTree.iterparse(file):
                if element.tag == "labels":
                    return [Entry(each.findtext("name")) for each in element if not each.findtext("parent")]
                names += [element.get("value")] if element.tag == "Label" else []
    except ElementTree.ParseError as cause:
        raise ValueError(f"it is not valid XML ({cause})") from None
    if not names:
        raise ValueError("it lists no labels. Give the data set's file of classes, not one image's Pascal VOC file")
    return [Entry(name) for name in dict.fromkeys(names)]
