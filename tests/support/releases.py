"""Earlier releases' code, for tests of rolling deploys and of stored state."""

import atexit
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

from .servers import require

COMMITS = {"0.1": "1bea3a4", "0.2": "28caa8f", "0.3": "2b17570"}


@functools.cache
def release(version):
    """The folder to put first on PYTHONPATH. It holds only `django_redislock`.

    `python -m` and `python -c` look in the working directory before PYTHONPATH, so start
    the program somewhere other than the repository's root.
    """
    commit = COMMITS[version]
    command = [require(shutil.which("git"), "git"), "archive", commit, "django_redislock"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    require(archive.returncode == 0, f"Release {version} (commit {commit})")
    folder = Path(tempfile.mkdtemp(prefix="redislock-release-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder
