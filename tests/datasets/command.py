"""Runs `featstore convert` as a user does, who follows what its errors say."""

import shlex
import shutil

from tests.datasets.files import read_converted, write


class Command:
    def __init__(self, folder, capsys):
        self.folder, self.out, self._capsys = folder, folder / "out", capsys
        self.printed = self.error = ""

    def write(self, **files):
        """Writes `e_csv="..."` as e.csv."""
        for name, content in files.items():
            write(self.folder / ".".join(name.rsplit("_", 1)), content)

    def attempt(self, arguments):
        """Returns the dataset, or None after an error."""
        from featstore.cli import main

        shutil.rmtree(self.out, ignore_errors=True)
        words = shlex.split(arguments) if isinstance(arguments, str) else arguments
        status = main(["convert", "--out", "out", *words])
        self.printed, self.error = self._capsys.readouterr()
        assert (len(self.error.splitlines()), self.out.exists()) == (status, not status)
        return None if status else read_converted(self.out)

    def convert(self, arguments):
        converted = self.attempt(arguments)
        assert converted, self.error
        return converted

    def refuse(self, arguments):
        assert not self.attempt(arguments), self.printed
        return self.error

    def suggestions(self):
        """Returns the arguments of each option in the last error, as a shell would split them."""
        found = []
        for text in self.error.split(", say ")[1:]:
            words = shlex.shlex(text, posix=True, punctuation_chars=";")
            words.whitespace_split, words.commenters, arguments = True, "", []
            while words.state is not None and (word := words.get_token()) is not None:
                if word == ";" and arguments[-1] != "--delimiter":
                    break
                arguments.append(word)
            found.append(arguments)
        return found

    def follow(self, arguments, advice):
        """Checks that the error suggests `advice`, and converts with it."""
        self.refuse(arguments)
        assert shlex.split(advice) in self.suggestions(), self.error
        return self.convert(f"{arguments} {advice}")
