"""What `popxl-chat` and the examples' command lines share."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from popxl_models._settings import InputError, read_text
from popxl_models._tokenizer import Tokenizer


def positive(text: str) -> int:
    """Parse a count, as a `type` of argparse."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def run_script(main: Callable[[], object]) -> None:
    """Call `main`, and show what the user can put right as one message, without a traceback."""
    try:
        main()
    except BrokenPipeError:  # The reader has left, as `head` does. Flushing at exit must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (InputError, OSError, MemoryError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def read_tokens(path: str | os.PathLike[str], tokenizer: Tokenizer) -> np.ndarray:
    """Return the tokens of a UTF-8 text file, without its byte order mark and carriage returns."""
    text = read_text(Path(path))
    if "\0" in text:
        raise InputError(f"'{path}' has NUL characters, so it is not plain text. Save it as UTF-8.")
    return np.array(tokenizer.encode(text), np.int32)
