"""One try: some sound files, one of which is damaged, and what a user would do with them."""

import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from random import Random
from typing import NamedTuple

from fuzz.readers.containers import damaged
from roundel import RoundelError
from tests.support.models.packages import write_folder

#: A message is for reading, so it cannot quote a whole file.
_LONGEST_MESSAGE = 4000


class Original(NamedTuple):
    #: By their paths. Each is as likely to be damaged as the others.
    files: Mapping[str, bytes]
    #: Is called in a folder that holds the files.
    use: Callable[[], object]
    #: More files, which are never damaged.
    beside: Mapping[str, bytes] = {}


def attempt(originals: Sequence[Original], number: int, folder: Path) -> str:
    """Returns "accepted" or "refused". Any exception is a fault. The number decides everything."""
    rng = Random(number)
    original = rng.choice(originals)
    name = rng.choice(list(original.files))
    changed = {name: damaged(name, original.files[name], rng)}
    shutil.rmtree(folder, ignore_errors=True)
    write_folder(folder, {**original.beside, **original.files, **changed})
    with chdir(folder), warnings.catch_warnings(action="ignore"):
        # Other warnings are meant for users, but those of NumPy's arithmetic are not.
        warnings.filterwarnings("error", category=RuntimeWarning, module="roundel|numpy")
        try:
            original.use()
        except RoundelError as error:
            if not 0 < len(str(error)) <= _LONGEST_MESSAGE:
                raise AssertionError(f"a message has {len(str(error))} characters") from error
            return "refused"
    return "accepted"
