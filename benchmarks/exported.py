"""Time each task's exported graph in onnxruntime and OpenVINO, beside PyTorch.

UperNet is also timed as the stock graph: timm's RDNet and mmseg's head, traced for that one size.
All run in float32 on one thread, interleaved. The times are medians of CPU time, which other work
on the machine changes less than it changes the wall clock.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch

import rdnet_mm.plugin  # noqa: F401
from benchmarks.stock import stock_config
from rdnet_mm.analysis.cost import hardware
from rdnet_mm.cfg.read import read_config
from rdnet_mm.compat.noise import quiet
from rdnet_mm.engine.build import model_of
from rdnet_mm.engine.export.graphs import GraphOptions, export_graph
from rdnet_mm.engine.export.onnx_file import OPSET
from rdnet_mm.tasks import task_of
from rdnet_mm.tasks.export import Graph
from tests.runtimes import RUNTIMES

#: task -> its config, and its input sizes.
CASES = {
    'cls': ('rdnet_t_in1k', [(224, 224), (512, 512)]),
    'seg': ('upernet_rdnet_t_ade20k', [(256, 256), (512, 512), (768, 768)]),
    'det': ('mask_rcnn_rdnet_t_1x_coco', [(320, 416), (800, 1216)]),
}


def in_pytorch(cfg, model):
    """The same work as the graph. A detector also pastes its masks, as it always does."""
    task = task_of(cfg)
    if task.name != 'det':
        return task.exporter.graph(model)

    def predict(images):
        samples = task.random_batch(1, images.shape[2:], 1)['data_samples']
        return model.predict(images, samples)

    return predict


def write_stock(cfg, shape, path):
    graph = task_of(cfg).exporter.graph(model_of(stock_config(cfg))).eval()
    Graph.prepare(graph)  # only what ONNX needs: it has no adaptive pooling
    options = dict(input_names=['images'], opset_version=OPSET, external_data=False)
    with quiet():
        torch.onnx.export(graph, (torch.randn(1, 3, *shape),), path, dynamo=True, **options)
    return path


def cpu_seconds(works, images, repeats):
    """The median time of each of `works`, after one run to warm up."""

    def once(work):
        start = time.process_time()
        work(images)
        return time.process_time() - start

    rounds = [list(map(once, works)) for _ in range(1 + repeats)]
    return list(map(median, zip(*rounds[1:], strict=True)))


def measure(name, shapes, folder, repeats):
    cfg = read_config(CASES[name][0])
    model = model_of(cfg)
    model.eval()
    if name == 'det':  # random weights detect nothing, and would leave the mask head idle
        model.roi_head.bbox_head.fc_cls.bias[:2] += 4
    ours = folder / 'ours.onnx'
    export_graph(cfg, model, {'preprocessing': {}}, ours, GraphOptions())
    for shape in shapes:
        files = {'ours': ours}
        if name == 'seg':
            files['stock'] = write_stock(cfg, shape, folder / 'stock.onnx')
        works = {('PyTorch', ''): in_pytorch(cfg, model)}
        works |= {(r, g): load(file) for r, load in RUNTIMES.items() for g, file in files.items()}
        times = cpu_seconds(list(works.values()), torch.randn(1, 3, *shape), repeats)
        seconds = dict(zip(works, times, strict=True))
        for (runtime, graph), time_taken in seconds.items():
            stock = seconds.get((runtime, 'stock'))
            speed = f'{stock / time_taken:.2f}× stock' if stock else ''
            size = f'{shape[0]}×{shape[1]}'
            print(
                f'{name:5}{size:11}{runtime:13}{graph:10}{time_taken:7.3f} s  {speed}', flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add('--tasks', nargs='+', choices=list(CASES), default=list(CASES))
    add('--shape', nargs=2, type=int, metavar=('H', 'W'), help='time only this input size')
    add('--repeats', type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(hardware(torch.device('cpu')))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        run = partial(measure, folder=Path(folder), repeats=args.repeats)
        for name in args.tasks:
            run(name, [tuple(args.shape)] if args.shape else CASES[name][1])


if __name__ == '__main__':
    main()
