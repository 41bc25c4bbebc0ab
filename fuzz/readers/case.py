"""Runs one case: mutates one of a seed's files, and uses them as a user would."""

import json
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from random import Random
from typing import NamedTuple

from fuzz.readers.containers import mutate
from roundel import RoundelError
from tests.support.models.packages import write_folder

#: A message is for reading, so it cannot quote a whole file.
_LONGEST_MESSAGE = 4000


class Seed(NamedTuple):
    #: The contents by path. Each file is equally likely to be mutated.
    files: Mapping[str, bytes]
    #: Uses the files, and is called in a folder that holds them.
    use: Callable[[], object]
    #: More files, which are never mutated.
    beside: Mapping[str, bytes] = {}


def written_files(pattern: str) -> dict[str, bytes]:
    """Returns the contents of the current folder's files that match."""
    return {path.as_posix(): path.read_bytes() for path in sorted(Path().glob(pattern))}


def as_json(document: object) -> bytes:
    return json.dumps(document, indent=1).encode()


def attempt(seeds: Sequence[Seed], number: int, folder: Path) -> str:
    """Returns "accepted" or "refused". Any exception is a fault. `number` seeds the case."""
    rng = Random(number)
    seed = rng.choice(seeds)
    name = rng.choice(list(seed.files))
    changed = {name: mutate(name, seed.files[name], rng)}
    shutil.rmtree(folder, ignore_errors=True)
    write_folder(folder, {**seed.beside, **seed.files, **changed})
    with chdir(folder), warnings.catch_warnings(action="ignore"):
        # Other warnings are meant for users, but those of NumPy's arithmetic are not.
        warnings.filterwarnings("error", category=RuntimeWarning, module="roundel|numpy")
        try:
            seed.use()
        except RoundelError as error:
            if not 0 < len(str(error)) <= _LONGEST_MESSAGE:
                raise AssertionError(f"a message has {len(str(error))} characters") from error
            return "refused"
    return "accepted"
