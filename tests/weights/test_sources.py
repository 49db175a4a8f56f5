from concurrent.futures import ThreadPoolExecutor

import pytest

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
