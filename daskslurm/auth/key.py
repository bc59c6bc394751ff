"""The owner's key is made on first use, and read only while it is private."""

import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from daskslurm import text
from daskslurm.errors import DaskSlurmError

_FORMAT = re.compile(rb"daskslurm-key-1 ([0-9a-f]{64})\s*")


def key_path(home: Path) -> Path:
    # A directory of its own is private even where the home is one that a group shares.
    return home / "auth" / "key"


def read_key(home: Path) -> bytes:
    path = key_path(home)
    shown = text.path(path)
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            content = file.read(200)
        directory = path.parent.stat()
    except OSError as error:
        fix = "run as the account that started the cluster, with the same DASKSLURM_HOME as its job"
        raise DaskSlurmError(f"cannot read the key {shown}: {error.strerror}", fix) from None
    if status.st_uid != os.geteuid():
        raise DaskSlurmError(f"the key {shown} is another account's", "set DASKSLURM_HOME to your own directory")
    if status.st_mode & 0o077:
        fix = "delete it to have a new one made, or `chmod 600` it if nobody can have read it"
        raise DaskSlurmError(f"the key {shown} is open to other accounts", fix)
    if directory.st_mode & 0o022:
        cause = f"other accounts can replace the key {shown}"
        raise DaskSlurmError(cause, f"run `chmod 700 {text.path(path.parent)}`")
    if not (match := _FORMAT.fullmatch(content)):
        raise DaskSlurmError(f"the key {shown} is damaged", "delete it, and the next cluster makes a new one")
    return bytes.fromhex(match[1].decode())


def ensure_key(home: Path) -> bytes:
    path = key_path(home)
    if not os.path.exists(path):
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
                draft.write(f"daskslurm-key-1 {secrets.token_hex(32)}\n")
                draft.flush()
                os.fsync(draft.fileno())
                # A link appears whole and never replaces, so all who race end up with one key.
                with suppress(FileExistsError):
                    os.link(draft.name, path)
        except OSError as error:
            cause = f"cannot create the key {text.path(path)}: {error.strerror}"
            raise DaskSlurmError(cause, "set DASKSLURM_HOME to a writable directory that all nodes see") from None
    return read_key(home)
