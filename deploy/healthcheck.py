"""The image's HEALTHCHECK. It imports no server code, to start fast, and http.client knows no proxies."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

_LOOPBACK_FOR = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def main() -> None:
    host = os.environ.get("SORTYARD_HOST", "")
    port = os.environ.get("SORTYARD_PORT", "")
    # Like the server, ignore the tcp://... that Kubernetes sets beside a Service named sortyard.
    if not port or port.startswith("tcp://"):
        port = "8000"
    address = _LOOPBACK_FOR.get(host, host), int(port)
    connection = HTTPConnection(*address, timeout=4)
    if os.environ.get("SORTYARD_TLS_CERT_FILE"):
        # Unverified: the certificate is for the server's public name, and nothing secret passes.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection(*address, timeout=4, context=context)
    try:
        connection.request("GET", "/readyz")
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(f"{response.status} {response.read().decode()}")
    except (OSError, HTTPException) as error:
        sys.exit(f"no answer on port {port}: {error}")


if __name__ == "__main__":
    main()
