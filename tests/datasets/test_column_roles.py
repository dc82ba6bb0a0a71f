"""Columns get the role that their names and values show together, or the user is asked."""

import random

import numpy as np
import pytest

from tests.datasets.files import labels_of

NODES = "--edges e.csv --features n.csv"


def table(header, rows):
    return "".join(",".join(map(str, row)) + "\n" for row in [[header]] * bool(header) + list(rows))


def write_nodes(command, header, row, count=30):
    ring = ((i, (i + 1) % count) for i in range(count))
    rows = ((i, *row(i)) for i in range(count))
    command.write(e_csv=table("src,dst", ring), n_csv=table(f"id,{header}", rows))


def write_edges(command, header, row):
    """Writes more rows than a sample holds. `row` takes a row's number and `randrange`."""
    draw = random.Random(0).randrange
    rows = [row(i, draw) for i in range(1500)]
    command.write(e_csv=table(header, rows))
    return rows


def ends_of(converted):
    ids = converted.ids or range(converted.num_nodes)
    return [(ids[u], ids[v]) for u, v in converted.edges]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("u,v,valid_from,valid_to", lambda i, r: (r(60), r(60), 1990 + r(9), 2000 + r(9))),
        ("u,v,src_degree,dst_degree", lambda i, r: (r(60), r(60), r(9), r(9))),
        ("a,b,start_lat,end_lat", lambda i, r: (r(60), r(60), r(9) + 0.5, r(9) + 0.5)),
        ("payer,payee,from_bank,to_bank", lambda i, r: (f"a{r(60)}", f"a{r(60)}", r(5), r(5))),
        ("src_ip,dst_ip,src_port,dst_port", lambda i, r: (f"h{r(60)}", f"h{r(60)}", r(99), r(99))),
        ("", lambda i, r: (i // 20, r(10**5), 1 + r(60))),
        ("", lambda i, r: (i, i + 1, r(10**4))),
        ("", lambda i, r: (r(15_000), r(15_000), 1_600_000_000 + i)),
        ("a,b,count", lambda i, r: (i // 20, r(10**5), 1 + r(60))),
        ("", lambda i, r: (f"u{i // 20}", f"u{r(10**5)}", "xy"[r(2)])),
    ],
)
def test_ordinary_edges_need_no_option(command, header, row):
    rows = write_edges(command, header, row)
    assert ends_of(command.convert("--edges e.csv")) == [row[:2] for row in rows]


@pytest.mark.parametrize(
    ("header", "row", "ends"),
    [
        ("tx_id,payer_id,payee_id", lambda i, r: (i, r(60), r(60)), (1, 2)),
        ("tx_id,account_id,shop_id", lambda i, r: (f"t{i}", f"a{r(60)}", f"s{r(5)}"), (1, 2)),
        ("", lambda i, r: (i, r(15_000), r(15_000)), (1, 2)),
        ("", lambda i, r: (1_600_000_000 + i // 3, r(15_000), r(15_000)), (1, 2)),
        ("", lambda i, r: (r(15_000), r(200), r(15_000)), (0, 2)),
        ("from_bank,to_bank,a1,a2", lambda i, r: (r(5), r(5), r(60), r(60)), (2, 3)),
        ("count,no,a,b", lambda i, r: (r(3), i, f"n{r(60)}", f"n{r(60)}"), (2, 3)),
        ("step,u,v", lambda i, r: (r(50), r(60), r(60)), (1, 2)),
        ("id,parent_id,depth", lambda i, r: (i + 1, i // 2, r(5)), (0, 1)),
    ],
)
def test_doubtful_ends_are_asked_for_with_the_likeliest_first(command, header, row, ends):
    rows = write_edges(command, header, row)
    advice = ["--edge-columns", *(header.split(",")[i] if header else str(i + 1) for i in ends)]
    converted = command.follow("--edges e.csv", " ".join(advice))
    assert ends_of(converted) == [(row[ends[0]], row[ends[1]]) for row in rows]
    command.refuse("--edges e.csv")
    assert command.suggestions()[0] == advice


def test_sorted_triples_are_not_read_as_edges_to_relations(command):
    write_edges(command, "", lambda i, r: (i // 5, r(200), r(15_000)))
    command.follow("--edges e.csv", "--edge-columns 1 3")


def test_dicts_from_networkx_are_named(command):
    command.write(e_txt="".join(f"{i} {i + 1} {{'weight': 0.{i}}}\n" for i in range(9)))
    assert "NetworkX" in command.refuse("--edges e.txt")
    assert len(command.follow("--edges e.txt", "--ignore-columns 3 4").edges) == 9


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("is_dev", lambda i: [i % 2]),
        ("train,bus", lambda i: [i % 2, 1 - i % 2]),
        ("training,test", lambda i: [i % 2, int(i % 3 == 0)]),
        ("training,test,model", lambda i: [int(i == 3), int(i == 7), i % 2]),
    ],
)
def test_features_with_the_names_of_sets_stay_features(command, header, row):
    write_nodes(command, f"{header},label", lambda i: [*row(i), i % 3])
    assert command.convert(NODES).features["feat"] == [row(i) for i in range(30)]


def test_disjoint_train_and_test_columns_are_sets(command):
    write_nodes(command, "is_train,is_test,a,label", lambda i: [i < 9, i > 25, 0.5, i % 3])
    assert command.convert(NODES).sets["test_set"]["seeds"] == [26, 27, 28, 29]


def test_y_is_the_label_before_a_category(command):
    write_nodes(command, "y,category,a", lambda i: [i % 2, i % 5, 0.5])
    converted = command.convert(NODES)
    assert labels_of(converted) == {i: i % 2 for i in range(30)}
    assert converted.features["feat"] == [[i % 5, 0.5] for i in range(30)]


def test_a_category_is_a_feature_beside_a_file_of_labels(command):
    write_nodes(command, "category,a", lambda i: [i % 5, 0.5])
    command.write(y_npy=np.arange(30) % 2)
    features = command.convert(f"{NODES} --labels y.npy").features
    assert features["feat"] == [[i % 5, 0.5] for i in range(30)]


def test_a_sorted_category_is_kept(command):
    write_nodes(command, "a,country", lambda i: [0.5, "DE" if i < 1100 else "FR"], count=1200)
    assert command.convert(NODES).features["country"] == [[0]] * 1100 + [[1]] * 100


def test_whole_quantities_are_not_rounded_as_labels(command):
    write_nodes(command, "label", lambda i: [20_000_001 + i])
    converted = command.convert("--edges e.csv --labels n.csv --regression")
    assert labels_of(converted) == {i: 20_000_001 + i for i in range(30)}


@pytest.mark.parametrize("cell", [lambda i: '"[20000001, 1]"', lambda i: 20_000_001 if i else 0.5])
def test_whole_numbers_are_not_rounded_in_lists_or_among_fractions(command, cell):
    write_nodes(command, "v", lambda i: [cell(i)])
    assert command.follow(NODES, "--dtype float64").features["feat"][1][0] == 20_000_001


@pytest.mark.parametrize(("edges_from", "labels_from"), [(0, 1), (1, 0)])
def test_labels_that_count_from_another_id_are_refused(command, edges_from, labels_from):
    command.write(
        e_csv=table("src,dst", ((edges_from + i, edges_from + i + 1) for i in range(29))),
        y_csv=table("id,label", ((labels_from + i, i % 3) for i in range(30))),
    )
    assert "start and end one" in command.refuse("--edges e.csv --labels y.csv")
    assert command.follow("--edges e.csv --labels y.csv", "--allow-disconnected").num_nodes == 31
