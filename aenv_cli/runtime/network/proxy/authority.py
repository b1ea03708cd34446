"""The certificate authority that guests trust, and the certificates that the proxy shows them."""

import hashlib
import os
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_BEGIN, _END = datetime(2020, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)
_LEAF_DAYS = 30
_USAGES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement"),
    *("key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


class Authority:
    """Its key follows from a seed. So it is stored nowhere, and the nodes of a cluster have the same one."""

    def __init__(self, seed: bytes) -> None:
        self._key = ec.derive_private_key(1 + int.from_bytes(seed[:31]), ec.SECP256R1())
        self._key_id = x509.SubjectKeyIdentifier.from_public_key(self._key.public_key())
        self.name = f"aenv egress proxy {self._key_id.digest.hex()[:16]}"
        self._subject = _named(self.name)
        self._leaf_key = ec.generate_private_key(ec.SECP256R1())

    def certificate(self) -> bytes:
        builder = (
            x509.CertificateBuilder(self._subject, self._subject, self._key.public_key())
            .serial_number(1 + int.from_bytes(hashlib.sha256(self._key_id.digest).digest()[:8]))
            .not_valid_before(_BEGIN)
            .not_valid_after(_END)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage("key_cert_sign"), critical=True)
            .add_extension(self._key_id, critical=False)
        )
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)

    def context_for(self, name: str, protocol: str) -> ssl.SSLContext:
        """A server's context for one name alone, so that no client reuses its connection for another."""
        now, key = datetime.now(UTC), self._leaf_key
        issuer = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(self._key_id)
        builder = (
            x509.CertificateBuilder(self._subject, _named(name[-64:]), key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=_LEAF_DAYS))
            .not_valid_after(now + timedelta(days=_LEAF_DAYS))
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage("digital_signature"), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(issuer, critical=False)
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([protocol])
        # `ssl` loads keys only from files.
        with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
            file.write(builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM))
            file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _usage(only: str) -> x509.KeyUsage:
    return x509.KeyUsage(**{usage: usage == only for usage in _USAGES})
