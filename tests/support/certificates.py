"""Self-signed certificates, made with the openssl command that the manual gives."""

import subprocess


def write_certificate(folder, name, kind="DNS"):
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-days",
        "2",
    ]
    naming = ["-subj", f"/CN={name}", "-addext", f"subjectAltName={kind}:{name}"]
    subprocess.run(
        [*command, *naming, "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    return certificate, key
