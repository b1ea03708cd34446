"""Encrypting values under the master key, with AES-SIV.

Equal values of one owner are sealed alike. So sandboxes with the same rules can share spare machines.
"""

import base64
import hmac

from aenv_cli.errors import CorruptData


class Sealer:
    """`cryptography` is imported at the first use, since most nodes have no secret."""

    def __init__(self, master_key: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV

        self._cipher = AESSIV(hmac.digest(master_key, b"values", "sha512"))
        self.authority_seed = hmac.digest(master_key, b"authority", "sha256")

    def seal(self, value: str, owner: str) -> str:
        """It opens only for the same `owner`, so a sealed value cannot be copied to another record."""
        return base64.b64encode(self._cipher.encrypt(value.encode(), [owner.encode()])).decode()

    def unseal(self, sealed: str, owner: str) -> str:
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher.decrypt(base64.b64decode(sealed), [owner.encode()]).decode()
        except (InvalidTag, ValueError):
            raise CorruptData(
                f"cannot decrypt {owner}: it was not sealed with this node's key",
                hint="restore the file secret_key, or give the value again",
            ) from None
