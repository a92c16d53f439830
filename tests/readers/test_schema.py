"""The schema and the parser agree on keys and types, both ways."""

import copy
import json
import random

import jsonschema
import pytest
import yaml

from convcalc import SpecError
from convcalc.layers import BY_NAME
from convcalc.readers.origin import Overrides
from convcalc.readers.spec.reading import Spec
from convcalc.readers.spec.schema import schema
from tests.conftest import ROOT

VALIDATOR = jsonschema.Draft7Validator(schema())


def parses(content):
    try:
        spec = Spec(content)
        spec.graph(Overrides())
        spec.cases()
    except SpecError:
        return False
    return True


def test_the_command_prints_a_schema_that_takes_the_shipped_specs(cli):
    printed = json.loads(cli("schema").stdout)
    jsonschema.Draft7Validator.check_schema(printed)
    validator = jsonschema.Draft7Validator(printed)
    for path in (ROOT / "specs").glob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_bytes()))


BLOCK = "blocks: {unit: {args: [width], layers: [relu]}}\n"
VALID = [
    "Input: [1, 2]\nLAYERS: [relu]",
    "vars:\nblocks:\nexpect:\ncases:\nlayers: relu",
    "- {Type: torch.nn.max_pool_2d, Kernel-Size: 2, REPEAT: 2}",
    "- {type: 'conv:k3 conv:k5', stride: 2}",
    "inputs: {a: [1, 2], b: {shape: '1,2', DType: long}}\nlayers: [relu]\noutputs: {y: relu1}",
    "- nn.Sequential(nn.ReLU())\n- relu->tanh",
    "- {conv: '8,k3'}\n- {relu: }\n- {Conv2d: [3, 8, 3]}",
    "- {branches: [[relu], [], null, tanh], merge: add}",
    "layers: [relu]\nexpect: [causal, '!exact', 'rf>=1', {Output.1: 2}]\nx-mine: 1",
    BLOCK + "layers: [unit(3), {type: unit, width: 3}, {unit: {width: 3}}]",
    "blocks: {conv: {args: [width], layers: [relu]}}\nlayers: [{type: conv, width: 3}]",
]
INVALID = [
    "inputs: [1, 2]\nlayers: [relu]",
    "inputs: {a: {shap: [1, 2]}}\nlayers: [relu]",
    "version: 2\nlayers: [relu]",
    "- {typ: Conv2d, kernel_size: 3}",
    "- {type: Conv2dd}",
    "- Conv2dd(3, 8, 3)",
    "- {layers: [relu], repat: 2}",
    "- {relu: , repat: 2}",
    "- {name: alone}",
    "- {type: relu, layers: [relu]}",
    "- {type: relu, shortcut: [relu]}",
    "- {type: relu, expect: {layers: {a: {rf: 1}}}}",
    "layers: [relu]\nexpect: [{outptu: 1}]",
    "layers: [relu]\nexpect: 'rff>=1'",
    "layers: [relu]\nexpect: {outptu.1: 1}",
    "layers: [relu]\nexpect: {layers: {relu1: }}",
    BLOCK + "layers: [{type: relu, repat: 2}]",
    BLOCK + "layers: [{layers: [unit(3)], repat: 2}]",
    "blocks: {unit: {args: [a]}}\nlayers: [relu]",
]


@pytest.mark.parametrize("text", VALID + INVALID)
def test_they_agree_on_what_people_write(text):
    content = yaml.safe_load(text)
    assert (VALIDATOR.is_valid(content), parses(content)) == (text in VALID,) * 2


def test_every_spelling_of_a_type_is_known():
    assert VALIDATOR.is_valid([name.upper() for name in BY_NAME])


EVERY_FORM = yaml.safe_load("""
input: [1, 4, 32]
layers:
  - {type: Conv1d, out_channels: 4, kernel_size: 3, repeat: 2, expect: {local_rf: 5}}
  - conv1d: {kernel_size: 3, stride: 1}
  - {maxpool: , kernel_size: 2}
  - {residual: [{type: relu}], shortcut: [{tanh: }], merge: mul}
  - {branches: [[{type: relu, if: true}], []], ignore: holes}
expect: {causal: false, layers: {}}
cases: [{size: 40, rejected: false, expect: [{params: 3}]}]
""")


def mappings(value):
    if isinstance(value, dict) and value:
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from mappings(inner)


def test_they_agree_on_respelt_and_misspelt_keys():
    rng, verdicts = random.Random(0), set()
    for _ in range(40):
        content = copy.deepcopy(EVERY_FORM)
        mapping = rng.choice(list(mappings(content)))
        key = rng.choice(list(mapping))
        at = rng.randrange(1, len(key))
        new = rng.choice(
            [key.upper(), f"{key[:at]}_{key[at:]}", key[:at] + key[at + 1 :], key + "x"]
        )
        pairs = [(new if name == key else name, value) for name, value in mapping.items()]
        mapping.clear()
        mapping.update(pairs)
        verdicts.add(parses(content))
        assert VALIDATOR.is_valid(content) == parses(content), (key, new)
    assert verdicts == {True, False}
