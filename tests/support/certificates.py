"""Self-signed certificates, made with the openssl command that the manual gives."""

import shutil
import subprocess

import pytest

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")


def write_certificate(folder, name, kind="DNS"):
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    options = f"-x509 -newkey rsa:2048 -nodes -subj /CN={name} -addext subjectAltName={kind}:{name}"
    command = ["openssl", "req", *options.split(), "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key
