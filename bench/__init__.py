"""Benchmarks. Importing this package makes the checkout importable without installing it."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE_FOLDERS = (str(ROOT), str(ROOT / "kernels"))

sys.path[:0] = [folder for folder in SOURCE_FOLDERS if folder not in sys.path]
