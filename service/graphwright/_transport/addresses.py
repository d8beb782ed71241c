"""Which addresses never leave this machine."""

from __future__ import annotations

import ipaddress
import re

_SCHEME = re.compile(r"^(dns:(//[^/]*/)?|ipv[46]:)")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def stays_on_machine(target: str) -> bool:
    """For any target that a client takes. Other names may resolve to anything the next time."""
    if target.startswith(("unix:", "unix-abstract:")):
        return True
    addresses = (address.strip() for address in _SCHEME.sub("", target).split(","))
    return all(is_loopback(re.sub(r":\d+$", "", address)) for address in addresses)
