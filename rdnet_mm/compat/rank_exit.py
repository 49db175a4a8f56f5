"""If a gloo thread frees a tensor while Python shuts down, a successful run aborts."""

import gc

import torch
import torch.distributed as dist


def leave_ranks() -> None:
    """Close the process group and end its threads. Call this once nothing refers to the runner."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    dist.barrier()  # rank 0 may still be saving
    gc.collect()  # the runner is in a reference cycle, and its DDP wrapper keeps the threads alive
    world = dist.distributed_c10d._get_default_group()
    # torch 2.1 would wait for the threads with the GIL held, and hang. It lets go of the GIL only
    # if the last reference is to the backend.
    backend = world._get_backend(torch.device('cpu')) if dist.get_backend() == 'gloo' else None
    dist.destroy_process_group()
    del world, backend
