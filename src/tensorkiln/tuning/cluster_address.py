"""Says which remote machines to measure on, and refuses an unsafe way of reaching them."""

from __future__ import annotations

import ipaddress
import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from tensorkiln.base.errors import DeviceError


@dataclass(frozen=True)
class Cluster:
    """Names a Dask scheduler, and the resource that the workers to measure on advertise.

    An address off loopback needs all three TLS files, unless `insecure` is true.
    """

    address: str
    device_key: str
    tls_ca_file: str | os.PathLike[str] | None = None
    tls_cert: str | os.PathLike[str] | None = None
    tls_key: str | os.PathLike[str] | None = None
    insecure: bool = False


def checked_address(cluster: Cluster) -> str:
    """Returns the scheduler's full address, or raises `DeviceError` if it is malformed or unsafe.

    Workers run the code that they are sent, and we unpickle their replies.
    """
    files = (cluster.tls_ca_file, cluster.tls_cert, cluster.tls_key)
    if any(files) and not all(files):
        raise DeviceError("Mutual TLS needs all of --tls-ca-file, --tls-cert and --tls-key.")
    for file in filter(None, files):
        if not Path(file).is_file() or not os.access(file, os.R_OK):
            raise DeviceError(f"Cannot read the TLS file {file}.")
    scheme, text = "tls" if all(files) else "tcp", str(cluster.address)
    address = text if "://" in text else f"{scheme}://{text}"
    try:
        parts = urlsplit(address)
        is_sound = parts.hostname and parts.port and address == f"{parts.scheme}://{parts.netloc}"
    except ValueError:
        is_sound = False
    if not is_sound or "@" in address or parts.scheme not in ("tcp", "tls"):
        raise DeviceError(
            f"A cluster's address is tcp://HOST:PORT or tls://HOST:PORT, not {text!r}."
        )
    if parts.scheme != scheme:
        raise DeviceError("A tls:// address and the TLS files go together.")
    if scheme == "tcp" and not cluster.insecure and not _is_loopback(parts.hostname or ""):
        raise DeviceError(
            f"{address} is not on loopback, so it needs mutual TLS: give a tls:// address with "
            "--tls-ca-file, --tls-cert and --tls-key. On a network that you trust, give --insecure."
        )
    return address


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
