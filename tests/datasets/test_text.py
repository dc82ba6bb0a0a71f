"""Text as people save it gives the same dataset as a clean file, or an error with its place."""

import gzip

import numpy as np
import pytest

from featstore.datasets import DatasetError
from tests.datasets.files import convert_files, write

pytestmark = pytest.mark.usefixtures("piece_sizes")
EDGES = [[i % 50, (7 * i + 1) % 50] for i in range(200)]


def lines(pattern="{},{}\n", edges=EDGES):
    return "".join(pattern.format(*edge) for edge in edges)


def with_line(number, text):
    rows = lines().splitlines(keepends=True)
    return "".join([*rows[: number - 1], text + "\n", *rows[number - 1 :]])


SAME = {
    "clean": lines(),
    "header": "src,dst\n" + lines(),
    "header that swaps": "target,source\n" + lines("{1},{0}\n"),
    "unknown header": "a,b\n" + lines(),
    "title": "Edges of 2024,\n,\n" + lines(),
    "title and header": "My graph\n\nfrom,to\n" + lines(),
    "SNAP": "# Nodes: 50\n# FromNodeId\tToNodeId\n" + lines("{}\t{}\n"),
    "KONECT": "% sym unweighted\n" + lines("{} {} \n"),
    "late comment": with_line(180, "# 1,2"),
    "trailing comments": lines("{} {}  # checked\n"),
    "blank lines": "\n" + lines("{},{}\n\n") + " \n,\n",
    "semicolons": lines("{};{}\n"),
    "aligned": lines("{:4} {:6}\n"),
    "tabs and spaces": lines("{}\t{}\n", EDGES[:150]) + lines("{}  {}\n", EDGES[150:]),
    "padded": lines("{} , {}\n"),
    "quoted": lines('"{}","{}"\n'),
    "trailing delimiter": lines("{},{},\n"),
    "CRLF and BOM": "\ufeff" + lines("{},{}\r\n"),
    "UTF-16": lines().encode("utf-16"),
    "double colons": lines("{}::{}\n"),
    "sep line": "sep=;\nsrc;dst\n" + lines("{};{}\n"),
    "rows about the file": "Exported by,Ann\n\nsrc,dst\n" + lines(),
    "CR": lines("{},{}\r"),
    "no last newline": lines().rstrip(),
    "savetxt": lines("{:.18e} {:.18e}\n"),
    "pandas": ",0,1\n" + lines("{2},{0},{1}\n", [[*e, i] for i, e in enumerate(EDGES)]),
    "two rows": "\n".join(" ".join(map(str, row)) for row in zip(*EDGES, strict=True)),
}


@pytest.mark.parametrize("name", SAME)
def test_same_edges(tmp_path, name):
    converted = convert_files(tmp_path / "out", edges=write(tmp_path / "e.txt", SAME[name]))
    assert (converted.edges, converted.features, converted.ids) == (EDGES, {}, None)


def test_gzip(tmp_path):
    path = write(tmp_path / "e.csv.gz", lines())
    assert convert_files(tmp_path / "out", edges=path).edges == EDGES
    path.write_bytes(gzip.compress(lines().encode())[:-20])
    with pytest.raises(DatasetError, match=r"e\.csv\.gz: cannot be read to its end"):
        convert_files(tmp_path / "other", edges=path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_line(170, "3,x7"), "line 170: 'x7' in column 2 is not a whole number"),
        (with_line(1, "3,x7"), "line 1: 'x7'"),
        (with_line(1, "#DIV/0!,3"), "line 1: '#DIV/0!'"),
        ("# note\n\na,b\n" + with_line(170, "3,1.5"), "line 173: '1.5' in column 'b'"),
        (with_line(170, "3,1e17"), "line 170: '1e17'"),
        (with_line(170, "3,"), "line 170: column 2 has no value"),
        ("n1,n2,\n" + lines("n{},n{},0.5\n"), "line 1: column 3 has no value"),
        ("src,dst,w\nn1,n2,#REF!\n" + lines("n{},n{},0.5\n"), "line 2: '#REF!' in column 'w'"),
        (with_line(170, "3"), "line 170: expected 2 columns in '3'"),
        (with_line(170, "3,4,5"), "line 170: expected 2 columns"),
        (with_line(170, '3,"4'), "line 170: a quote is not closed"),
        (lines("{},{},\n") * 6 + "1,2,3\n", "line 1201: expected 2 columns"),
        (with_line(170, "é,3").encode("cp1252"), "line 170: is not UTF-8 .* --encoding"),
        ("", "holds no data"),
        ("src,dst\n", "holds no data"),
        ("1\n2\n3\n", "edges need two columns"),
        ("%%MatrixMarket matrix\n3 3 1\n1 2 1\n", "Matrix Market"),
        ("cat,dog\nowl,elk\nelk,emu\n", "line 1: .* --header; .* --no-header"),
        ("ann,likes,bob\nbob,likes,ann\n", "--edge-columns"),
        ("0,1,2\n1,2,0\n", "2 by 3"),
    ],
    ids=lambda value: value[:20] if len(value) < 70 else "",
)
def test_errors_name_the_place(tmp_path, content, message):
    with pytest.raises(DatasetError, match=rf"e\.csv.*{message}"):
        convert_files(tmp_path / "out", edges=write(tmp_path / "e.csv", content))
    assert [path.name for path in tmp_path.iterdir()] == ["e.csv"]


@pytest.mark.parametrize(
    "content",
    [
        "#tag,NA\nNA,zoë x\nzoë x,#tag\n",
        '# Who follows whom\nSource,Target\n#tag,NA\n# more\nNA, zoë x\n"zoë x",#tag\n',
        "#tag\tNA\nNA\tzoë x\nzoë x\t#tag\n",
    ],
)
def test_names_stay_text(tmp_path, content):
    converted = convert_files(tmp_path / "out", edges=write(tmp_path / "e.csv", content))
    assert converted.ids == ["#tag", "NA", "zoë x"]
    assert converted.edges == [[0, 1], [1, 2], [2, 0]]


def test_a_header_may_look_like_the_names_below_it(tmp_path):
    path = write(tmp_path / "e.csv", "A title,,\nn1,n2,w\n" + lines("n{},n{},0.5\n"))
    assert convert_files(tmp_path / "out", edges=path).features == {"w": [[0.5]] * len(EDGES)}


@pytest.mark.parametrize(("header", "count"), [(True, 2), (False, 3)])
def test_an_unclear_header_is_the_users_to_settle(tmp_path, header, count):
    path = write(tmp_path / "e.csv", "cat,dog\nowl,elk\nelk,emu\n")
    assert len(convert_files(tmp_path / "out", edges=path, header=header).edges) == count


@pytest.mark.parametrize(
    "content",
    [
        "0.5,1.0\n-2.25,0.0\n",
        "0,1\n0.5,1.0\n-2.25,0.0\n",
        "0,5;1\n-2,25;0\n",
        "a,b\n5e-1,True\n-2.25,False\n",
        ",a,b\n0,0.5,1\n1,-2.25,0\n",
    ],
)
def test_same_features(tmp_path, content):
    edges, features = write(tmp_path / "e.csv", "0,1\n"), write(tmp_path / "f.csv", content)
    converted = convert_files(tmp_path / "out", edges=edges, features=features)
    assert np.array_equal(converted.features["feat"], [[0.5, 1], [-2.25, 0]])
