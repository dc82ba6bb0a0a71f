"""x"""


def configure(p):
    pass


def describe(p):
    return (p / "metadata.yaml").read_text()
