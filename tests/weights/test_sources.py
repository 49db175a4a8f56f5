from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import pytest
import torch

from rdnet_mm.errors import UserError
from rdnet_mm.weights.sources import DownloadError, fetch


def serve(server, path, content):
    file = server.folder / path
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)


def test_urls_that_end_alike_are_cached_apart(server):
    for size in 'tiny', 'base':
        serve(server, f'{size}/epoch_36.pth', size.encode())
        assert fetch(f'{server.url}/{size}/epoch_36.pth').read_text() == size


@pytest.mark.parametrize('hub', [False, True])
def test_simultaneous_fetches_download_once(server, hub):
    serve(server, 'o/r/resolve/main/a/w.pth', b'x' * 2**22)
    source = 'hf://o/r/a/w.pth' if hub else f'{server.url}/o/r/resolve/main/a/w.pth'
    with ThreadPoolExecutor(4) as ranks:
        assert {path.stat().st_size for path in ranks.map(fetch, [source] * 4)} == {2**22}
    assert sum(method == 'GET' and path.endswith('w.pth') for method, path in server.requests) == 1


def test_a_repository_gives_safetensors_or_else_its_torch_file(server):
    for path in 'new/resolve/main/model.safetensors', 'old/resolve/main/pytorch_model.bin':
        serve(server, f'o/{path}', b'weights')
        assert fetch(f'hf://o/{path[:3]}').name == path.rpartition('/')[2]


def test_failures_say_what_to_do(server):
    for source in f'{server.url}/gone.pth', 'hf://o/gone', 'hf://no-owner':
        with pytest.raises(DownloadError, match='give its path'):
            fetch(source)
    with pytest.raises(UserError, match=r'no weights file at gone\.pth'):
        fetch('gone.pth')


def answer(server, monkeypatch, status, **headers):
    """Have the server give this answer to everything, and then hang up."""

    def respond(handler):
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name.replace('_', '-'), value)
        handler.end_headers()

    monkeypatch.setattr(server.RequestHandlerClass.func, 'send_head', respond)
    monkeypatch.setattr('time.sleep', lambda seconds: None)  # between the hub client's retries


@pytest.fixture
def go_offline(server, monkeypatch):
    def close():
        server.shutdown()
        server.socket.shutdown(2)  # refuses connections, but keeps the port from anyone else
        monkeypatch.setattr('time.sleep', lambda seconds: None)

    return close


def cached_by_torch(name):
    path = Path(torch.hub.get_dir(), 'checkpoints', name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('cached')


def test_offline_a_url_comes_from_torchs_cache_unless_its_name_could_be_any_models(
    server, go_offline
):
    hashed = f'epoch_12-{sha256(b"cached").hexdigest()[:8]}.pth'
    for name in hashed, 'swin_tiny.pth', 'epoch_36.pth':
        cached_by_torch(name)
    go_offline()
    assert fetch(f'{server.url}/{hashed}').read_text() == 'cached'
    with pytest.warns(UserWarning, match='cannot be reached'):
        assert fetch(f'{server.url}/swin_tiny.pth').read_text() == 'cached'
    with pytest.raises(DownloadError, match=r'checkpoints/epoch_36\.pth may be this file'):
        fetch(f'{server.url}/epoch_36.pth')


@pytest.mark.parametrize('name', ['swin_tiny.pth', 'model-20240131.pth', 'resnet-0676ba61.pth'])
def test_online_a_namesake_in_torchs_cache_is_not_trusted(server, name):
    cached_by_torch(name)
    serve(server, name, b'served')
    assert fetch(f'{server.url}/{name}').read_text() == 'served'


def test_offline_a_repository_comes_from_its_cached_torch_file(server, go_offline):
    serve(server, 'o/r/resolve/main/pytorch_model.bin', b'weights')
    fetch('hf://o/r/pytorch_model.bin')
    go_offline()
    assert fetch('hf://o/r').read_text() == 'weights'
    with pytest.raises(DownloadError, match='cannot be reached'):
        fetch('hf://o/other')


@pytest.mark.parametrize('source', ['hf://o/r/w.pth', 'URL/o/r/resolve/main/w.pth'])
def test_a_dropped_connection_is_named_and_nothing_is_cached(server, monkeypatch, source):
    source = source.replace('URL', server.url)
    with monkeypatch.context() as patch:
        answer(server, patch, 200, Content_Length=7)
        with pytest.raises(DownloadError, match=r'(?i)connection'):
            fetch(source)
    serve(server, 'o/r/resolve/main/w.pth', b'weights')
    assert fetch(source).read_text() == 'weights'


@pytest.mark.parametrize(
    ('status', 'code', 'cause'),
    [
        (401, 'GatedRepo', 'is gated'),
        (401, 'RepoNotFound', 'no such repository. Check its spelling'),
        (404, 'RevisionNotFound', 'no such revision'),
        (404, 'EntryNotFound', 'no such file'),
    ],
)
def test_the_hubs_refusals_say_why(server, monkeypatch, status, code, cause):
    answer(server, monkeypatch, status, X_Error_Code=code)
    with pytest.raises(DownloadError, match=cause):
        fetch('hf://o/r')


@pytest.mark.parametrize(
    ('source', 'served'),
    [
        ('hf://o/r@v1/a/w.pth', 'v1/a/w.pth'),
        ('hf://o/r@v1', 'v1/model.safetensors'),
        ('hf://o/r@refs/pr/2/w.pth', 'refs/pr/2/w.pth'),
    ],
)
def test_a_revision_is_pinned(server, source, served):
    serve(server, f'o/r/resolve/{served}', b'pinned')
    assert fetch(source).read_text() == 'pinned'


def test_a_work_folder_gives_its_own_checkpoint_or_else_the_one_in_its_out_dir():
    for folder in 'run', 'store':
        Path(folder).mkdir()
    Path('store/epoch_2.pth').write_text('stored')
    Path('run/last_checkpoint').write_text(str(Path('store/epoch_2.pth').absolute()))
    assert fetch('run').read_text() == 'stored'
    Path('run/epoch_2.pth').write_text('copied')
    assert fetch('run').read_text() == 'copied'
