PYTHON ?= python3
SPEC ?= specs/resnet50.yaml
# Pinned so that the tests' oracle and the benchmark's peer do not move.
TORCH ?= torch==2.13.0
ZOO_TORCH ?= torch==2.14.1 torchvision==0.29.1

.PHONY: run test lint test-install test-versions bench zoo zoo-onnx docs clean

run: .venv/ready
	.venv/bin/convcalc $(SPEC)

test: .venv-dev/ready
	.venv-dev/bin/convcalc check specs --strict
	.venv-dev/bin/pytest -q -n auto

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy

test-install: .venv-dev/ready
	TORCH='$(TORCH)' bash .ci/install-test .venv-dev/bin

test-versions: .venv-dev/ready
	bash .ci/versions-test .venv-dev/bin

bench: .venv-bench/ready .venv-zoo/ready
	.venv-bench/bin/python benchmarks/bench.py --vision-python .venv-zoo/bin/python $(ARGS)

zoo: .venv-zoo/ready
	.venv-zoo/bin/python benchmarks/zoo.py $(ARGS)

zoo-onnx: .venv-zoo/ready
	.venv-zoo/bin/python benchmarks/zoo_onnx.py $(ARGS)

docs: .venv/ready
	.venv/bin/convcalc layers --format markdown > docs/layers.md

clean:
	rm -rf .venv .venv-* dist

.venv/ready: PACKAGES = -e .
.venv-dev/ready: PACKAGES = $(TORCH) -e '.[torch,onnx,plot,dev]'
.venv-bench/ready: PACKAGES = $(TORCH) -e '.[torch,onnx,plot]' torchinfo torchshapeflow onnx-tool
.venv-zoo/ready: PACKAGES = $(ZOO_TORCH) -e '.[onnx]' timm transformers diffusers torchinfo \
	torchlens torchscan monai einops segmentation_models_pytorch spandrel onnxruntime onnxscript

%/ready: pyproject.toml Makefile
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet $(PACKAGES)
	$*/bin/python -m compileall -q convcalc
	touch $@
