"""`dcasefast bench`."""

from typing import Annotated

from typer import Option

from .doctor import describe_cpu
from .options import Device
from .show import print_table

_DEFAULT_CLIPS = {"cpu": 4, "cuda": 32}


def bench(
    batch_size: Annotated[
        int | None, Option(min=1, max=4096, help="10 s clips at a time.  [default: 4, or 32 on a GPU]")
    ] = None,
    seconds: Annotated[float, Option(min=0, max=3600, help="The time for each measurement.")] = 0.5,
    device: Device = None,
    model: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Time this model instead: any name that train takes, such as timm/resnet18."
        ),
    ] = None,
) -> None:
    """Time the kernels, or a model, beside stock PyTorch on this machine."""
    import torch

    from ..diagnostics import time_kernels
    from ..inference.device import choose_device, default_precision

    chosen = choose_device(device)
    clips = batch_size or _DEFAULT_CLIPS[chosen.type]
    print(
        f"{chosen}:",
        describe_cpu()
        if chosen.type == "cpu"
        else f"{torch.cuda.get_device_name(chosen)}, {default_precision(chosen)}",
    )
    print(f"Stock is eager torch {torch.__version__} with channels-last layers.\n", flush=True)
    rows = [
        [name, f"{1e3 * ours:.3f}", f"{1e3 * stock:.3f}", f"{stock / ours:.1f}x"]
        for name, ours, stock in time_kernels(chosen, clips, seconds, model)
    ]
    print_table([f"{clips} clips of 10 s", "ours, ms", "stock, ms", "speed-up"], rows)
