"""Importing this lets a module that exists only as `<name>.cpp` be imported, as its stand-in."""

import hashlib
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

# Different ops have the same name and factory, so a stand-in is also chosen by the C++ itself.
_STAND_INS = {
    (
        "rotary_pos_embed_binding",
        "e334cc3fb1b10c5774ea344f2c38da46a3f85c1e647a307905a6b62f56796e5f",
    ): "cppimport._rotary_pos_embed",
}


def _digest(folder: Path) -> str:
    """Return the SHA-256 of a folder's C++. Hidden files are left over from real builds."""
    sources = sorted(folder.glob("[!.]*.[ch]pp"))
    text = b"".join(source.read_bytes() for source in sources)
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()


class _StandInLoader(Loader):
    def __init__(self, source: Path) -> None:
        self._source = source

    def exec_module(self, module: ModuleType) -> None:
        source = self._source
        name = _STAND_INS.get((source.stem, _digest(source.parent)))
        if name is None:
            is_edited = any(source.stem == known for known, _ in _STAND_INS)
            raise ImportError(
                f"{source} is C++, which popxl does not compile. "
                + ("The built-in op of that name was written for other C++. " if is_edited else "")
                + f"Write {source.stem}.py beside it: define the op with `popxl.custom_op`, and "
                "give the module a factory of the same name that returns `cppimport.add_op(graph, "
                "inputs, outputs, op)`. See docs/applications.md in popxl.",
                name=module.__name__,
                path=str(source),
            )
        stand_in = importlib.import_module(name)
        vars(module).update({key: getattr(stand_in, key) for key in stand_in.__all__})


class _CppFinder:
    """An import finder. It comes last, so a `<name>.py` anywhere on the path wins."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        for folder in sys.path if path is None else path:
            source = Path(folder, f"{fullname.rpartition('.')[2]}.cpp").absolute()
            if os.path.isfile(source):
                return spec_from_file_location(fullname, source, loader=_StandInLoader(source))
        return None


sys.meta_path.append(_CppFinder())
