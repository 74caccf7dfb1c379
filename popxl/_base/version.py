"""Which popxl this is: its version, and where its files are."""

import os

__version__ = "0.1.0"

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
