"""Our commands by their whole paths, since an agent's PATH need not have this environment."""

import shlex
import shutil
import sys
import sysconfig
from pathlib import Path


def find(name: str) -> str | None:
    folders = f"{sysconfig.get_path('scripts')}:{Path(sys.argv[0]).absolute().parent}"
    found = shutil.which(name, path=folders) or shutil.which(name)
    return found and str(Path(found).absolute())


def olane_command(home: str | Path) -> str:
    """What runs `olane` on this home in a shell, which need not have OLANE_HOME either."""
    script, home = find("olane"), Path(home).absolute()
    words = [script] if script else [sys.executable, "-P", "-m", "olane.plugins.cli"]
    usual = home == Path("~/.olane").expanduser()
    return shlex.join(words if usual else ["env", f"OLANE_HOME={home}", *words])
