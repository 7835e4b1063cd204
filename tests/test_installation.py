"""Installing keeps the torch and the Triton that a user has chosen.

The real scripts and pip run on the project's metadata, offline, with empty wheels in place of its dependencies.
"""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata, util
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

pytestmark = pytest.mark.skipif(
    sysconfig.get_platform() != "linux-x86_64" or not util.find_spec("pip"), reason="runs pip and the scripts for Linux"
)
ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
PINNED_TORCH = re.search(r"torch==(\S+)", (ROOT / "constraints.txt").read_text(encoding="utf-8"))[1]
EXTENSION = "intel-extension-for-pytorch"
XPU_BUILDS = {
    "newest": {"torch": "2.16.0+xpu", "triton-xpu": "3.9.0"},
    "with the extension": {"torch": "2.8.0+xpu", "pytorch-triton-xpu": "3.4.0", EXTENSION: "2.8.10+xpu"},
}


def files_of(name, version):
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    files = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    if "triton" in name:
        files["triton/__init__.py"] = f"# {name}"
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """A folder of wheels that, like the default index, has no XPU builds."""
    folder = tmp_path_factory.mktemp("index")
    releases = [("torch", each) for each in ("2.8.0", PINNED_TORCH, "99")] + [(EXTENSION, "2.8.0"), ("triton", "99")]
    requirements = sum(PROJECT["optional-dependencies"].values(), PROJECT["dependencies"])
    for name in {re.match(r"[\w-]+", each)[0] for each in requirements} - dict(releases).keys():
        releases.append((name, "99"))
    for name, version in releases:
        with zipfile.ZipFile(folder / f"{name.replace('-', '_')}-{version}-py3-none-any.whl", "w") as wheel:
            for path, text in files_of(name, version).items():
                wheel.writestr(path, text)
    return folder


class Checkout:
    """A copy of the project without its code, whose .venv holds pip and setuptools."""

    def __init__(self, folder, index):
        self.folder = folder
        for name in ("pyproject.toml", "constraints.txt", "README.md", "LICENSE", "ipex_lowbit/version.py"):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        venv.create(folder / ".venv", symlinks=True)
        self.site = next(folder.glob(".venv/lib/*/site-packages"))
        for tool in map(metadata.distribution, ("pip", "setuptools")):
            for name in {path.parts[0] for path in tool.files} - {"..", "__pycache__"}:
                (self.site / name).symlink_to(tool.locate_file(name))
        self.environment = {name: each for name, each in os.environ.items() if not name.startswith(("PIP_", "PYTHON"))}
        # pip reads "0" in PIP_NO_BUILD_ISOLATION as no isolation.
        options = {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": str(index), "NO_BUILD_ISOLATION": "0"}
        self.environment |= {f"PIP_{name}": value for name, value in options.items()}

    def add(self, releases):
        for name, version in releases.items():
            for path, text in files_of(name, version).items():
                (self.site / path).parent.mkdir(exist_ok=True)
                (self.site / path).write_text(text, encoding="utf-8")

    def run(self, command, status=0):
        arguments = shlex.split(re.sub(r"^pip ", ".venv/bin/python -m pip ", command))
        done = subprocess.run(arguments, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr

    def installed(self):
        found = {each.name: each.version for each in metadata.distributions(path=[str(self.site)])}
        return {name: version for name, version in found.items() if re.search("torch|triton", name)}


@pytest.fixture
def checkout(tmp_path, index):
    return Checkout(tmp_path, index)


@pytest.mark.parametrize(
    ("build", "command"),
    [
        ("newest", "scripts/setup test"),
        ("with the extension", f"pip install .[{','.join(PROJECT['optional-dependencies'])}]"),
    ],
)
def test_an_xpu_build_is_kept(build, command, checkout):
    checkout.add(XPU_BUILDS[build])
    checkout.run(command)
    assert checkout.installed() == XPU_BUILDS[build]
    assert "xpu" in (checkout.site / "triton/__init__.py").read_text(encoding="utf-8")
    assert list(checkout.site.glob("pytest-*")) and list(checkout.site.glob("ipex_lowbit-*"))


def test_the_ipex_extra_does_not_replace_a_newer_torch(checkout):
    checkout.add(XPU_BUILDS["newest"])
    checkout.run("pip install .[ipex]")
    assert checkout.installed() == XPU_BUILDS["newest"] | {EXTENSION: "2.8.0"}


def test_a_new_environment_gets_the_pinned_torch_and_a_triton(checkout):
    checkout.run("scripts/setup test")
    assert checkout.installed() == {"torch": PINNED_TORCH, "triton": "99"}


def test_a_torch_that_is_too_old_is_an_error_and_stays(checkout):
    checkout.add({"torch": "2.7.0+xpu"})
    assert "Cannot install" in checkout.run("scripts/setup", status=1)
    assert checkout.installed() == {"torch": "2.7.0+xpu"}


def test_the_device_tests_do_not_install_the_default_torch(checkout):
    assert "XPU build" in checkout.run("scripts/test -q --device xpu", status=2)
    assert checkout.installed() == {}


def test_transformers_supports_the_oldest_python_that_we_claim():
    oldest = PROJECT["requires-python"].removeprefix(">=")
    assert oldest in SpecifierSet(metadata.metadata("transformers")["Requires-Python"])
