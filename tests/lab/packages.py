"""Small packages, which the real pip installs."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def install(site, name, files, version="1.0"):
    """Over any earlier version. `files` are by their path in the wheel."""
    info = f"{name}-{version}.dist-info"
    files = {path.replace("INFO", info): content for path, content in files.items()} | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with tempfile.TemporaryDirectory() as directory:
        wheel = Path(directory, f"{name}-{version}-py3-none-any.whl")
        with zipfile.ZipFile(wheel, "w") as archive:
            for path, content in files.items():
                archive.writestr(path, content)
        options = ["-qq", "--isolated", "--no-index", "--disable-pip-version-check", "--upgrade", f"--target={site}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, wheel], check=True, timeout=60)
