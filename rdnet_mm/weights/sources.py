"""Turn `hf://owner/repo[/file]`, a URL or a path into a local file."""

import hashlib
import re
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit

import torch.hub
from filelock import FileLock
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from rdnet_mm.errors import UserError

REMOTE = ('hf://', 'http://', 'https://')


class DownloadError(UserError):
    """Weights could not be downloaded."""


def fetch(source: str | Path) -> Path:
    """Return the local file for `source`, downloading it unless it is cached.

    Downloads hold a file lock, so the ranks of one node share a single one.
    """
    source = str(source)
    if not source.startswith(REMOTE):
        path = Path(source).expanduser()
        if (path / 'last_checkpoint').is_file():  # a work folder, which may have been moved
            path /= Path((path / 'last_checkpoint').read_text()).name
        if not path.is_file():
            raise UserError(
                f'There is no weights file at {source}. '
                'Give a file, a work folder, a URL, or hf://OWNER/REPO[/FILE].'
            )
        return path
    try:
        return _from_hub(source) if source.startswith('hf://') else _from_url(source)
    except (OSError, HTTPException, ValueError, EntryNotFoundError) as error:
        reason = str(error).strip().partition('\n')[0]
        raise DownloadError(
            f'Could not download {source}: {reason}\n'
            'Download the file on another machine and give its path instead.'
        ) from error


def _from_hub(source: str) -> Path:
    match = re.fullmatch(r'hf://([^/]+/[^/]+)(?:/(.*))?', source)
    if match is None:
        raise ValueError('the form is hf://OWNER/REPO[/FILE].')
    repo, filename = match.groups()
    if filename:
        return Path(hf_hub_download(repo, filename))
    try:
        return Path(hf_hub_download(repo, 'model.safetensors'))
    except EntryNotFoundError as error:
        if isinstance(error, LocalEntryNotFoundError):  # the hub was not reached at all
            raise
        return Path(hf_hub_download(repo, 'pytorch_model.bin'))


def _from_url(url: str) -> Path:
    # Releases reuse names such as epoch_36.pth, so the name alone is no cache key.
    digest = hashlib.sha256(url.encode()).hexdigest()[:16]
    path = Path(torch.hub.get_dir(), 'checkpoints', f'{digest}-{Path(urlsplit(url).path).name}')
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f'{path}.lock'):
        if not path.exists():
            torch.hub.download_url_to_file(url, str(path))
    return path
