"""The handshake is a mutual challenge over any byte stream.

    caller   -> MAGIC, VERSION, nonce
    listener -> MAGIC, VERSION, nonce
    caller   -> proof
    listener -> proof, or zeros to refuse

The caller proves itself first, so a stranger who connects is given nothing that depends on the key.
"""

import asyncio
import hmac
import secrets
from collections.abc import Awaitable, Callable

MAGIC = b"DASKSLURM"
VERSION = b"\x01"
NONCE_SIZE = PROOF_SIZE = 32
OPENING_SIZE = len(MAGIC + VERSION) + NONCE_SIZE
TIMEOUT = 30.0

Read = Callable[[int], Awaitable[bytes]]
Write = Callable[[bytes], Awaitable[None]]


class AuthenticationError(Exception):
    """The other end failed to authenticate. Trying again will not help."""


def _proof(key: bytes, role: bytes, caller_nonce: bytes, listener_nonce: bytes, address: str) -> bytes:
    return hmac.digest(key, MAGIC + VERSION + role + caller_nonce + listener_nonce + address.encode(), "sha256")


def _nonce_of(opening: bytes) -> bytes:
    if len(opening) != OPENING_SIZE or not opening.startswith(MAGIC):
        raise AuthenticationError("it does not speak daskslurm's handshake")
    if not opening.startswith(MAGIC + VERSION):
        raise AuthenticationError("it speaks another version of daskslurm's handshake")
    return opening[-NONCE_SIZE:]


async def call(read: Read, write: Write, key: bytes, address: str, timeout: float = TIMEOUT) -> None:
    """Prove ourselves to the listener at `address`, and have it prove itself."""
    async with asyncio.timeout(timeout):
        ours = secrets.token_bytes(NONCE_SIZE)
        await write(MAGIC + VERSION + ours)
        theirs = _nonce_of(await read(OPENING_SIZE))
        await write(_proof(key, b"C", ours, theirs, address))
        if not hmac.compare_digest(await read(PROOF_SIZE), _proof(key, b"L", ours, theirs, address)):
            raise AuthenticationError("it holds another key, or listens on another address")


async def answer(read: Read, write: Write, key: bytes, address: str, timeout: float = TIMEOUT) -> None:
    """Have a caller prove itself to us, the listener at `address`, and prove ourselves."""
    async with asyncio.timeout(timeout):
        opening = await read(OPENING_SIZE)
        ours = secrets.token_bytes(NONCE_SIZE)
        if opening.startswith(MAGIC):  # A caller of another version learns ours, and can say so.
            await write(MAGIC + VERSION + ours)
        theirs = _nonce_of(opening)
        if not hmac.compare_digest(await read(PROOF_SIZE), _proof(key, b"C", theirs, ours, address)):
            await write(bytes(PROOF_SIZE))
            raise AuthenticationError("it holds another key, or called another address")
        await write(_proof(key, b"L", theirs, ours, address))
