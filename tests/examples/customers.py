"""A small dataset, from tables such as a data scientist would export."""

import numpy as np

from featstore import cli

SEGMENTS = [f"customers_who_{verb}_within_the_last_year" for verb in ("left", "joined", "paid")]


def convert_customers(folder, *options):
    """Writes `folder / "data"`, from 300 customers whose `score` tells their `segment`."""
    rng = np.random.default_rng(0)
    nodes, edges = ["customer_id,income,score,segment"], ["source,target"]
    for i in range(300):
        segment = SEGMENTS[i % 3] if i % 5 else ""
        income, score = rng.normal(50_000, 15_000), rng.normal(i % 3 - 1, 0.2)
        nodes.append(f"C{i},{income:.2f},{score:.3f},{segment}")
        edges += [f"C{i},C{(i + 3 * step) % 300}" for step in rng.integers(1, 100, 4)]
    arguments = ["convert", "--undirected", "--out", str(folder / "data"), *options]
    for name, lines in {"features": nodes, "edges": edges}.items():
        (path := folder / f"{name}.csv").write_text("\n".join(lines))
        arguments += [f"--{name}", str(path)]
    assert cli.main(arguments) == 0
    return folder / "data"
