"""Files as people have them, and the text that the model then reads."""

import csv
import io
import json
from pathlib import Path

import pytest
from helpers.batch_kit import read_rows, replying, text_in, write_docx
from helpers.systems import WINE, make_pipe, symlink

from strata.batch import Files, Table, dry_run, run

WESTERN = 'Müller’s café owes 5 € for the “Größe” order;\nsee "terms", below.'
RUSSIAN = "Договор вступает в силу с марта, плата составляет пять тысяч рублей."
CHINESE = '甲方应当按月支付租金;\n见 "条款", 如下。'


@pytest.fixture(scope="module")
def echo():
    with replying(lambda material, _: text_in(material)) as model:
        yield model


@pytest.fixture
def read(echo, tmp_path, monkeypatch):
    """Gives each document's text as the model saw it, or its error after a "!"."""
    monkeypatch.chdir(tmp_path)

    def read(sources, files=None):
        for name, content in (files or {}).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        Path(".rows").unlink(missing_ok=True)
        run(echo, sources, "Q", out=".rows")
        return {row["document"]: row["answer"] or f"!{row['error']}" for row in read_rows(Path(".rows"))}

    return read


def table(text, delimiter=","):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(
        [["n", "text"], [1, text]]
    )
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("text", "encodings"),
    [
        (WESTERN, "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be cp1252 gb18030"),
        (CHINESE, "utf-8 utf-16 gb18030"),
        (RUSSIAN, "cp1251 koi8-r"),
        ("本合約自三月一日起生效，費用為每月五千元。", "big5"),
        ("この契約は三月一日から有効です。", "shift_jis euc-jp"),
    ],
)
def test_encodings_and_line_ends_make_no_difference(read, text, encodings):
    forms = {"txt": text, "csv": table(text), "jsonl": json.dumps({"text": text}, ensure_ascii=False) + "\n"}
    files = {
        f"{encoding}-{number}.{suffix}": content.replace("\n", end).encode(encoding)
        for suffix, content in forms.items()
        for encoding in encodings.split()
        for number, end in enumerate(["\n", "\r\n", "\r"])
    }
    assert list(read(".", files).values()) == [text] * len(files)


def test_the_encoding_is_judged_by_the_whole_file(read):
    content = "n,text\n" + ",\n" * 600_000 + "1,café\n"
    assert read("a.csv", {"a.csv": content.encode("cp1252")}) == {"a.csv:1": "café"}


def test_a_named_encoding_holds_unless_the_file_has_a_byte_order_mark(read):
    files = {"a.txt": "Type A型".encode("gb18030"), "b.txt": "café".encode("utf-8-sig")}
    assert read(Files(".", encoding="gb18030"), files) == {"a.txt": "Type A型", "b.txt": "café"}
    assert read(Files("a.txt", encoding="utf-8"))["a.txt"].startswith("!it is not utf-8 near")


def test_tables_as_spreadsheets_save_them(read):
    text = 'One, two; three\n\n"four"'
    files = {
        "commas.csv": table(text),
        "semicolons.csv": table(text, ";"),
        "tabs.tsv": table(text, "\t"),
        "hint.csv": "sep=;\n" + table(text, ";"),
        "title.csv": "Contracts, 2024;\n;\n\n" + table(text, ";") + ";\n\n",
        "blanks.csv": table(text).replace("text\n", "text,,\n\n,,\n"),
        "capitals.CSV": table(text).replace("n,text", "N, Text "),
        "joined.csv": table(text) + "\ufeffn,text\n",
        "blanks.jsonl": "\n" + json.dumps({"Text": text}) + "\n \n",
    }
    assert read(".", files) == {f"{name}:1": text for name in files}
    assert read("one.csv", {"one.csv": "text\nTea, jam; pie\n"}) == {"one.csv:1": "Tea, jam; pie"}


def test_columns_name_and_hold_the_documents(read):
    files = {"a.csv": "id,ref,body,text\n007,r1,tea,jam\n", "b.jsonl": '{"id": 8, "text": "pie"}'}
    assert read(".", files) == {"007": "jam", "8": "pie"}
    assert read(Files("a.csv", text_column="body", id_column="ref")) == {"r1": "tea"}
    assert "no column 'key'" in read(Files("a.csv", id_column="key"))["a.csv"]


def test_a_cell_of_megabytes_is_read_whole(echo, tmp_path):
    text = "A line, with a comma.\n" * 100_000 + "The end"
    for name, content in {"a.txt": text, "a.csv": table(text), "a.jsonl": json.dumps({"text": text})}.items():
        (tmp_path / name).write_text(content)
    limit = csv.field_size_limit()
    assert list(dry_run(echo, tmp_path, "Q").too_long.values()) == [len(text) + 23] * 3
    assert csv.field_size_limit() == limit


def test_a_bad_row_is_named_and_the_others_are_read(read):
    files = {
        "a.csv": 'n,text\n1,tea, jam\n2,\n3,pie\n4,"open\n5,ale\n',
        "b.jsonl": '{"text": "tea"\n[]\n{"text": 5}\n{"body": ""}\n{"text": "pie"}\n',
        "c.csv": "Title\nn;body\n1;tea\n",
        "d.csv": "text,text\na,b\n",
        "e.csv": "n,text\n",
    }
    expected = {
        "a.csv:1": "!line 2 has 3 cells",
        "a.csv:2": "!the document is empty",
        "a.csv:3": "pie",
        "a.csv": "!the quotes on line 5",
        "b.jsonl:1": "!line 1 is not JSON",
        "b.jsonl:2": "!line 2: it is not a JSON object",
        "b.jsonl:3": "!line 3: 'text' should be a string",
        "b.jsonl:4": "!line 4: there is no column 'text' among ['body']",
        "b.jsonl:5": "pie",
        "c.csv": "!there is no column 'text' among ['n', 'body']",
        "d.csv": "!2 columns are named 'text'",
        "e.csv": "!the file has no rows",
    }
    assert {id: text[: len(expected[id])] for id, text in read(".", files).items()} == expected


def test_folders_and_globs(read):
    names = [
        "in/a.md",
        "in/[b].txt",
        "in/sub/c.txt",
        "in/sub/caf\udce9" if not WINE else "in/sub/café",
    ]  # not UTF-8
    files = dict.fromkeys([*names, "in/.git/x", "in/~$lock.docx", "in/Thumbs.db"], "tea")
    assert set(read("./in/", files)) == set(names)
    assert list(read("in/**/*.txt")) == ["in/[b].txt", "in/sub/c.txt"]
    assert list(read(["in/[b].txt", Path("in/a.md"), "in/*.md"])) == ["in/[b].txt", "in/a.md"]


def test_links_may_loop_or_lead_nowhere(read):
    Path("in/sub").mkdir(parents=True)
    symlink(Path("in/sub/loop"), "..")
    symlink(Path("in/link.txt"), "nowhere")
    found = read("in", {"in/sub/c.txt": "tea"})
    assert found.keys() == {"in/link.txt", "in/sub/c.txt"}
    assert "No such file" in found["in/link.txt"]


def test_html_is_read_as_it_is_shown(read):
    page = """<html><head><title>Lease</title><style>p {}</style><script>if (a < b) x()</script></head>
        <body><p>Rent  is <b>due</b>
        month<i>ly</i> &amp; in &euro;.<br>Always.<!-- no --><ul><li>One<li>Two</ul>
        <table><tr><th>A<th>B<tr><td>1</td> <td>2</td></table><pre>a\n  b</pre>"""
    japanese = '<meta charset="shift_jis"><p>契約'.encode("shift_jis")
    assert read(".", {"a.html": page, "b.htm": japanese}) == {
        "a.html": "Lease\n\nRent is due monthly & in €.\nAlways.\n\nOne\nTwo\n\nA | B\n1 | 2\n\na\n  b",
        "b.htm": "契約",
    }


def test_what_is_not_a_document_is_an_error_row(read):
    files = {
        "a.bin": bytes(range(256)),
        "a.png": b"x",
        "b.doc": b"\xd0\xcf\x11\xe0",
        "c.docx": "text",
        "d.pdf": "",
    }
    reasons = [
        "not text",
        "is a picture",
        "old or encrypted Office",
        "not a DOCX",
        "is empty",
    ]
    found = read(".", files).values()
    assert [reason in text for reason, text in zip(reasons, found, strict=True)] == [True] * 5


def test_extraction_has_limits_and_the_job_outlives_them(read):
    make_pipe("a.txt")  # opening it never returns
    write_docx("b.docx", "<w:p/>" * 3_000_000)
    assert read(Files(".", timeout=2, memory="16MB"), {"c.txt": "tea"}) == {
        "a.txt": "!extraction took more than its limit of 2 seconds",
        "b.docx": "!extraction needed more than its limit of 16,000,000 bytes of memory",
        "c.txt": "tea",
    }


def test_a_json_array_is_a_table_and_other_json_is_one_document(read):
    files = {"a.json": '[{"id": "x", "text": "tea"}, 5]', "b.json": '["jam", "pie"]', "c.json": '{"ale": 1}'}
    assert read(".", files) == {
        "x": "tea",
        "a.json:2": "!row 2: it is not a JSON object",
        "b.json:1": "jam",
        "b.json:2": "pie",
        "c.json": '{"ale": 1}',
    }


def test_parquet_and_tables_in_memory(read):
    pandas = pytest.importorskip("pandas")
    pyarrow = pytest.importorskip("pyarrow")
    frame = pandas.DataFrame(
        {"text": ["tea", None], "day": pandas.to_datetime(["2025-03-01", None])}, ["p", "q"]
    )
    frame.to_parquet("a.parquet", index=False)
    empty = "!the document is empty"
    assert read("a.parquet") == {"a.parquet:1": "tea", "a.parquet:2": empty}
    assert read(pyarrow.Table.from_pandas(frame)) == {"0": "tea", "1": empty}
    assert read(frame) == {"p": "tea", "q": empty}
    assert [row["columns"] for row in read_rows(Path(".rows"))] == [
        {"day": "2025-03-01T00:00:00"},
        {"day": None},
    ]
    assert read(Table(frame[:1].rename(columns={"text": "body"}), text_column="body")) == {"p": "tea"}
    with pytest.raises(ValueError, match="no column 'body'"):
        read(Table(frame, text_column="body"))


def test_several_columns_make_one_document(read):
    files = {"a.csv": "title,body,n\nTea,Hot,1\n"}
    assert read(Files("a.csv", text_column=["title", "body"]), files) == {
        "a.csv:1": "title: Tea\n\nbody: Hot"
    }
