"""The text of the networks that convcalc is timed on: one-liners, specs and model files."""

STEM = ["-i", "1x3x224x224", "-l", "conv:64,k7,s2,p3 relu maxpool:3,s2,p1"]

LLAMA = """
from transformers import LlamaConfig, LlamaForCausalLM

def llama(width, inner, layers, heads, **settings):
    config = LlamaConfig(
        vocab_size=128_256, hidden_size=width, intermediate_size=inner, num_hidden_layers=layers,
        num_attention_heads=heads, num_key_value_heads=8, use_cache=False, **settings,
    )
    return LlamaForCausalLM(config)

def small():
    return llama(2048, 8192, 16, 32, tie_word_embeddings=True)

def large():
    return llama(8192, 28_672, 80, 64)
"""

TRAINING_SCRIPT = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

data = TensorDataset(torch.randn(512, 1, 28, 28), torch.randint(10, (512,)))
model = nn.Sequential(
    nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2304, 10)
)
optimizer = torch.optim.Adam(model.parameters())
for epoch in range({epochs}):
    for images, labels in DataLoader(data, batch_size=32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
"""

VOCODER = """
input: [1, 80, 800]
rate: 86
blocks:
  unit:
    args: [k, d]
    layers:
      - residual: ["lrelu conv:k=k,d=d,same,reflect lrelu conv:k=k,same,reflect"]
  stack:
    args: [k]
    layers: [{type: "unit(k, d)", for: {d: [1, 3, 5]}}]
layers:
  - conv:512,k7,p3
  - for: {width: [256, 128, 64, 32], up: [8, 8, 2, 2]}
    layers:
      - lrelu convtranspose:width,k=2*up,s=up,p=up//2
      - {branches: [stack(3), stack(7), stack(11)], merge: add}
  - conv:1,k7,p3 tanh
"""


def chain(count):
    """Written out line by line, with settings that vary."""
    lines = [f"Conv1d(8, 8, {2 * (i % 5) + 1}, padding={i % 5})" for i in range(count // 2)]
    return "input: [N, 8, 10000000]\nlayers:\n" + "".join(f"- {line}\n- ReLU()\n" for line in lines)


def dense_skips(count):
    """Every second layer merges three earlier ones."""
    pairs = (
        f"- {{type: 'conv:k3,p1', name: c{i}}}\n"
        f"- {{type: add, from: [-1, c{max(i - 1, 0)}, c{i // 2}]}}\n"
        for i in range(count // 2)
    )
    return "input: [N, 8, 10000000]\nlayers:\n" + "".join(pairs)


def leaking(count):
    """Every layer is expected to be causal, and none is."""
    layer = "- {type: 'conv:k3,same', expect: {causal: true}}\n"
    return "input: [1, 8, 4096]\nlayers:\n" + layer * count


def training_log(count):
    """No network at all. A line has about 67 bytes."""
    return "".join(
        f"2024-05-01 12:00:{i % 60:02} INFO epoch {i // 500} step {i}: loss=0.{i:05}, lr=0.001\n"
        for i in range(count)
    )
