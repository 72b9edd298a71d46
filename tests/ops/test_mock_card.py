"""The rules that the mock card keeps. On a real card the same tests show that they are CUDA's."""

import pytest
import torch

pytestmark = pytest.mark.gpu


def test_host_and_card_mix_only_through_scalars_indices_and_copies():
    on_card, on_host = torch.arange(3.0, device="cuda"), torch.ones(3)
    with pytest.raises(RuntimeError):
        on_card + on_host
    with pytest.raises(RuntimeError):
        on_host[on_card.long()]
    with pytest.raises(TypeError):
        on_card.numpy()
    total = on_card[torch.tensor([2, 0, 1])] + on_host[0] + on_host.cuda()
    assert total.is_cuda and total.cpu().is_cpu and total.tolist() == [4, 2, 3]


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.copy_(torch.ones(3)),
    ],
    ids=["item", "download", "mask", "nonzero", "upload"],
)
def test_what_waits_for_the_device(wait):
    x, pinned = torch.ones(3, device="cuda"), torch.ones(3).pin_memory()
    torch.cuda.set_sync_debug_mode("error")
    try:
        x.copy_(pinned, non_blocking=True)
        with pytest.raises(RuntimeError):
            wait(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_graph_changes_nothing_until_it_replays_and_then_runs_no_python():
    x, graph, factor = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph(), 3
    with torch.cuda.graph(graph):
        y = x.add_(1) * factor
    assert x.tolist() == [1, 1]
    factor = 100
    graph.replay()
    graph.replay()
    assert (x.tolist(), y.tolist()) == ([3, 3], [9, 9])
