"""Turn `hf://OWNER/REPO[@REVISION][/FILE]`, a URL or a path into a local file."""

import hashlib
import re
import shutil
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit
from urllib.request import Request, urlopen

import torch.hub
from filelock import FileLock
from huggingface_hub import errors as hub
from huggingface_hub import hf_hub_download
from tqdm import tqdm

from rdnet_mm.errors import UserError
from rdnet_mm.outputs import checksum, write_whole

REMOTE = ('hf://', 'http://', 'https://')
HUB_FORM = 'hf://OWNER/REPO[@REVISION][/FILE]'

_HUB_SOURCE = re.compile(r'hf://([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?')
# The hub's own messages begin with a bare status code. A subclass comes before its parent.
_HUB_CAUSES = {
    hub.GatedRepoError: 'the repository is gated. Accept its terms on its page, and set HF_TOKEN',
    hub.RepositoryNotFoundError: (
        'there is no such repository. Check its spelling, or set HF_TOKEN if it is private'
    ),
    hub.RevisionNotFoundError: 'the repository has no such revision',
    hub.LocalEntryNotFoundError: 'the hub cannot be reached, and the file is not in its cache',
    hub.EntryNotFoundError: f'the repository has no such file. Name one, as in {HUB_FORM}',
}
# Generic file names, such as `epoch_36` or `best_model`, which do not identify a model.
_COMMON_NAME = re.compile(
    r'(best|checkpoint|ckpt|ema|epoch|final|iter|last|latest|model|pytorch|weights|[\d_.-])+'
)


class DownloadError(UserError):
    """Weights could not be downloaded."""


def fetch(source: str | Path) -> Path:
    """Return the local file for `source`, downloading it unless it is cached.

    Downloads hold a file lock, so the ranks of one node share a single one.
    """
    source = str(source)
    if not source.startswith(REMOTE):
        return _from_disk(source)
    try:
        return _from_hub(source) if source.startswith('hf://') else _from_url(source)
    except Exception as error:  # which HTTP library raises it depends on huggingface_hub's version
        raise DownloadError(
            f'Could not download {source}: {_cause(error)}.\n'
            'You can also download the file on another machine and give its path instead.'
        ) from error


def _cause(error: Exception) -> str:
    known = (cause for kind, cause in _HUB_CAUSES.items() if isinstance(error, kind))
    return next(known, str(error).strip().partition('\n')[0].rstrip('.') or type(error).__name__)


def _from_disk(source: str) -> Path:
    path = Path(source).expanduser()
    if (path / 'last_checkpoint').is_file():
        # A work folder may have been moved, or keep its checkpoints in the hook's `out_dir`.
        saved_as = Path((path / 'last_checkpoint').read_text().strip())
        path = path / saved_as.name if (path / saved_as.name).exists() else saved_as
    if not path.is_file():
        raise UserError(
            f'There is no weights file at {path}. Give a file, a work folder, a URL, or {HUB_FORM}.'
        )
    return path


def _from_hub(source: str) -> Path:
    match = _HUB_SOURCE.fullmatch(source)
    if match is None:
        raise ValueError(f'the form is {HUB_FORM}')
    repo, revision, filename = match.groups()
    download = partial(hf_hub_download, repo, revision=unquote(revision) if revision else None)
    if filename:
        return Path(download(filename))
    try:
        return Path(download('model.safetensors'))
    except hub.LocalEntryNotFoundError:  # the hub was not reached at all
        with suppress(hub.LocalEntryNotFoundError):
            return Path(download('pytorch_model.bin', local_files_only=True))
        raise
    except hub.EntryNotFoundError:
        return Path(download('pytorch_model.bin'))


def _from_url(url: str) -> Path:
    """Cache by the whole URL. torch caches by the file name, which different releases can share."""
    torch_copy = Path(torch.hub.get_dir(), 'checkpoints', Path(urlsplit(url).path).name)
    cached = torch_copy.with_name(
        f'{hashlib.sha256(url.encode()).hexdigest()[:16]}-{torch_copy.name}'
    )
    if cached.exists():
        return cached
    if torch_copy.is_file() and _is_named_by_contents(torch_copy):
        return torch_copy
    cached.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(f'{cached}.lock'):
            if not cached.exists():
                _download(url, cached)
    except URLError as error:
        if isinstance(error, HTTPError) or not torch_copy.is_file():
            raise
        if _COMMON_NAME.fullmatch(torch_copy.stem):
            raise ConnectionError(
                f'{error.reason}. {torch_copy} may be this file, but many models share that name'
            ) from error
        warnings.warn(
            f'{url} cannot be reached, so {torch_copy} is used, as torch would use it.',
            stacklevel=1,
        )
        return torch_copy
    return cached


def _is_named_by_contents(path: Path) -> bool:
    """Whether a name ends in the start of the file's SHA-256, and not, say, in a date."""
    digits = re.search(r'-([0-9a-f]{8,})\.', path.name)
    return digits is not None and checksum(path).startswith(digits[1])


def _download(url: str, path: Path) -> None:
    """`torch.hub.download_url_to_file` is not used, because it keeps a truncated download."""
    with urlopen(Request(url, headers={'User-Agent': 'rdnet-mm'}), timeout=60) as response:

        def write(partial_file: Path) -> None:
            progress = tqdm.wrapattr(response, 'read', response.length, desc='Downloading')
            with progress as body, partial_file.open('wb') as file:
                shutil.copyfileobj(body, file)
            if response.length:
                raise EOFError(f'the connection dropped with {response.length:,} bytes to go')

        write_whole(path, write)
