"""With this folder on PYTHONPATH, a process and its children never ask a name server.

Names are looked up in the JSON file that STUB_HOSTS names, which maps each to its addresses.
"""

import ipaddress
import json
import os
import socket
from pathlib import Path

_getaddrinfo = socket.getaddrinfo


def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
    try:
        addresses = [str(ipaddress.ip_address(host))]
    except ValueError:
        addresses = json.loads(Path(os.environ["STUB_HOSTS"]).read_text()).get(host)
    if not addresses:
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    flags |= socket.AI_NUMERICHOST
    return [row for each in addresses for row in _getaddrinfo(each, port, 0, type, proto, flags)]


if __name__ == "sitecustomize":
    socket.getaddrinfo = getaddrinfo
