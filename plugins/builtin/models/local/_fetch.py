"""From a Hugging Face repo to a GGUF file on disk. Only the first time needs the network."""

import os
import re
import sys
import time
from pathlib import Path

import huggingface_hub as hub
from filelock import FileLock

from olane import ErrorCode, ModelError

_SETTINGS = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
_PREFERRED = ("q4_k_m", "q4_0", "q5_k_m", "q8_0")
_SHARD = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


def fetch(source: str) -> Path:
    """`source` is OWNER/REPO, then optionally @REVISION, then optionally /FILE.gguf."""
    owner, name, *path = source.split("/")
    name, _, revision = name.partition("@")
    folder = hub.cached_assets_path(
        "olane", f"{owner}--{name}", "--".join([revision or "main", *path])
    )
    # It names the file once that is whole, whether it was converted or came ready-made.
    pointer = folder / "location"
    if ready := _follow(pointer):
        return ready
    with FileLock(folder / "lock"):
        if ready := _follow(pointer):
            return ready
        print(f"Fetching the model {owner}/{name}. This happens once.", file=sys.stderr)
        try:
            file = _obtain(f"{owner}/{name}", revision or None, "/".join(path), folder)
        except ModelError:
            raise
        except Exception as error:  # The hub raises its HTTP library's errors as well as its own.
            message = f"Cannot fetch the model {source}: {type(error).__name__}: {error}"
            raise ModelError(message, ErrorCode.NOT_CONFIGURED) from error
        pointer.write_bytes(os.fsencode(os.path.relpath(file, folder)))
        return file.absolute()


def _follow(pointer: Path) -> Path | None:
    if not pointer.exists():
        return None
    file = pointer.parent.absolute() / os.fsdecode(pointer.read_bytes())
    return file if file.suffix == ".gguf" and file.is_file() else None


def _obtain(repo: str, revision: str | None, wanted: str, folder: Path) -> Path:
    files = hub.list_repo_files(repo, revision=revision)
    if wanted and wanted not in files:
        raise ModelError(f"The repo {repo} has no file {wanted}.", ErrorCode.NOT_FOUND)
    if chosen := wanted or _best_gguf(files):
        shards = sorted(file for file in files if _SHARD.sub("", file) == _SHARD.sub("", chosen))
        return _download(repo, revision, shards) / shards[0]
    weights = [file for file in files if re.fullmatch(r"model[^/]*\.safetensors", file)]
    if not weights:
        message = f"The repo {repo} has neither GGUF files nor safetensors."
        raise ModelError(message, ErrorCode.NOT_FOUND)

    from olane.plugins.models.local import _convert

    _convert.check(_download(repo, revision, _SETTINGS))
    # Under the lock one name is enough, and the next try overwrites what a killed one left.
    partial = folder / "model.partial"
    _convert.convert(_download(repo, revision, _SETTINGS + weights), partial)
    with partial.open("r+b") as stream:
        os.fsync(stream.fileno())
    return partial.replace(folder / "model.gguf")


def _best_gguf(files: list[str]) -> str | None:
    models = sorted(file for file in files if file.endswith(".gguf") and "mmproj" not in file)
    preferred = [file for kind in _PREFERRED for file in models if kind in file.lower()]
    return next(iter(preferred + models), None)


def _download(repo: str, revision: str | None, files: list[str]) -> Path:
    started = time.time()
    snapshot = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=files))
    # A killed download leaves gigabytes behind, which the hub neither resumes nor removes.
    for leftover in snapshot.parent.parent.glob("blobs/*.incomplete"):
        if leftover.stat().st_mtime < started:
            leftover.unlink(missing_ok=True)
    return snapshot
