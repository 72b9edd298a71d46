"""A CNN's trunk in the inference engines that we compare with, in float32."""

import numpy as np
import pytest
import torch
from torch.nn.utils.fusion import fuse_conv_bn_eval


def onnx_runtime(trunk, x, folder, threads):
    runtime = pytest.importorskip("onnxruntime")
    torch.onnx.export(trunk, (x,), folder / "trunk.onnx", input_names=["x"], dynamo=False)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    session = runtime.InferenceSession(folder / "trunk.onnx", options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x.numpy()})[0]


def ncnn(units, x, folder, threads):
    """Batch norm and ReLU are folded in, as ncnn's converters do. It takes one clip at a time."""
    library = pytest.importorskip("ncnn")
    layers, weights = [("Input", "")], []
    for conv, bn, pool in units:
        folded, size = fuse_conv_bn_eval(conv, bn), conv.kernel_size[0]
        layers.append(
            ("Convolution", f"0={conv.out_channels} 1={size} 4={size // 2} 5=1 6={conv.weight.numel()} 9=1")
        )
        weights += [bytes(4), *(value.detach().numpy().tobytes() for value in (folded.weight, folded.bias))]
        if pool != "none":
            layers.append(("Pooling", f"0={int(pool == 'avg')} 1=2 2=2 5=1"))
    lines = [
        f"{kind} layer{i} {f'1 1 map{i - 1}' if i else '0 1'} map{i} {options}"
        for i, (kind, options) in enumerate(layers)
    ]
    (folder / "trunk.param").write_text("\n".join(["7767517", f"{len(layers)} {len(layers)}", *lines, ""]))
    (folder / "trunk.bin").write_bytes(b"".join(weights))

    net = library.Net()
    net.opt.num_threads = threads
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_storage = net.opt.use_vulkan_compute = False
    net.load_param(str(folder / "trunk.param"))
    net.load_model(str(folder / "trunk.bin"))

    def run_clip(clip):
        with net.create_extractor() as extractor:
            extractor.input("map0", library.Mat(clip))
            return np.array(extractor.extract(f"map{len(layers) - 1}")[1])

    return lambda: [run_clip(clip) for clip in x.numpy()]
