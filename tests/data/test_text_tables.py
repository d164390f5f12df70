"""Tables in text and in workbooks, as people and spreadsheets save them."""

import numpy as np
import pandas as pd
import pytest

from optdsl.data import Table, read
from optdsl.errors import DataError

VALUES = [[1.5, -2, 30], [0.25, 4, 50], [7, 8.125, -9]]
PLAIN = "a,b,c\n1.5,-2,30\n0.25,4,50\n7,8.125,-9\n"
COMMAS = PLAIN.replace(",", ";").replace(".", ",")
BODY = PLAIN.partition("\n")[2]


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(encoding))
        return read(path)

    return load


SPELLINGS = {
    "plain": PLAIN,
    "semicolons": PLAIN.replace(",", ";"),
    "tabs": PLAIN.replace(",", "\t"),
    "bars": PLAIN.replace(",", "|"),
    "blanks": PLAIN.replace(",", " "),
    "padded": PLAIN.replace(",", " , "),
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old mac": PLAIN.replace("\n", "\r"),
    "no last line end": PLAIN.strip(),
    "decimal commas": COMMAS,
    "decimal commas, tabs": COMMAS.replace(";", "\t"),
    "decimal commas, aligned": COMMAS.replace(";", "   "),
    "decimal commas, quoted": 'a,b,c\n"1,5",-2,30\n"0,25",4,50\n7,"8,125",-9\n',
    "decimal commas, title": "Results, May\n\n" + COMMAS,
    "quotes after blanks": '"a", "b", "c"\n"1.5", "-2", "30"\n"0.25", "4", "50"\n"7", "8.125", "-9"\n',
    "title": "Trial 12\n\n" + PLAIN,
    "padded title": "Trial 12,,\n,,\n" + PLAIN,
    "title with a quote": 'The 5" trial\n' + PLAIN,
    "export details": "Exported:,2024-05-01\nRows:,3\n\n" + PLAIN,
    "aligned title": "Results of the second trial\n\n" + PLAIN.replace(",", "  "),
    "aligned title, as wide": "The second trial\n\n" + PLAIN.replace(",", "  "),
    "aligned by tabs": "a\t\tb\tc\n1.5\t\t-2\t30\n0.25\t4\t50\n7\t\t\t8.125\t-9\n",
    "ruled": "a     b      c\n----  -----  --\n" + BODY.replace(",", "  "),
    "report": "Model: y = b x\nData:  3 rows\n  B0  1.5  2.5\n\nData:  " + PLAIN.replace(",", "  "),
    "separator line": "sep=;\n" + COMMAS,
    "comments": "# made by hand, 2024\n" + PLAIN.replace("30\n", "30\n# checked\n"),
    "savetxt header": "# a b c\n" + BODY.replace(",", " "),
    "savetxt header, no blank": "#a,b,c\n" + BODY,
    "empty rows": "\n" + PLAIN.replace("\n", "\n\n,,\n  \n"),
    "trailing separator": PLAIN.replace("\n", ",\n"),
    "trailing separator in rows": "a,b,c\n" + BODY.replace("\n", ",\n"),
    "pandas index": ",a,b,c\n0,1.5,-2,30\n1,0.25,4,50\n2,7,8.125,-9\n",
    "pandas index, saved twice": ",Unnamed: 0,a,b,c\n0,0,1.5,-2,30\n1,1,0.25,4,50\n2,2,7,8.125,-9\n",
    "R index": '"","a","b","c"\n"x",1.5,-2,30\n"y",0.25,4,50\n"z",7,8.125,-9\n',
    "R write.table": '"a" "b" "c"\n"1" 1.5 -2 30\n"2" 0.25 4 50\n"3" 7 8.125 -9\n',
    "to_string": pd.DataFrame(VALUES, columns=list("abc")).to_string(),
    "typographic": PLAIN.replace("-", "−").replace("30", "3.0D+01"),
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_of_one_table(load, text):
    table = load(text)
    assert table.names == ("a", "b", "c")
    assert table.matrix().tolist() == VALUES


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_text_is_utf8_and_other_encodings_are_named_as_the_cause(load, encoding):
    text = PLAIN.replace("a", "größe")
    assert load(text).names == ("größe", "b", "c")
    with pytest.raises(DataError, match="line 1: the file is not UTF-8"):
        load(text, encoding)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (BODY, VALUES),
        (BODY.replace(",", " "), VALUES),
        (COMMAS.partition("\n")[2], VALUES),
        ("A title\n" + BODY, VALUES),
        ("1.5\n2\n", [1.5, 2]),
        ("3\n", [3]),
        ("1,2,3\n", [[1, 2, 3]]),
        ("0,1,2\n3,4,5\n", [[0, 1, 2], [3, 4, 5]]),
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("1, 2\n3, 4\n", [[1, 2], [3, 4]]),
        ("0,5\n1,25\n2\n3,5\n4\n", [0.5, 1.25, 2, 3.5, 4]),
        ("2,05\n-0,5\n", [2.05, -0.5]),
        ("-inf,1\n0,Inf\n", [[-np.inf, 1], [0, np.inf]]),
    ],
)
def test_numbers_without_a_header_are_an_array(load, text, expected):
    assert load(text).tolist() == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y\n1,5\n2,25\n3\n", {"y": [1.5, 2.25, 3]}),
        ("unit price\n1.5\n2\n", {"unit price": [1.5, 2]}),
        ("Prices\n\ny\n1.5\n2\n", {"y": [1.5, 2]}),
        ("Prices, 2024\n\ny\n1,5\n2,5\n", {"y": [1.5, 2.5]}),
        ("Prices, 2024\n\n   y\n0  4\n1  7\n", {"y": [4, 7]}),
        ("Prices, 2024\n\nn,y\nx,4\nz,7\n", {"n": ["x", "z"], "y": [4, 7]}),
        ("label\ncat\ndog\n", {"label": ["cat", "dog"]}),
        ("city\nNew York\nRome\nSan Jose\n", {"city": ["New York", "Rome", "San Jose"]}),
        ("u,v\nx,y\nz,w\n", {"u": ["x", "z"], "v": ["y", "w"]}),
        (",y\n0,1.5\n1,2\n", {"y": [1.5, 2]}),
        (",0\n0,1.5\n1,2\n", {"0": [1.5, 2]}),
        ("     y\n0  1.5\n1  2.5\n", {"y": [1.5, 2.5]}),
        ("A title\nu,v\n1,2\n3,4\n", {"u": [1, 3], "v": [2, 4]}),
        ("Sales, 2024\n\nu,v\n1,2\n3,4\n", {"u": [1, 3], "v": [2, 4]}),
        ("0,1,2\n1.5,2.0,3.5\n", {"0": [1.5], "1": [2], "2": [3.5]}),
        ("land,2019,2020\nx,1,2\ny,3,4\n", {"land": ["x", "y"], "2019": [1, 3], "2020": [2, 4]}),
        ("y,400,410,420\n1,2,3,4\n", {"y": [1], "400": [2], "410": [3], "420": [4]}),
        ("1.5,cat\n2,dog\n", {"c0": [1.5, 2], "c1": ["cat", "dog"]}),
        ("x,ok\n1,T\n2,F\n3,TRUE\n", {"x": [1, 2, 3], "ok": [True, False, True]}),
        ("x,g\n1,M\n2,F\n", {"x": [1, 2], "g": ["M", "F"]}),
        ('x,y\n"1,234.5","12,000"\n2,3\n', {"x": [1234.5, 2], "y": [12000, 3]}),
        ("x;y\n1.234,5;12.000\n2;3\n", {"x": [1234.5, 2], "y": [12000, 3]}),
        ("x;y\n1 234,5;1,250\n2;3\n", {"x": [1234.5, 2], "y": [1.25, 3]}),
        ("x,y\n1.234,2.345\n", {"x": [1.234], "y": [2.345]}),
        ("id,y\n9007199254740993,1\n9007199254740992,2\n", {"id": [2**53 + 1, 2**53], "y": [1, 2]}),
        ('n,y\n"a;b, c",1\n"d\ne",2\n', {"n": ["a;b, c", "d\ne"], "y": [1, 2]}),
        ('n,y\n5" nail,1\nbolt,2\n', {"n": ['5" nail', "bolt"], "y": [1, 2]}),
        ('n,y\n5" nail,1\n6" nail,2\n', {"n": ['5" nail', '6" nail'], "y": [1, 2]}),
        ("n,y\na;b,1\nc;d,2\n", {"n": ["a;b", "c;d"], "y": [1, 2]}),
        ("n,y\nlot 1,1\nlot 2,2\n", {"n": ["lot 1", "lot 2"], "y": [1, 2]}),
        ("n,y\n#1,1\n#2,2\n", {"n": ["#1", "#2"], "y": [1, 2]}),
        ("# of rooms,y\n3,1\n4,2\n", {"# of rooms": [3, 4], "y": [1, 2]}),
        ("% fat;y\n3;1\n4;2\n", {"% fat": [3, 4], "y": [1, 2]}),
        ("home town  y\nNew York   1\nRome       2\n", {"home town": ["New York", "Rome"], "y": [1, 2]}),
        ("y at\n1 12:30\n2 13:45\n", {"y": [1, 2], "at": ["12:30", "13:45"]}),
    ],
)
def test_columns(load, text, expected):
    table = load(text)
    assert {name: table.column(name).tolist() for name in table.names} == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace(",4,", ",,"), r"row 2 \(line 3\), column 'b': the cell is empty"),
        ("Title\n\n" + PLAIN.replace("0.25,4", "\n0.25,NA"), r"row 2 \(line 6\), column 'b'"),
        (PLAIN.replace(",4,", ",4 kg,"), r"line 3\), column 'b': cannot read '4 kg'"),
        (PLAIN.replace("0.25", "#DIV/0!"), r"line 3\), column 'a': cannot read '#DIV/0!'"),
        (PLAIN.replace("1.5,-2", "?,?"), r"line 2\), column 'a'"),
        (BODY.replace("-2", "oops"), r"line 1\), column 'c1': cannot read 'oops'"),
        (BODY.replace("1.5", ""), r"line 1\), column 'c0'"),
        (BODY.replace("1.5,-2", ","), r"line 1\), column 'c0'"),
        ("1\n2\noops\n4\n5\n", r"line 3\), column 'c0': cannot read 'oops'"),
        ("NA\n2\n3\n", r"line 1\), column 'c0'"),
        ("1 2\n3 4 5\n6 7 8\n9 1 2\n", "line 2: the row has more cells"),
        ("x,y\n1,cat\n2,dog\n", r"column 'y'(.|\n)*signs, onehot"),
        (PLAIN.replace(",50", ",50,60"), "line 3: the row has more cells"),
        (PLAIN + "1,2,3\n" * 500 + "1,2,3,4\n", "line 505: the row has more cells"),
        (PLAIN.replace(",50", ""), r"line 3\), column 'c'"),
        (PLAIN.replace(",4", "").replace(",", " "), "line 3: the row has fewer cells"),
        (PLAIN.replace("0.25", '"0.25'), "line 3: a quotation mark is never closed"),
        (PLAIN + '1,2,"', "line 5"),
        ("My data\n9 2 3\n4 5 6\n", "2 names head rows of 3 cells"),
        ("a,b\n1.5,2,3\n2.5,4,5\n", "2 names head rows of 3 cells"),
        ("a,b\n1,5,2,5\n2,5,4,5\n", "2 names head rows of 4 cells"),
        ('x,y\n"1,234",1\n"2,500",2\n', "'1,234'(.|\n)*decimals or thousands"),
        ("x;y\n1.234;1\n12.500;2\n", "'1.234'(.|\n)*decimals or thousands"),
        ("x;y\n1,5;1\n2.5;2\n", "'1,5'(.|\n)*one decimal mark"),
        ("n,y\na,1\nb,2\nTotal,3\n", r"line 4.*totals"),
        ("a,b,c\n", "a header and no rows"),
        ("\n \n# nothing\n", "has no data"),
        ("a,b\n1,\0\n", "line 2: the file is not UTF-8 text"),
    ],
)
def test_faults_name_their_place(load, text, message):
    with pytest.raises(DataError, match=message):
        load(text).matrix()


def test_a_bad_cell_matters_only_once_it_is_used(load):
    table = load("a,b,c\n1,,x\n2,5,6\n3,7,8\n")
    assert table.column("a").tolist() == [1, 2, 3]
    assert table.rows(slice(1, None)).matrix().tolist() == [[2, 5, 6], [3, 7, 8]]


def test_what_the_first_rows_do_not_show_is_still_read(load):
    table = load("a\tb\tc\n" + "1\t2\t\n" * 500 + "2,5\tx\t3\n")
    assert [table.rows([-1]).column(name).item() for name in "abc"] == [2.5, "x", 3]


@pytest.mark.parametrize("seed", range(40))
def test_what_pandas_writes_comes_back_exactly(load, seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(2, 30), rng.integers(1, 6)
    values = rng.normal(size=(rows, columns)) * 10.0 ** rng.integers(-8, 8, columns)
    frame = pd.DataFrame(values, columns=[f"x{index}" for index in range(columns)])
    separator, decimal = [",.", ";.", ";,", "\t.", "\t,", " .", "|.", ",,"][seed % 8]
    table = load(frame.to_csv(sep=separator, decimal=decimal, index=bool(rng.integers(2))))
    assert table.names == tuple(frame)
    assert np.array_equal(table.matrix(), values)


def test_workbook_with_a_cover_sheet_a_title_and_a_margin(tmp_path):
    frame = pd.DataFrame({"x": [1.234, 2.345], "name": ["a, b", "c"], "ok": [True, False]})
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"About": ["See the next sheet"]}).to_excel(book, sheet_name="Cover", index=False)
        frame.to_excel(book, sheet_name="Data", startrow=2, startcol=1)
        book.sheets["Data"]["A1"] = "Trial 12"
    table = read(tmp_path / "book.xlsx")
    assert isinstance(table, Table)
    assert {name: table.column(name).tolist() for name in table.names} == frame.to_dict("list")
    with pytest.raises(DataError, match=r"line 4\), column 'name'"):
        table.matrix()
