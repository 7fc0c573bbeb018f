"""The TLS certificate by which the sites know the coordinator, and the keys by which it knows them."""

import ipaddress
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
    load_ssh_public_key,
)

from lightning_lora.core.manifest import reporting_damage
from lightning_lora.errors import InputError

CERTIFICATE = "coordinator.crt"
COORDINATOR_KEY = "coordinator.key"
SITE_KEY = "site.key"
LOOPBACK = "127.0.0.1"

_VALIDITY = timedelta(days=730)
_CLOCK_DIFFERENCE = timedelta(days=1)


def write_certificate(folder: Path, host: str) -> None:
    """Write a new key, and a self-signed certificate for ``host`` and the loopback address. Sites trust it alone."""
    key = ec.generate_private_key(ec.SECP384R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "lightning-lora coordinator")])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_DIFFERENCE)
        .not_valid_after(now + _VALIDITY)
        .add_extension(x509.SubjectAlternativeName([_host_name(each) for each in {host, LOOPBACK}]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA384())
    )
    (folder / CERTIFICATE).write_bytes(certificate.public_bytes(Encoding.PEM))
    _write_secret(folder / COORDINATOR_KEY, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))


def write_site_key(site_folder: Path, coordinator_folder: Path, site: str) -> None:
    """Write a new private key into a site's folder, and its public key into the coordinator's."""
    key = ec.generate_private_key(ec.SECP384R1())
    _write_secret(site_folder / SITE_KEY, key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    path = _public_key_path(coordinator_folder, site)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n")


def require_site_credentials(folder: Path) -> None:
    """Raise ``InputError`` or ``OSError`` unless a site's key and its copy of the certificate can be read."""
    readers: dict[str, Callable[[bytes], object]] = {
        SITE_KEY: partial(load_ssh_private_key, password=None),
        CERTIFICATE: x509.load_pem_x509_certificate,
    }
    for name, read in readers.items():
        with reporting_damage(folder / name, "Copy it again from the folder that lightning-lora deploy wrote."):
            read((folder / name).read_bytes())


def read_public_keys(coordinator_folder: Path, sites: Sequence[str]) -> dict[bytes, str]:
    """Return each site's name by its public key. Raise ``InputError`` if two have the same key."""
    site_of_key: dict[bytes, str] = {}
    for site in sites:
        if (other := site_of_key.setdefault(read_public_key(coordinator_folder, site), site)) != site:
            raise InputError(
                f"{_public_key_path(coordinator_folder, site)} is also the key of {other}. Give each its own."
            )
    return site_of_key


def read_public_key(coordinator_folder: Path, site: str) -> bytes:
    """Return a site's public key, in the form in which Flower identifies a node."""
    path = _public_key_path(coordinator_folder, site)
    try:
        key = load_ssh_public_key(path.read_bytes())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{path} is not an ECDSA public key. Give the .pub file of: ssh-keygen -t ecdsa -b 384")
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def _public_key_path(coordinator_folder: Path, site: str) -> Path:
    return coordinator_folder / "keys" / f"{site}.pub"


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _write_secret(path: Path, content: bytes) -> None:
    path.touch(0o600, exist_ok=False)
    path.write_bytes(content)
