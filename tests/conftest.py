import gc
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download

import rdnet_mm.plugin  # noqa: F401
from rdnet_mm.data.shapes import write_dataset
from tests.helpers import TASKS, Demo, reset_mmengine
from tests.pretend_gpu.device import DEVICE


def pytest_runtest_setup(item):
    if item.get_closest_marker('gpu') and not torch.cuda.is_available():
        pytest.skip('needs a GPU; `make test-gpu` runs it on a pretend one')
    if item.get_closest_marker('realdata') and 'RDNET_MM_DATA' not in os.environ:
        pytest.skip('RDNET_MM_DATA is not set')


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    reset_mmengine()
    # mmengine collects garbage for each data set that it builds, and would scan all that was
    # imported, and all that earlier tests left in caches.
    gc.collect()
    gc.freeze()
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(params=['cpu', pytest.param('cuda', marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def pretend_gpu():
    """The pretend GPU's `Device`, for a test marked `gpu`. Its settings are put back afterwards."""
    if not DEVICE.installed:
        pytest.skip('needs the pretend GPU, as in `make test-gpu`')
    settings = DEVICE.capability, DEVICE.capacity, DEVICE.old_fused_rule
    yield DEVICE
    DEVICE.capability, DEVICE.capacity, DEVICE.old_fused_rule = settings


@pytest.fixture(scope='session')
def demos(tmp_path_factory):
    """The demo's config for each task, on a handful of images in a folder with a space."""
    root = tmp_path_factory.mktemp('my data')
    for task in TASKS:
        write_dataset(task, root / task, train=12, val=9)
    return {task: Demo(task, root / task) for task in TASKS}


@pytest.fixture(scope='session')
def trained(demos, tmp_path_factory):
    """A function from a task to a checkpoint of its demo model, trained for a few steps."""
    done = {}

    def checkpoint(task):
        if task not in done:
            folder = tmp_path_factory.mktemp(f'trained_{task}')
            done[task] = demos[task].train(folder, '--max-iters', 6, '--no-validate')
        return done[task]

    return checkpoint


@pytest.fixture
def real_data():
    return Path(os.environ['RDNET_MM_DATA'])


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.folder` on loopback, as plain URLs and in place of the hub."""
    folder = tmp_path / 'served'
    folder.mkdir()
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header('X-Repo-Commit', 'a' * 40)
            self.send_header('ETag', f'"{abs(hash(self.path))}"')
            super().end_headers()

        def send_error(self, code, *_):
            self.send_response(code)
            self.send_header('X-Error-Code', 'EntryNotFound')
            self.end_headers()

        def log_request(self, *_):
            requests.append((self.command, self.path))

    with ThreadingHTTPServer(('127.0.0.1', 0), partial(Handler, directory=folder)) as http:
        http.folder, http.requests = folder, requests
        http.url = f'http://127.0.0.1:{http.server_port}'
        monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'torch'))
        hub = partial(hf_hub_download, endpoint=http.url, cache_dir=tmp_path / 'hub')
        monkeypatch.setattr('rdnet_mm.weights.sources.hf_hub_download', hub)
        threading.Thread(target=http.serve_forever, args=(0.05,), daemon=True).start()
        yield http
        http.shutdown()
