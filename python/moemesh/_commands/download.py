"""Lists a repository of the Hugging Face Hub, and downloads its files into the usual cache."""

import fcntl
import hashlib
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors, file_download, utils

from .programs import CommandError, size_text


def _folder(repository: str) -> Path:
    name = file_download.repo_folder_name(repo_id=repository, repo_type="model")
    return Path(constants.HF_HUB_CACHE, name)


def _explained(repository: str, error: Exception) -> CommandError:
    if isinstance(error, errors.GatedRepoError):
        return CommandError(
            f"{repository} is gated. Accept its terms on its page, and log in with `hf auth login`"
        )
    is_refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (
        401,
        403,
        404,
    )
    if is_refused or isinstance(error, errors.HFValidationError):
        return CommandError(
            f"{repository} is no file here, and the Hub has no such repository for you. Check the "
            "name. For a private one, log in with `hf auth login`"
        )
    return CommandError(
        f"cannot get {repository} from {constants.ENDPOINT}: {error}\nCheck the network and run "
        "this again, which resumes a download. Or copy a GGUF file here, and give its path"
    )


def files_on_hub(repository: str) -> tuple[str, dict[str, int]]:
    """Its newest commit, and the size of each file in that."""
    try:
        commit = hub.model_info(repository, timeout=constants.DEFAULT_REQUEST_TIMEOUT).sha or "main"
        tree = hub.list_repo_tree(repository, recursive=True, revision=commit)
        return commit, {file.path: file.size for file in tree if isinstance(file, hub.RepoFile)}
    except Exception as error:  # The client's errors have no common base.
        raise _explained(repository, error) from error


def files_in_cache(repository: str) -> tuple[str, dict[str, int]]:
    """The same, of the commit that was downloaded last."""
    snapshots = _folder(repository).glob("snapshots/*")
    last = max(snapshots, key=lambda snapshot: snapshot.stat().st_mtime, default=None)
    if last is None:
        return "", {}
    files = filter(Path.is_file, last.rglob("*"))
    return last.name, {str(file.relative_to(last)): file.stat().st_size for file in files}


def _require_disk(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise CommandError(
            f"the download needs {size_text(size)} more, but the disk of {folder} has only "
            f"{size_text(free)} free. Make room, or set HF_HOME to a folder on another disk"
        )


def _complete(blob: Path, url: str, size: int, title: str) -> None:
    """hf_hub_download drops what it has when it is interrupted, but takes a finished blob."""
    part = blob.with_suffix(".part")
    with part.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if blob.exists():
            return part.unlink(missing_ok=True)
        had = file.seek(0, 2)
        if had < size:
            headers = utils.build_hf_headers()  # type: ignore[attr-defined, unused-ignore]
            file_download.http_get(
                url,
                file,
                resume_size=had,
                headers=headers,
                expected_size=size,
                displayed_filename=title,
            )
        file.seek(0)
        digest = hashlib.sha256()
        for chunk in iter(partial(file.read, 1 << 24), b""):
            digest.update(chunk)
        if digest.hexdigest() != blob.name:
            part.unlink()
            raise CommandError(f"{title} arrived damaged, and is deleted. Run this again")
        part.rename(blob)


def _download(repository: str, commit: str, sizes: Mapping[str, int]) -> None:
    blobs = _folder(repository) / "blobs"
    blobs.mkdir(parents=True, exist_ok=True)
    urls = {name: hub.hf_hub_url(repository, name, revision=commit) for name in sizes}
    digests = {name: hub.get_hf_file_metadata(url).etag or "" for name, url in urls.items()}
    held = sum(path.stat().st_size for path in blobs.iterdir() if path.stem in digests.values())
    _require_disk(blobs, sum(sizes.values()) - held)
    for name, size in sizes.items():
        # Small files are not known by their SHA-256, and the Hub sends huge ones only by Xet.
        is_resumable = file_download.REGEX_SHA256.match(digests[name])
        if is_resumable and size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
            _complete(blobs / digests[name], urls[name], size, name)
        hub.hf_hub_download(repository, name, revision=commit)


def download(repository: str, commit: str, sizes: Mapping[str, int]) -> Path:
    """The path of the first file."""
    snapshot = _folder(repository) / "snapshots" / commit
    missing = {name: size for name, size in sizes.items() if not (snapshot / name).exists()}
    try:
        if missing:
            _download(repository, commit, missing)
    except (CommandError, PermissionError):
        raise
    except Exception as error:
        raise _explained(repository, error) from error
    return snapshot / next(iter(sizes))
