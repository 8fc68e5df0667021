"""Class files: their formats, unusual class names, and ambiguous lines."""

import csv
from pathlib import Path

import pytest

from plumbing.data.class_files import read_class_file

from .helpers import create_segmentation_directory, load_data, raises_usage_error

UNUSUAL_NAMES = ["Person (adult)", "#2 pencil", "grade 1", "label", "2 euro", 'pipe 12"', "size [1.5]", "COVID-19"]


def parse_text(text):
    Path("classes.txt").write_text(text, "utf-8")
    return read_class_file(Path("classes.txt"))


@pytest.mark.parametrize(
    "text",
    [
        "traffic light\nroad\nsky",
        "__ignore__\ntraffic light\nroad\nsky",
        "\ufefftraffic light\r\n\r\nroad \r\nsky\r\n\r\n",
        "sky 2\ntraffic light\t0\nroad, 1",
        "traffic light,\nroad,\nsky,",
        "name,id\nsky,2\ntraffic light,0\nroad,1",
        "id;class name;note\n0;traffic light;\n1;road;flat\n2;sky;",
        '# classes\n"traffic light";0\n"road";1\n"sky";2',
        "sep=;\nMy classes;\n\nname;id\nsky;2.0\ntraffic light;0.0\nroad;1.0",
        'name id\nsky 2\n"traffic light" 0\nroad 1',
        '"sky","2",""\n"traffic light","0",""\n"road","1",""\n"","",""',
        "sky (2)\ntraffic light (0)\nroad (1)",
    ],
)
def test_class_file_format_variants_are_parsed(dataset_directory, text):
    (dataset_directory / "classes.txt").write_bytes(text.encode())
    classes = load_data(dataset_directory).classes
    assert dict(zip(classes.names, classes.values, strict=True)) == {"traffic light": 0, "road": 1, "sky": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb", "train.*has the value 2, which is not a class"),
        (b"0 a\n1 b\n2 c", "classes.txt, line 1: '0 a' could start with an id"),
        (b"a\nb 1\nc 2", "line 2: 'b 1' has another format than line 1"),
        (b"a\nb\na", "line 3: .* same name"),
        (b"a 0\nb 1\nc 1", "line 3: .* same value"),
        (b"a 0 0 0\nb 1 1", "line 2: .* another format"),
        (b"a 0 0 0\n\n# comment\nb 1 1 256", "line 4: '1 1 256' is not a mask value"),
        (b"background\ngrade 1\nroad", "line 2: 'grade 1' .* quote"),
        (b"sky 0\nroad 1\nroad 2", "line 3: .* same name"),
        (b"road,0\nroad,1", "line 2: .* same name"),
        (b"classes\na\nb\nc", "line 1: 'classes' could be a header"),
        (b"Class names:\na\nb\nc", "line 1: .* could be a header"),
        (b"name,note\na,flat\nb,flat\nc,tall", "line 1: .* could be a header"),
        (b"classes\na 0\nb 1\nc 2", "line 2: .* another format than line 1"),
        (b"a\n#b\nc", "line 2: '#b' could be a comment"),
        (b"a,0,flat\nb,1,flat", "line 1: .* extra columns"),
        (b'a\n"b\nc', "line 2: .* unclosed quote"),
        (b"name,id\na,0\nb", "line 3: .* does not match the header"),
        (b"name,id\na,0\nb,1,2", "line 3: .* does not match the header"),
        (b"name,id\na,0\nb,about 1", "line 3: 'about 1' is not a mask value"),
        ("a\nb\nc".encode("utf-16"), "UTF-8"),
        (b"", "0 classes"),
    ],
)
def test_an_invalid_class_file_is_rejected(dataset_directory, content, message):
    (dataset_directory / "classes.txt").write_bytes(content)
    with raises_usage_error(message):
        load_data(dataset_directory)


@pytest.mark.parametrize(
    "names",
    [
        ["background", "Person (adult)", "Person (age 18)"],
        ["#2 pencil", "2 euro", "person, individual"],
        ["grade 1", "grade 2", "grade 3"],
        ["background", "grade 1", "grade 2"],
        ["label", "bottle", "cap"],
        ["object", "shadow", "class id"],
    ],
)
def test_unquoted_names_are_kept_as_written(dataset_directory, names):
    (dataset_directory / "classes.txt").write_text("\n".join(names))
    classes = load_data(dataset_directory).classes
    assert (classes.names, classes.values) == (names, [0, 1, 2])


@pytest.mark.parametrize("name", UNUSUAL_NAMES)
def test_a_name_before_a_value_is_kept_as_written(name):
    assert parse_text(f"{name} 7\nsky 0") == ([name, "sky"], [7, 0], [])
    assert parse_text(f"{name} 1 2 3\nsky 0 0 0") == ([name, "sky"], [], [0x010203, 0])
    assert parse_text(f"{name}:1,2,3::\nsky:0,0,0::") == ([name, "sky"], [], [0x010203, 0])
    assert parse_text(f"name,id\n{name},7\nsky,0") == ([name, "sky"], [7, 0], [])


@pytest.mark.parametrize("name", [*UNUSUAL_NAMES, "# of items", "#tag", "name,id", "a; b, 1", "rgb 1 2 3"])
@pytest.mark.parametrize("ids", [[], [7, 0, 1]])
def test_quoting_keeps_any_name_as_written(name, ids):
    names = [name, "sky", "road"]
    with open("classes.txt", "w", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(zip(names, ids, strict=True) if ids else zip(names))
    assert read_class_file(Path("classes.txt")) == (names, ids, [])


def test_an_ignored_id_does_not_make_a_header_a_class(tmp_path):
    root = create_segmentation_directory(tmp_path / "dataset", class_count=4)
    (root / "classes.txt").write_text("classes\na\nb\nc")
    with raises_usage_error("line 1: 'classes' could be a header"):
        load_data(root, "--ignore 3")
