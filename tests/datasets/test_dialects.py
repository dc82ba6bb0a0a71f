"""A random graph in a random dialect converts exactly, at once or by following the errors."""

import csv
import io
import random

import pytest

ID_STYLES = [
    str,
    lambda i: str(i + 1),
    lambda i: str(10**15 + 7919 * i),
    "{:04}".format,
    "n{}".format,
    lambda i: f"{i * 2654435761 % 2**32:x}z",
    lambda i: (
        "".join("bdé"[int(d)] + "ao"[i % 2] for d in f"{i % 3}{i // 3 % 3}{i // 9 % 3}")
        + "x" * (i // 27)
    ),
    lambda i: f'Doe, "J" {chr(0x4E00 + i)}',
]
END_NAMES = [
    ("src", "dst"),
    ("Source", "Target"),
    ("from_id", "to_id"),
    ("u", "v"),
    ("who", "whom"),
]


def as_text(rng, columns, has_header):
    """Writes named columns as some program might. Returns the bytes, and the true options."""
    delimiter = rng.choice(",;\t| ")
    has_comma = delimiter in ";\t" and rng.random() < 0.4
    rows = [
        [
            str(cell).replace(".", ",") if has_comma and isinstance(cell, float) else cell
            for cell in row
        ]
        for row in zip(*columns.values(), strict=True)
    ]
    end, text = rng.choice(["\n", "\r\n"]), io.StringIO()
    text.write(rng.choice(["", "", f"# A comment, or two{end}", end]))
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=delimiter, lineterminator=end, quoting=quoting)
    writer.writerows([list(columns)] * has_header + rows)
    truth = [["--header" if has_header else "--no-header"], ["--delimiter", delimiter]]
    truth += [["--delimiter", ";"]] * (len(columns) == 1)
    content = text.getvalue().removesuffix(rng.choice(["", end]))
    return content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])), [
        *truth,
        ["--comma", "decimal"],
    ]


def shuffled(rng, columns):
    return dict(rng.sample(list(columns.items()), len(columns)))


def ways_to_say(option, columns, *names):
    return [[option, *names], [option, *(str(list(columns).index(name) + 1) for name in names)]]


def check(command, seed):
    rng = random.Random(seed)
    count, style = rng.choice([5, 12, 60, 60, 1500]), rng.randrange(len(ID_STYLES))
    ids = list(map(ID_STYLES[style], range(count)))
    edges = [(rng.choice(ids), rng.choice(ids)) for _ in range(rng.choice([2, 4]) * count)]
    if rng.random() < 0.3:
        edges.sort(key=lambda edge: ids.index(edge[0]))
    ends, has_header = rng.choice(END_NAMES), rng.random() < 0.7
    columns = dict(zip(ends, zip(*edges, strict=True), strict=True))
    extras = {
        "weight": [rng.randrange(1, 400) / 8 + 1 / 16 for _ in edges],
        "time": [1_700_000_000 + rng.randrange(10**6) for _ in edges],
        "no": list(range(len(edges))),
        "count": [rng.randrange(1, 4) for _ in edges],
    }
    if count < 60:  # Among so few nodes, nothing tells small numbers from ids.
        del extras["no"], extras["count"]
    extras = dict(rng.sample(list(extras.items()), rng.randrange(3)))
    columns = shuffled(rng, columns | extras)
    # Only names such as src can say that the destination comes first.
    if list(columns).index(ends[0]) > list(columns).index(ends[1]) and (
        not has_header or ends in END_NAMES[3:]
    ):
        ends, edges = ends[::-1], [edge[::-1] for edge in edges]
    content, truth = as_text(rng, columns, has_header)
    command.write(e_txt=content)
    truths = {"e.txt": truth + ways_to_say("--edge-columns", columns, *ends)}
    arguments = ["--edges", "e.txt"]

    values = {name: [rng.randrange(999) / 8 + 1 / 16] for name in ids}
    if has_nodes := rng.random() < 0.6:
        has_ids = style > 1 or rng.random() < 0.5
        order, key = (
            rng.sample(ids, count) if has_ids else ids,
            rng.choice(["id", "paper_id", "key"]),
        )
        columns = shuffled(
            rng, {"size": [values[name][0] for name in order]} | ({key: order} if has_ids else {})
        )
        content, truth = as_text(rng, columns, rng.random() < 0.7)
        command.write(n_txt=content)
        truths["n.txt"] = truth + (ways_to_say("--id-column", columns, key) if has_ids else [])
        arguments += ["--features", "n.txt"]

    true = [["--for", name, *words] for name, own in truths.items() for words in own]
    true += [["--first-id", str(style)], *truths["e.txt"] * (not has_nodes)]
    while not (converted := command.attempt(arguments)):
        right = [words for words in command.suggestions() if words in true]
        assert right, command.error
        arguments += right[0]
        true.remove(right[0])

    names = list(map(str, converted.ids or range(converted.num_nodes)))
    assert [(names[u], names[v]) for u, v in converted.edges] == edges
    if has_nodes:
        assert dict(zip(names, converted.features.pop("feat"), strict=True)) == values
    assert sorted(converted.features.values()) == sorted(
        [[v] for v in own] for own in extras.values()
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_few_dialects(command, seed):
    check(command, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(12, 150), 324, 387, 648, 663, 671])
def test_many_dialects(command, seed):
    check(command, seed)
