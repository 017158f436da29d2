"""`Model.forward` holds every use of its weights, which is what torch's `fully_shard` needs of it."""

import sys

import pytest
import torch
import torch.distributed as dist

from align.records import Group, Reply
from tests import tiny

GROUPS = [Group([5, 6, 7], (Reply([8, 9]), Reply([10]))), Group([11], (Reply([12, 13, 14, 15]),))]


def shard_and_step(rank, folder, meeting):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=2)
    whole, sharded = tiny.policy(folder, trainable=True), tiny.policy(folder, trainable=True)
    mesh = init_device_mesh("cpu", (2,))
    for module in [*sharded.backbone.base_model.layers, sharded]:
        fully_shard(module, mesh=mesh)
    (whole(GROUPS, "logp").logp.sum() / 2).backward()
    sharded([GROUPS[rank]], "logp").logp.sum().backward()  # the processes' gradients are averaged
    for model in (whole, sharded):
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    for part, expected in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert part.to_local().numel() < expected.numel()
        torch.testing.assert_close(part.full_tensor(), expected, atol=1e-5, rtol=1e-5)
    (meeting.parent / f"agreed{rank}").touch()
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="FSDP on CPUs needs gloo's collectives")
def test_a_step_sharded_over_two_processes_equals_one_process(chat_model, tmp_path):
    torch.multiprocessing.spawn(shard_and_step, (chat_model, tmp_path / "meeting"), nprocs=2)
    assert len(list(tmp_path.glob("agreed*"))) == 2
