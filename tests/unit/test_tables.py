"""Sweep tables as people save them."""

import pytest

from hpckit import InputError
from hpckit.model.table import read_table
from hpckit.model.template import as_text


@pytest.fixture
def read(tmp_path):
    def read(content, used=()):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / "t.csv", used)

    return read


def test_numbers_keep_their_spelling(read):
    table = read("id,ver,plate,p\n001,1.10,12E3,1e-100\n010,1.2,7E10,auto\n")
    assert [as_text(list(row.values())) for row in table.rows] == ["001 1.10 12E3 1e-100", "010 1.2 7E10 auto"]
    assert table.rows[0] == {"id": "001", "ver": 1.1, "plate": 12000.0, "p": 1e-100} and table.notes == ()
    assert as_text(read("a;b\n2,50;x\n").rows[0]["a"]) == "2.50"


@pytest.mark.parametrize(
    ("text", "columns", "rows", "note"),
    [
        ("a,b\n", "a b", [], None),
        ("v\n1.1\n1.10\n2\n", "v", [["1.1"], ["1.10"], ["2"]], "the column v is text"),
        ("name\nAda\nSmith, John\nBob\n", "name", [["Ada"], ["Smith, John"], ["Bob"]], ":3: the header has one column"),
        ("prompt\na cat, in ink\na dog, in oil\n", "prompt", [["a cat, in ink"], ["a dog, in oil"]], "has one column"),
        ('name\n"Smith,John"\nBob\n', "name", [["Smith,John"], ["Bob"]], None),
        ("cmd\nls\ncd a; ls\npwd\n", "cmd", [["ls"], ["cd a; ls"], ["pwd"]], None),
        ("Samples\nname,path\na,x\n", "name path", [["a", "x"]], ":2: this is read as the header"),
        ("Shots of March\nby Ada\n\na;b\n1;2\n", "a b", [[1, 2]], ":4: this is read as the header"),
        ("Shots,\na,b\n", "a b", [], ":2: this is read as the header"),
        ("a,n\nx,1\ny,2\n,\nTotal,3\n", "a n", [["x", 1], ["y", 2]], ":5: the row 'Total' sums up"),
        ("a;n\n1;0,5\n2;0,25\nSumme:;0,75\nMean;0,38\n", "a n", [[1, 0.5], [2, 0.25]], "is left out"),
        ("a,n\nx,1\ny,2\nTotal,7\n", "a n", [["x", 1], ["y", 2], ["Total", 7]], ":4: the row 'Total' is a task"),
        ("a\nx\nTotal\n", "a", [["x"], ["Total"]], "is a task"),
        ("pool,n\nmax,4\nmin,4\nmean,4\n", "pool n", [["max", 4], ["min", 4], ["mean", 4]], None),
        ("a,b\n1,2\n\ufeffa,b\n3,4\n", "a b", [[1, 2], [3, 4]], ":3: this row repeats the header"),
        ("| a | b |\n|---|:---:|\n| 1 | 2 |\n", "a b", [[1, 2]], None),
        ("a,b\n1,2\n3\n", "a b", [[1, 2], [3, ""]], ":3: 1 row has fewer cells"),
        ("a b\n1 2\n", "a_b", [["1 2"]], "spaces do not separate"),
        ("a,b\n1,2\n" + ",\n" * 300_000, "a b", [[1, 2]], None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_how_a_table_is_read(read, text, columns, rows, note):
    table = read(text)
    assert table.columns == tuple(columns.split())
    assert [list(row.values()) for row in table.rows] == rows
    assert bool(table.notes) == bool(note) and all(note in own for own in table.notes)


def test_the_names_that_a_step_uses_tell_a_title_from_a_header(read):
    text = "city\nParis, France\nRome, Italy\n"
    assert read(text, {"city"}).rows == [{"city": "Paris, France"}, {"city": "Rome, Italy"}]
    assert read(text, {"Paris"}).rows == [{"Paris": "Rome", "France": "Italy"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name\nAda\nSmith,John\nBob\n", r"t\.csv:3: column 2 has a value but no name\n.*quote a value"),
        ("depth\n1,5\n2,5\n", r"t\.csv:2: column 2 has a value but no name"),
        ("Saved,today\na,b,c\n1,2,3\n", "If line 1 is not the header, remove it"),
        (b"PK\x03\x04\0", "workbook"),
        ("a\n" + "1\n" * 200_001, "limit of 200,000"),
        ("a\n" + "\n" * 2_000_000, "more lines than the limit"),
        ("a\n" + "," * 2_000_000, r"t\.csv:2: this line is longer"),
        ("a\n" + ("1" + "," * 50_000 + "\n") * 101, "more cells than the limit"),
        (",".join(f"c{n}" for n in range(5000)) + "\n1" * 2000, "more cells than the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_units_under_only_some_columns_get_a_note(tmp_path):
    (file := tmp_path / "t.csv").write_text("name,lr,size\n,,mm\na,0.1,12\nb,0.2,7\n")
    assert read_table(file).notes == ("t.csv:2: this row has no number, and is a task; remove it if it holds units",)
