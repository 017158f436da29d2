import csv
import gzip
import io
import json
from pathlib import Path

import datasets
import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from align import UserError
from align.data.limits import MAX_CHARACTERS
from tests import tiny
from tests.data import assistant, read, triples, user

HEADER = ["prompt", "chosen", "rejected"]
TABLE = [
    ('Say; it, "twice"', "NA", "null"),
    ("Café’s\nprice?", "007", "None"),
    ("a|b\tc", "=1+1", "C:\\new"),
    ("Last", "£5", ""),
]
ROWS = [dict(zip(HEADER, row, strict=True)) for row in TABLE]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def delimited(rows, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def write(name, text, encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_bytes(gzip.compress(text.encode(encoding)) if name.endswith(".gz") else text.encode(encoding))
    return name


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    book.save("book.xlsx")
    return "book.xlsx"


TEXTS = {
    "a.jsonl": LINES,
    "blank_lines.JSONL": "\n" + LINES.replace("\n", "\n  \n"),
    "a.jsonl.gz": LINES,
    "lines.json": LINES,
    "lines.txt": LINES,
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "objects.jsonl": "\n".join(json.dumps(row, indent=4) for row in ROWS),
    "a.csv": delimited([HEADER, *TABLE]),
    "a.csv.gz": delimited([HEADER, *TABLE], quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\n" + delimited([HEADER, *TABLE], delimiter=";"),
    "pipes.csv": delimited([HEADER, *TABLE], delimiter="|"),
    "a.tsv": delimited([HEADER, *TABLE], delimiter="\t"),
    "excel.txt": delimited([HEADER, *TABLE], delimiter="\t"),
    "title.csv": delimited(
        [["Ratings, week 3"], [], [" Prompt", "CHOSEN ", "Rejected", ""], TABLE[0], ["", "", ""], *TABLE[1:]]
    ),
    "named_title.csv": delimited([["Ratings"], HEADER, *TABLE]),
    "typed.csv": delimited([HEADER, *TABLE], quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined.csv": delimited([HEADER, *TABLE[:2], HEADER, *TABLE[2:]]),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_text_as_people_save_it(name, encoding, end):
    assert triples(write(name, TEXTS[name].replace("\n", end), encoding)) == TABLE


def test_a_file_that_is_taken_for_windows_1252_gets_a_note(capsys):
    Path("a.csv").write_bytes("prompt\nCafé\n".encode("cp1252"))
    read("a.csv")
    assert "a.csv is not UTF-8, and is read as Windows-1252" in capsys.readouterr().err


cells = st.text(
    st.characters(codec="utf-8", exclude_categories=["Cc"]) | st.sampled_from("\",;\t|\n'\\"), max_size=12
).map("<{}>".format)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.tuples(cells, cells.map("+{}".format), cells), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
)
def test_any_cells_come_back_as_written(rows, separator):
    assert triples(write("t.csv", delimited([HEADER, *rows], delimiter=separator))) == rows


def test_workbooks():
    assert (
        triples(workbook(Notes=[["Made in March"]], Pairs=[["Ratings"], [], ["Prompt", "Chosen", "Rejected"], *TABLE]))
        == TABLE
    )
    both = workbook(One=[HEADER, *TABLE], Two=[HEADER, ["6 x 7?", 42, 4.5]])
    with pytest.raises(UserError, match="several sheets: One, Two"):
        read(both)
    assert triples(both, sheet="two") == [("6 x 7?", "42", "4.5")]
    with pytest.raises(UserError, match="no sheet Three"):
        read(both, sheet="Three")


def test_a_formulas_error_and_a_merged_prompt_are_not_read_as_empty_text():
    book = workbook(One=[[*HEADER, "notes"], ["a", "b", "c", "#DIV/0!"], ["d", "#N/A", "e"], [None, "f", "g"]])
    with pytest.raises(
        UserError, match=r"(?s)2 broken rows.*row 3: chosen holds a formula's error.*row 4: prompt is empty"
    ):
        read(book)


def test_parquet_datasets_and_python_objects():
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet("a.parquet")
    dataset.save_to_disk("saved")
    both = datasets.DatasetDict(test=dataset.select([0]), train=dataset)
    both.save_to_disk("splits")
    for source in ("a.parquet", Path("saved"), "splits", dataset, dataset.with_format("numpy"), both, ROWS):
        assert triples(source) == TABLE
    assert triples("splits:test") == TABLE[:1]
    with pytest.raises(UserError, match="no split dev"):
        read("splits:dev")


def test_a_hub_name_goes_to_datasets_with_its_configuration_and_split(monkeypatch):
    """The hub's own loader runs, on a folder that stands in for the repository."""
    write("hub/org/prefs/main/train.jsonl", LINES)
    write("hub/org/prefs/main/test.jsonl", LINES.splitlines()[0])
    write("hub/org/prefs/README.md", "---\nconfigs:\n- config_name: main\n  data_dir: main\n---\n")
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *rest: load(f"hub/{name}", *rest, cache_dir="cache"))
    assert triples("org/prefs") == TABLE
    assert triples("org/prefs:test") == triples("org/prefs:main:test") == TABLE[:1]


def test_folders_and_several_files():
    write("parts/1.csv", delimited([HEADER, *TABLE[:1]]))
    write("parts/more/2.jsonl", "".join(LINES.splitlines(True)[1:]))
    write("parts/README.txt", "About these files")
    assert triples("parts") == triples(["parts/1.csv", "parts/more/2.jsonl"]) == TABLE
    write("set/train.jsonl", LINES)
    write("set/test.jsonl", LINES.splitlines()[0])
    assert (triples("set"), triples("set:test")) == (TABLE, TABLE[:1])


def test_a_folders_other_splits_are_never_mixed_in():
    for name in ("one/data.jsonl", "one/test.jsonl", "two/part1.jsonl", "two/part2.jsonl"):
        write(name, LINES)
    assert triples("one") == triples("two:part1") == TABLE
    for name in ("prefs", "sft"):
        write(f"hub/train_{name}-00000-of-00001.jsonl", LINES)
    with pytest.raises(UserError, match="splits train_prefs, train_sft"):
        read("hub")
    assert triples("hub:train_prefs") == TABLE


def test_a_quotation_mark_does_not_join_the_rows_of_an_unquoted_table():
    rows = [("a", '"Hello', "b"), ("c", 'it is 5"', "d")]
    assert triples(write("t.tsv", "".join("\t".join(row) + "\n" for row in [HEADER, *rows]))) == rows


def test_prompts_alone():
    prompts = [
        "Hello, you",
        '"Quoted" start; more',
        "[x] done",
        "Explain: prompt, question, answer",
        "\x1b[31m\x01\x02",
        "Long enough for those to be under a hundredth of the file." * 5,
    ]
    assert [e.prompt for e in read(write("p.txt", "\n\n".join(prompts) + "  \n"))] == prompts
    assert [e.prompt for e in read(write("p.csv", "\n".join(["Prompt", *prompts])))] == prompts


def test_a_tab_separated_file_that_was_never_quoted():
    assert triples(write("t.tsv", 'prompt\tchosen\trejected\nq\t"Yes" he said\tit is 5" long\n')) == [
        ("q", '"Yes" he said', 'it is 5" long')
    ]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_messages_in_cells(spell):
    prompt = [user("it's"), assistant("b"), user("c")]
    assert triples(write("t.csv", delimited([HEADER, [spell(prompt), spell([assistant("d")]), '{"a": 1}']]))) == [
        (prompt, "d", '{"a": 1}')
    ]


def test_columns_by_position_with_and_without_a_header():
    for top in ([], [["My ratings"]], [HEADER], [["prompt", "good", "bad"]]):
        assert triples(write("t.csv", delimited([*top, *TABLE])), columns="prompt=1,chosen=2,rejected=3") == TABLE


def test_broken_rows_are_all_listed_and_can_be_skipped():
    broken = [
        '{"prompt": "a", "chos',
        "[1]",
        '{"prompt": "a", "chosen": null, "rejected": "b"}',
        '{"prompt": "\\ud83d"}',
    ]
    broken += ['{"chosen": "a", "chosen": "b"}', json.dumps({"prompt": "x" * (MAX_CHARACTERS + 1)}), "[" * 100_000]
    broken += ['{"a":' * 40 + "1" + "}" * 40]
    name = write("b.jsonl", "\n".join([broken[0], *LINES.splitlines(), *broken[1:]]))
    with pytest.raises(UserError) as caught:
        read(name)
    for line in [
        "8 broken rows", "b.jsonl, row 1: it is not valid JSON", "row 6: it is not an object",
        "row 7: it has no chosen",
        "row 8: it holds half of a surrogate", "row 9: it has two fields named chosen",
        "row 10: it is over the limit",
        "rows 11, 12: it is nested over the limit", "--skip-bad-rows",
    ]:  # fmt: skip
        assert line in str(caught.value)
    assert triples(name, skip_bad_rows=True) == TABLE


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"prompt,chosen,rejected\na,b,c\nhello, you,b,c\n", "row 3: it has more cells"),
        ("a.csv", b"prompt,chosen,rejected\na,b,c\na,b\n", "row 3: it has no rejected"),
        ("a.csv", b'prompt,chosen,rejected\na,"b,c\nd,e,f\n', "row 2: a quotation mark"),
        ("a.csv", b"prompt,chosen,Chosen,rejected\na,b,c,d\n", "two columns are named chosen"),
        ("a.csv", b"a,b,c\nprompt,chosen,rejected\nd,e,f\n", "rows of data above it"),
        ("a.csv", "prompt,chosen,rejected\nžluťoučký kůň,a,b\n".encode("cp1250"), "is not UTF-8"),
        ("a.jsonl", LINES.encode() + '{"prompt": "é'.encode()[:-1], "line 5: it is not UTF-8"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt": }]', "line 3: it is not valid JSON"),
        ("a.csv", b"prompt,chosen,rejected,\nq,Yes, sure,No\n", "row 2: it has more cells"),
        ("a.csv", b"\xef\xbb\xbfprompt,chosen,rejected\n\x81,a,b\n", "is not UTF-8"),
        ("a.csv", "prompt,chosen,rejected\na,b,c\n".encode("utf-16")[:-1], "a.csv"),
        ("a.json", b"[" * 100_000, "nested over the limit"),
        ("a.jsonl", b"", "has no rows"),
        ("a.csv", b"prompt,chosen,rejected\n", "has no rows"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "cannot be read"),
        ("a.xlsx", b"not a workbook", "not a workbook"),
        ("a.parquet", b"not parquet", "not a Parquet file"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "a.png"),
        ("a.txt", b"a\x01\x02b\n", "a.txt does not look like text"),
    ],
    ids=range(19),
)
def test_a_file_that_cannot_be_read_names_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(name)


def test_a_long_cell_is_no_problem():
    assert triples(write("t.csv", delimited([HEADER, ["x" * 500_000, "a", "b"]]))) == [("x" * 500_000, "a", "b")]
    assert len(read(tiny.write_rows(Path("t.jsonl"), [{"prompt": "é" * 500_000}] * 2))) == 2


@pytest.mark.parametrize(
    ("encoding", "text"), [("gbk", "你好吗朋友,很好"), ("cp1251", "Привет, как дела"), ("cp932", "こんにちは、今日は")]
)
def test_another_scripts_old_encoding_is_refused_and_not_garbled(encoding, text):
    Path("a.txt").write_bytes(f"{text}\n".encode(encoding))
    with pytest.raises(UserError, match=r"a\.txt is not UTF-8, UTF-16 or Windows-1252"):
        read("a.txt")
