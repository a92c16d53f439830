"""The operator cases and the light models that ship inside the onnx package."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import convcalc
from convcalc.readers.onnx.walking import RULES

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
CLAIMED = {*RULES, "Shape", "Size"}


def array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else None


def cases():
    """Each case of one claimed operator, on tensors that are not empty."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases(None)
    for case in collected:
        inputs, outputs = ([*map(array, values)] for values in case.data_sets[0])
        first, *others = case.model.graph.node
        tensors = all(value is not None for value in inputs + outputs)
        if first.op_type in CLAIMED and not others and tensors and inputs[0].size * outputs[0].size:
            yield case, inputs, outputs


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 23, reason="it cannot load all its own cases")
def test_every_claimed_operator_gives_the_shapes_of_its_cases(tmp_path):
    """Once with only the first operand as an input, and once with every float one."""
    wrong, seen = [], set()
    for number, (case, inputs, outputs) in enumerate(cases()):
        operator = case.model.graph.node[0].op_type
        seen.add(operator)
        for floats_too in {False, len(inputs) > 1 and operator not in ("Resize", "Upsample")}:
            model = onnx.ModelProto.FromString(case.model.SerializeToString())
            for declared, values in zip(model.graph.input[1:], inputs[1:], strict=True):
                if not (floats_too and values.dtype.kind == "f" and values.size):
                    model.graph.initializer.append(numpy_helper.from_array(values, declared.name))
            for declared in model.graph.output:  # or the file itself would give the answer
                declared.type.tensor_type.ClearField("shape")
            onnx.save(model, path := tmp_path / f"{number}-{floats_too}.onnx")
            report = convcalc.analyze(path)
            got = [report.network.tensor(one.tensor).shape for one in report.network.graph.outputs]
            wanted = [values.shape for values in outputs if values.size]
            # An attention's cache is left out where it is made of constants alone.
            if got != wanted and not (operator == "Attention" and set(got) <= set(wanted)):
                wrong.append((case.name, got, wanted))
    assert wrong == []
    assert {name for name in CLAIMED - seen if onnx.defs.has(name)} == set()


@pytest.mark.parametrize("path", sorted(LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_a_light_model_has_the_shapes_that_onnx_infers(path):
    report = convcalc.analyze(path)
    output = onnx.load_tensor(str(path).replace(".onnx", "_output_0.pb"))
    assert (report.output, report.exact) == (tuple(output.dims), True)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), data_prop=True).graph
    inferred = {
        one.name: tuple(dim.dim_value for dim in one.type.tensor_type.shape.dim)
        for one in (*graph.value_info, *graph.output)
    }
    tensors = report.network.graph.exported.tensors
    ours = {name: report.network.tensor(tensor).shape for tensor, name in tensors.items()}
    assert len(ours) > 15
    assert ours == {name: inferred[name] for name in ours}
