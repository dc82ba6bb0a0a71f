"""Where files do not settle how to read them, `convert` stops and names the option that does."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.datasets.files import labels_of
from tests.support.processes import ROOT

PATH = "u,v\n0,1\n1,2\n2,3\n"
NODES = "--edges e.csv --features n.csv"
LABELS = "--edges e.csv --labels y.csv"


def named(converted):
    ids = converted.ids or range(converted.num_nodes)
    return " ".join(f"{ids[u]}>{ids[v]}" for u, v in converted.edges)


@pytest.mark.parametrize(
    ("text", "advice", "edges"),
    [
        ("from,to,load\n,,tons\nx,y,7.5\ny,z,1.25\nz,x,2\n", "--skip-lines 2", "x>y y>z z>x"),
        ("src,dst,n\nx,y,5\ny,z,6\nGrand total,2 links,11\n", "--skip-lines 4", "x>y y>z"),
        ("src,dst\nx,y\ny,z\nsum,x\n", "--no-footer", "x>y y>z sum>x"),
        ("src,dst\nx,y\ny,z\nsrc,dst\nz,x\n", "--skip-lines 4", "x>y y>z z>x"),
        ("3 4\n0 1\n1 2\n2 0\n0 2\n", "--skip-lines 1", "0>1 1>2 2>0 0>2"),
        ("3 4\n0 1\n1 2\n2 0\n0 2\n", "--no-header", "3>4 0>1 1>2 2>0 0>2"),
        ("0,1,oops\n1,2,0.5\n2,3,1.5\n", "--header", "1>2 2>3"),
        ("gene1,gene2\nbrca1,gene17\ngene17,tp53\n", "--header", "brca1>gene17 gene17>tp53"),
        ("Made by,Ann\n\nsource,target\nx,y\ny,z\n", "--skip-lines 1", "x>y y>z"),
        ('"from" "to"\n"1" 5 6\n"2" 6 7\n', "--header", "5>6 6>7"),
        ("id_a,role,film\nann,cook,m1\nbob,cook,m1\n", "--edge-columns id_a film", "ann>m1 bob>m1"),
        ("id1,id2\nid3,id4\nid5,id6\n", "--no-header", "id1>id2 id3>id4 id5>id6"),
        ("dst,src,values\n1,2,.1,.2,.3\n2,3,.4,.5,.6\n", "--skip-lines 1", "1>2 2>3"),
        ("src,dst,wei\n1,2,5\n2,3,123456789012345678901\n", "--allow-rounding", "1>2 2>3"),
        ("900,1,2\n901,2,3\n902,3,1\n", "--edge-columns 2 3", "1>2 2>3 3>1"),
        ("0.5,1,2\n1.5,2,3\n", "--edge-columns 2 3", "1>2 2>3"),
        ("user_id,item_id\n1,1\n1,2\n", "--edge-columns user_id item_id", "1>1 1>2"),
        ("0 1 2 3\n1 2 3 0\n", "--transposed", "0>1 1>2 2>3 3>0"),
        ("0 1 7 8\n1 2 3 0\n", "--edge-columns 1 2", "0>1 1>2"),
        ("a|1;b|2\nb|2;c|3\n", "--delimiter ';'", "a|1>b|2 b|2>c|3"),
        ("src,dst\nx,é\né,y\n".encode("cp1252"), "--encoding cp1252", "x>é é>y"),
    ],
)
def test_the_suggested_option_gives_the_edges(command, text, advice, edges):
    command.write(e_csv=text)
    command.refuse("--edges e.csv")
    assert command.printed.count("The first rows, as they were read:") == 1
    assert named(command.follow("--edges e.csv", advice)) == edges


@pytest.mark.parametrize(
    ("text", "options", "edges"),
    [
        (
            "kiwi fig\nfig 12\n12 7\n7 kiwi\n",
            "--no-header --string-ids",
            "kiwi>fig fig>12 12>7 7>kiwi",
        ),
        ("7,8\n1,2\n", "--header", "1>2"),
        (":START_ID,role,:END_ID\nann,cook,m1\nbob,chef,m1\n", "", "ann>m1 bob>m1"),
        ("src,dst,closed\n1,2,2020-01-01\n2,3,\n", "", "1>2 2>3"),
        ("src,dst,day\n1,2,31.01.2020\n2,3,01.02.2020\n", "", "1>2 2>3"),
        ("u,v,start,end\n1,2,10,20\n2,3,30,40\n", "", "1>2 2>3"),
        ("to_date,from_date,dst,src\n5,6,1,2\n7,8,2,3\n", "", "2>1 3>2"),
        ("src,dst,tags\n1,2,a;b\n2,3,c;d\n", "", "1>2 2>3"),
        ('src,dst\nApt # 5,"5"" disk"\n"x\ny", "a, b"\n', "", 'Apt # 5>5" disk x\ny>a, b'),
        ("Source,Target,Label,Weight\n1,2,,0.5\n2,3,,1.5\n", "", "1>2 2>3"),
    ],
)
def test_clear_files_and_explicit_options(command, text, options, edges):
    command.write(e_csv=text)
    assert named(command.convert(f"--edges e.csv {options}")) == edges


def test_ratings_beside_sorted_sources_are_no_ends(command):
    command.write(e_csv=np.array([[i // 100, 7 * i % 999, i % 9] for i in range(2000)]))
    assert list(command.convert("--edges e.csv").features) == ["column3"]


def test_an_option_may_be_for_one_file(command):
    command.write(e_csv="0,1\n1,2\n", n_csv="0,1,2,3\n5,5,5,5\n5,6,5,6\n5,7,5,7\n")
    assert len(command.follow(NODES, "--for n.csv --header").edges) == 2
    assert len(command.follow(f"{NODES} --header", "--for e.csv --no-header").edges) == 2
    assert "no such file" in command.refuse("--edges e.csv --for other.csv --header")
    assert "no column 'x', which --categorical" in command.refuse("--edges e.csv --categorical x")


def test_a_late_id_keeps_its_zeros(command, piece_sizes):
    command.write(e_csv="src,dst\n" + "7,8\n" * 2100 + "007,8\n")
    assert command.follow("--edges e.csv", "--string-ids").ids == ["007", "7", "8"]


def test_two_kinds_of_nodes_need_types(command):
    command.write(e_txt="% bip positive\n1 1\n2 1\n3 2\n")
    assert "--edges left:to:right=e.txt" in command.refuse("--edges e.txt")
    assert command.convert("--edges left:to:right=e.txt").num_nodes == 3


def test_ids_that_may_start_at_one(command):
    command.write(e_csv="1,2\n2,3\n", n_csv="0.5\n1.5\n2.5\n3.5\n", y_csv="0\n1\n1\n")
    assert command.follow(NODES, "--first-id 1").edges == [[0, 1], [1, 2]]
    assert command.follow(NODES, "--first-id 0").edges == [[1, 2], [2, 3]]
    converted = command.follow(LABELS, "--first-id 1")
    assert (converted.ids, labels_of(converted)) == ([1, 2, 3], {0: 0, 1: 1, 2: 1})


@pytest.mark.parametrize("first", [700, 3])
def test_labelled_nodes_need_edges(command, first):
    command.write(e_csv=PATH, y_csv=f"id,label,new_id\n{first},a,3\n710,b,2\n720,a,1\n730,b,0\n")
    assert "of its 4 labelled nodes has an edge" in command.refuse(LABELS)
    converted = command.follow(LABELS, "--for y.csv --id-column new_id")
    assert (converted.num_nodes, labels_of(converted)) == (4, {3: 0, 2: 1, 1: 0, 0: 1})
    command.follow(f"{LABELS} --id-column id", "--allow-disconnected")
    assert "isolated" in command.printed


def test_ids_must_meet_between_files(command):
    command.write(a_csv="src,dst\nu1,p\nu2,p\n", b_csv="src,dst\n1,q\n2,q\n")
    both = "--edges user:likes:post=a.csv --edges user:joins:club=b.csv"
    assert command.follow(both, "--allow-disconnected").num_nodes == 4
    command.write(n_csv="id,x\n1,0.5\n2,1.5\n")
    assert "none of its edges" in command.refuse("--edges a.csv --features n.csv --drop-unknown")


@pytest.mark.parametrize(
    "text",
    [
        "x,person\n0.5,2\n1.5,0\n2.5,3\n3.5,1\n",
        ",x,person\n0,0.5,2\n1,1.5,0\n2,2.5,3\n3,3.5,1\n",
    ],
)
def test_ids_in_an_unlikely_column_are_noticed(command, text):
    command.write(e_csv=PATH, n_csv=text)
    converted = command.follow(NODES, "--for n.csv --id-column person")
    assert (converted.ids, converted.features) == (
        [2, 0, 3, 1],
        {"feat": [[0.5], [1.5], [2.5], [3.5]]},
    )


def test_edges_to_unknown_nodes_are_dropped_on_request(command, piece_sizes):
    rows = "".join(f"{i % 3},{i % 5},{i}\n" for i in range(150))
    command.write(e_csv=f"src,dst,w\n{rows}", n_csv="id,x\n2,0.5\n1,1.5\n0,2.5\n")
    converted = command.follow(NODES, "--drop-unknown")
    kept = [i for i in range(150) if i % 5 < 3]
    assert named(converted) == " ".join(f"{i % 3}>{i % 5}" for i in kept)
    assert converted.features["w"] == [[i] for i in kept]
    assert "dropped 60 of 150 edges" in command.printed


@pytest.mark.parametrize("cells", [("n.d.", "n.d.", "n.d.", "1"), ("n.d.", "0", "1", "1")])
def test_a_word_among_numeric_labels(command, cells):
    command.write(e_csv=PATH, y_csv="id,y\n" + "".join(f"{i},{c}\n" for i, c in enumerate(cells)))
    known = {i: int(cell) for i, cell in enumerate(cells) if cell.isdigit()}
    assert labels_of(command.follow(LABELS, "--for y.csv --missing n.d.")) == known
    classes = command.follow(LABELS, "--for y.csv --categorical y").task["class_names"]
    assert classes == sorted(set(cells))


def test_which_of_several_columns_is_the_label(command):
    command.write(e_csv=PATH, y_csv="id,age,group\n0,31,1\n1,40,0\n2,22,2\n3,57,1\n")
    converted = command.follow(LABELS, "--for y.csv --label-column group")
    assert labels_of(converted) == {0: 1, 1: 0, 2: 2, 3: 1}


@pytest.mark.parametrize(
    ("cells", "meaning", "rows"),
    [
        (("1,250", "3,500"), "decimal", [[1.25], [3.5]]),
        (("1,250", "3,500"), "thousands", [[1250], [3500]]),
        (("1,250", "3,500"), "list", [[1, 250], [3, 500]]),
        (("1,5", "3"), None, [[1.5], [3]]),
        (("1.000,5", "2\xa0000"), None, [[1000.5], [2000]]),
        (("1,000.5", "2.5"), None, [[1000.5], [2.5]]),
        (("0.5,1.5", "2,-3"), None, [[0.5, 1.5], [2, -3]]),
        (("[0.5, 1]", "[2 3]"), None, [[0.5, 1], [2, 3]]),
    ],
)
def test_what_a_comma_means(command, cells, meaning, rows):
    command.write(e_csv="0,1\n", n_csv='id,x\n0,"{}"\n1,"{}"\n'.format(*cells))
    advice = f"--for n.csv --comma {meaning}"
    converted = command.follow(NODES, advice) if meaning else command.convert(NODES)
    assert converted.features["feat"] == rows


@pytest.mark.parametrize(("comma", "value"), [("decimal", 1250), ("thousands", 1.25)])
def test_what_a_point_means_between_semicolons(command, comma, value):
    command.write(e_csv="src;dst;n\n0;1;7\n1;2;1.250\n")
    assert command.follow("--edges e.csv", f"--comma {comma}").features == {"n": [[7], [value]]}


def test_an_error_quotes_the_cell_as_the_file_has_it(command):
    command.write(e_csv=PATH, n_csv="id\twords\n0\t4,8,15\n1\t16,23\n2\t1,2\n3\t4,2\n")
    assert "n.csv, line 3: '16,23' in column 'words'" in command.refuse(NODES)


def test_missing_values_get_the_fill_that_is_stated(command):
    command.write(e_csv="src,dst,w\n0,1,\n1,2,7\n", n_csv="0.5,NA\n,\nnan,-999\n1.5,2.5\n")
    command.refuse(NODES)
    assert ["--for", "n.csv", "--fill", "0"] in command.suggestions()
    converted = command.convert(f"{NODES} --fill -1 --missing -999")
    assert converted.features == {
        "feat": [[0.5, -1], [-1, -1], [-1, -1], [1.5, 2.5]],
        "w": [[-1], [7]],
    }
    assert "filled 5 cells of 'feat' with -1" in command.printed


def test_names_that_look_alike_are_pointed_out(command):
    command.write(e_csv="src,dst\nzo\xeb,ann\nann,zoe\u0308\n")
    assert command.convert("--edges e.csv").num_nodes == 3
    assert "look alike, and are kept apart" in command.printed


@pytest.mark.parametrize("name", ["$(touch x); `y` it's", "--overwrite", "2", "a\x1b[2Jb"])
def test_a_name_stays_text_in_a_suggestion(command, name):
    command.write(e_csv=PATH)
    (command.folder / "my $y.csv").write_text(f"id,age,{name}\n0,31,5\n1,40,6\n2,22,5\n3,57,5\n")
    arguments = ["--edges", "e.csv", "--labels", "my $y.csv", "--for", "my $y.csv", "--header"]
    command.refuse(arguments)
    assert "\x1b" not in command.printed + command.error
    advice = command.error.rstrip().rpartition(", say ")[2]
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {advice}"], text=True)
    assert labels_of(command.convert(arguments + words.splitlines())) == {0: 5, 1: 6, 2: 5, 3: 5}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("y.json", '{"0": 1, "1": 0}', "is a JSON document"),
        ("y.txt", '[{"id": 0, "label": 1}]', "is a JSON document"),
        ("y.jsonl", '{"y": 1}\n{"y": 0}\n{"y": 1,}\n', "y.jsonl, line 3: JSON"),
        ("y.txt", '<?xml version="1.0"?>\n<graphml/>', "is XML"),
        ("y.h5", b"\x89HDF\r\n\x1a\n", "HDF5"),
        ("y.csv", b"\x80\x04\x95\xff\x00\x01", "in a format that is not read"),
        ("y.csv", b"1" * (17 << 20), "a line of over 16 MiB"),
        ("y.csv", (b"1," * 100_001 + b"\n") * 3, "more than 100,000 columns"),
        ("y.npy", np.zeros((4, 2, 2)), "expected columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_read_is_named(command, name, content, message):
    command.write(e_csv=PATH, **{name.replace(".", "_"): content})
    assert message in command.refuse(f"--edges e.csv --labels {name}")


@pytest.mark.slow
def test_a_locale_without_accents(command):
    command.write(e_csv=PATH, y_csv="id,label\n0,crème\n1,brûlée\n")
    variables = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    variables["PYTHONPATH"] = f"{ROOT}{os.pathsep}{ROOT / 'kernels'}"
    words = [sys.executable, "-m", "featstore", "convert", "--out", "out", *LABELS.split()]
    assert b"cr\\xe8me" in subprocess.check_output(words, env=os.environ | variables)
