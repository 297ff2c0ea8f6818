"""Virtualenvs that see the packages of this Python, so that torch is never installed again."""

import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from ...measure.host import library_versions
from ...schema.errors import UserError
from ...store.digests import digest

_LAST_LINES = 8


def site_packages(environment: Path) -> Path:
    folders = {"base": str(environment), "platbase": str(environment)}
    return Path(sysconfig.get_path("purelib", "venv", folders))


def create(environment: Path, layers: Sequence[Path] = ()) -> None:
    command = [sys.executable, "-m", "virtualenv", "--no-seed", "--no-periodic-update", "--quiet"]
    _run([*command, str(environment)], f"Could not create a virtualenv in {environment}")
    see_host_packages(environment, layers)


def see_host_packages(environment: Path, layers: Sequence[Path] = ()) -> None:
    """`layers` are folders of packages that come before the host's."""
    # Not sys.path[0], which is the script's folder or the working one.
    standard = Path(sysconfig.get_path("stdlib"))
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    folders = [
        str(Path(entry).resolve())
        for entry in (*sys.path[not sys.flags.safe_path :], str(Path(__file__).parents[3]))
        if Path(entry).is_dir() and (entry in sites or not Path(entry).is_relative_to(standard))
    ]
    lines = [f"import sys; sys.path.append({str(layer)!a})\n" for layer in layers]
    lines += [f"import site; site.addsitedir({folder!a})\n" for folder in dict.fromkeys(folders)]
    (site_packages(environment) / "host-packages.pth").write_text("".join(lines))


def with_requirements(
    requirements: Sequence[str], folder: Path, say: Callable[[str], None]
) -> Path:
    """Return an environment in `folder` that has them, and make it if there is none yet."""
    environment = folder / digest(*sorted(requirements), sys.prefix, str(library_versions()))[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(environment.with_suffix(".lock")):
        if not (environment / "ready").exists():
            shutil.rmtree(environment, ignore_errors=True)
            create(environment)
            if requirements:
                say(f"Installing {', '.join(requirements)}")
                pip = [str(environment / "bin/python"), "-m", "pip", "install", "--", *requirements]
                _run(pip, f"pip could not install {', '.join(requirements)}")
            (environment / "ready").touch()
    return environment


def _run(command: list[str], failure: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise UserError(
            "\n".join([f"{failure}:", *done.stderr.strip().splitlines()[-_LAST_LINES:]])
        )
