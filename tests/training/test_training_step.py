import contextlib

import pytest
import torch

from dcasefast import create_model
from dcasefast.ops.mixup_batch import mixup_batch, plan_tensor
from dcasefast.training.batches import feeding as batches
from dcasefast.training.loop import deterministic_mode
from tests.support.steps import CPU, GPU, STEPS, losses_and_state, make_step


@pytest.mark.parametrize("amsgrad", [False, True])
def test_the_step_is_plain_adamw_on_the_planned_batches(amsgrad):
    step, bank, sampler = make_step(CPU, 16, 8, fused=False, weight_decay=0.5, amsgrad=amsgrad)
    assert ("adam.fc.bias.max_exp_avg_sq" in step.state()) == amsgrad
    torch.manual_seed(0)
    model = create_model("cnn9-avg", 3, fused=False).to(memory_format=torch.channels_last)
    model.load_state_dict(step.model.state_dict())
    groups = [
        {"params": [parameter], "weight_decay": 0.5 * (parameter.ndim > 1)}
        for parameter in model.parameters()
    ]
    optimiser = torch.optim.AdamW(groups, amsgrad=amsgrad)
    for index, rate in ((1, 1e-3), (sampler.steps_per_block + 2, 3e-4)):
        plans = plan_tensor(sampler.block(index // sampler.steps_per_block)).split(4)
        batch = mixup_batch(bank, plans[index % sampler.steps_per_block], 16)
        loss = -(model(batch.inputs).clip_logits.log_softmax(1) * batch.clip_targets).sum(1).mean()
        optimiser.zero_grad()
        loss.backward()
        for group in optimiser.param_groups:
            group["lr"] = rate
        optimiser.step()
        assert step(index, rate).item() == pytest.approx(loss.item(), rel=1e-3)
    for ours, theirs in zip(step.model.parameters(), model.parameters(), strict=True):
        assert (ours - theirs).abs().mean() < 2e-6


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("precision", "timed"), [("bf16", False), ("fp16", True)])
def test_a_graph_gives_the_eager_results_with_no_trace_of_its_warm_up(precision, timed, fused):
    settings = {"precision": precision, "timed": timed, "fused": fused}
    replayed, eager = (losses_and_state(GPU, cuda_graph=graph, **settings) for graph in (True, False))
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0)
    assert replayed[1]["model.conv_block1.bn1.num_batches_tracked"] == len(STEPS)


@pytest.mark.gpu
def test_a_bank_in_host_memory_trains_alike(monkeypatch):
    on_device, _ = losses_and_state(GPU, precision="fp32", timed=True)
    monkeypatch.setattr(batches, "_BANK_MEMORY_SHARE", 0)
    on_host, _ = losses_and_state(GPU, precision="fp32", timed=True)
    torch.testing.assert_close(on_host, on_device, rtol=1e-2, atol=0)
    torch.testing.assert_close(on_host.cpu(), losses_and_state(CPU, timed=True)[0], rtol=1e-2, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("cuda_graph", [True, False])
def test_steps_never_wait_for_the_gpu(precision, cuda_graph):
    step, *_ = make_step(GPU, precision=precision, cuda_graph=cuda_graph)
    step(0, 1e-4)
    with contextlib.ExitStack() as restore:
        restore.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        losses = [step(index, 1e-4).clone() for index in STEPS]
    assert torch.stack(losses).isfinite().all()


@pytest.mark.gpu
def test_scoring_between_replays_sees_the_new_weights_and_disturbs_nothing():
    features, (expected, _) = torch.randn(2, 1, 32, 64, device=GPU), losses_and_state(GPU)
    stock = create_model("cnn9-avg", 3, fused=False).to(GPU).eval()
    with deterministic_mode():
        step, *_ = make_step(GPU, deterministic=True)
        for index, loss in zip(STEPS, expected, strict=True):
            assert step(index, 1e-4 * (1 + index % 3)) == loss
            stock.load_state_dict(step.model.state_dict())
            with torch.no_grad(), torch.autocast("cuda", torch.float16):
                ours, theirs = step.model.eval()(features).clip_logits, stock(features).clip_logits
            step.model.train()
            assert (ours - theirs).norm() < 0.02 * theirs.norm()
