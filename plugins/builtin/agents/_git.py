"""A folder's repository and branch, from git's files: running git takes milliseconds."""

# The hook imports this, and pathlib is slow to import.
# ruff: noqa: PTH112, PTH113, PTH118, PTH120, PTH123

import os


def repo_of(folder: str) -> str:
    """The same for all worktrees of a repository. Outside one, the folder stands for it."""
    if not (own := git_folder(folder)):
        return folder
    common = os.path.realpath(os.path.join(own, _line(f"{own}/commondir")))
    return os.fsencode(common).decode(errors="replace").removesuffix("/.git")


def branch_of(folder: str) -> str:
    """Empty outside a repository, and on no branch."""
    own = git_folder(folder)
    _, _, branch = (own and _line(f"{own}/HEAD")).partition("ref: refs/heads/")
    if branch == ".invalid":  # the refs are in a reftable, which is not text
        return _ask_git(folder)
    return os.fsencode(branch).decode(errors="replace")


def git_folder(folder: str) -> str:
    """Where git keeps the HEAD of this folder's worktree. Empty outside a repository."""
    if not os.path.isdir(folder):
        return ""
    here = os.path.realpath(folder)
    while True:
        linked = _line(f"{here}/.git").removeprefix("gitdir: ")  # a worktree or a submodule
        for found in (os.path.join(here, linked or ".git"), here):
            marks = f"{found}/objects", f"{found}/commondir"
            if os.path.isfile(f"{found}/HEAD") and any(map(os.path.exists, marks)):
                return found
        if here == "/" or os.path.ismount(here):  # git too stops at the edge of a file system
            return ""
        here = os.path.dirname(here)


def _line(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.readline(4096).partition(b"\0")[0].rstrip(b"\r\n"))
    except OSError:
        return ""


def _ask_git(folder: str) -> str:
    import subprocess

    command = ["git", "-C", folder, "branch", "--show-current"]
    environment = {name: value for name, value in os.environ.items() if name[:4] != "GIT_"}
    try:
        done = subprocess.run(command, capture_output=True, timeout=3, env=environment)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace").strip()
