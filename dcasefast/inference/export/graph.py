"""From torch modules to an ONNX graph whose sizes are all open.

It uses torch's tracing exporter, which keeps a GRU one operator over any number of steps and takes a second
where the newer one takes many. Under it a size is a tensor, so the modules compute with sizes and never
branch on them.
"""

import io
import warnings
from typing import Any, cast

import onnx
import torch
from torch import Tensor, nn

OPSET = 17
_OUR_DOMAIN = "dcasefast"

# Each value's name, and the names of its open axes by position.
Signature = dict[str, dict[int, str]]


def size(tensor: Tensor, axis: int) -> Tensor:
    return cast(Tensor, tensor.size(axis))


def positions(count: Tensor) -> Tensor:
    return torch.arange(cast(int, count))


def ceil_divide(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    return (dividend + (divisor - 1)) // divisor


def pick(values: Tensor, axis: int, index: Tensor) -> Tensor:
    """`values` with `axis` replaced by the axes of `index`. It becomes a Gather, which copies whole rows."""
    return values[(slice(None),) * axis + (index,)]


class RowByRow(nn.Module):
    """Applies `body` to each row of a tensor in turn, as a Scan. Only one row's activations then take memory.

    Rows have the shape of `row`. With `stride` their axis 1 may have any length, and a result's axis 0 is
    that many times shorter.
    """

    def __init__(self, body: nn.Module, row: Tensor, stride: int | None = None) -> None:
        super().__init__()
        inputs, outputs = ({1: "frames"}, {0: "steps"}) if stride else ({}, {})
        self.body = trace(body, row, {"row": inputs}, {"result": outputs}).graph
        with torch.no_grad():
            self.result_shape, self.stride = list(body(row).shape), stride
        # A name would tie the sizes of different loops together.
        for value in (*self.body.input, *self.body.output):
            for axis in value.type.tensor_type.shape.dim:
                axis.ClearField("dim_param")

    def forward(self, rows: Tensor) -> Tensor:
        return cast(Tensor, _Placeholder.apply(rows, self))


class _Placeholder(torch.autograd.Function):
    """Has only the shape of a loop's results. `trace` puts the loop in its place."""

    @staticmethod
    def forward(context: Any, rows: Tensor, loop: RowByRow) -> Tensor:
        first, *others = loop.result_shape
        return torch.zeros(len(rows), int(rows.shape[2]) // loop.stride if loop.stride else first, *others)

    @staticmethod
    def symbolic(graph: Any, rows: Any, loop: RowByRow) -> Any:
        first, *others = loop.result_shape
        out = graph.op(f"{_OUR_DOMAIN}::RowByRow", rows, loop_s=str(id(loop)))
        return out.setType(rows.type().with_sizes([None, None if loop.stride else first, *others]))


def trace(module: nn.Module, example: Tensor, inputs: Signature, outputs: Signature) -> onnx.ModelProto:
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), io.BytesIO() as file:
        torch.onnx.export(
            module.eval(),
            (example,),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=inputs | outputs,
            opset_version=OPSET,
            autograd_inlining=False,
            dynamo=False,
        )
        model = onnx.load_from_string(file.getvalue())
    loops = {str(id(loop)): loop for loop in module.modules() if isinstance(loop, RowByRow)}
    for number, node in enumerate(node for node in model.graph.node if node.domain == _OUR_DOMAIN):
        body = onnx.compose.add_prefix_graph(loops[node.attribute[0].s.decode()].body, f"loop{number}/")
        node.CopyFrom(onnx.helper.make_node("Scan", node.input, node.output, body=body, num_scan_inputs=1))
    del model.opset_import[:], model.graph.value_info[:]
    model.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    return model
