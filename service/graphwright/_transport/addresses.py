"""Which addresses never leave this machine."""

from __future__ import annotations

import ipaddress
import re

# Not with a name server of its own, which may answer anything for `localhost`.
_SCHEME = re.compile(r"^(dns:(///)?|ipv[46]:)")
_PORT = re.compile(r"^(\[.*\]|[^:]*):\d+$")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_unix_socket(target: str) -> bool:
    """With a comma, it is a list of hosts."""
    return target.startswith(("unix:", "unix-abstract:")) and "," not in target


def stays_on_machine(target: str) -> bool:
    """For any target that a client takes. Other names may resolve to anything the next time."""
    addresses = (address.strip() for address in _SCHEME.sub("", target).split(","))
    return is_unix_socket(target) or all(is_loopback(_PORT.sub(r"\1", a)) for a in addresses)
