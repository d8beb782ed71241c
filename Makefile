PYTHON ?= python3
BIN := .venv/bin
OLDER := 2.13 2.15 2.16 2.17 2.19

.PHONY: image install demo test test-slow fuzz lint generate bench

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dask,dev,gcs,jax,keras2,litert,s3]"
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not very_slow"

test-slow: install .tools/exporter/.installed .tools/onnx/.installed $(OLDER:%=.tools/tensorflow-%/.installed)
	$(BIN)/python -m pytest tests/slow -o faulthandler_timeout=3600
	$(BIN)/python -m pytest --numprocesses 2 -m very_slow

# Hugging Face's models export with Keras 2, so they get an environment of their own.
.tools/exporter/.installed: Makefile
	$(PYTHON) -m venv .tools/exporter
	.tools/exporter/bin/python -m pip install --quiet "tensorflow==2.19.*" "tf-keras==2.19.*" "transformers==4.49.*" scikit-image
	touch $@

# tf2onnx needs an older TensorFlow and protobuf than ours. OpenVINO would report its use.
.tools/onnx/.installed: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "tensorflow==2.19.*" "tf2onnx==1.17.*" onnxruntime openvino
	$(@D)/bin/python -m pip uninstall --quiet --yes openvino-telemetry
	touch $@

# Any protobuf loads the code of an old compiler, and only a new one that of a new compiler.
.tools/protoc/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "grpcio-tools==1.49.1" "setuptools<80"
	touch $@

.tools/tensorflow-%/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "tensorflow==$*.*"
	touch $@

fuzz: install
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m tests.fuzz

lint: install .tools/protoc/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate.py --check

generate: install .tools/protoc/.installed
	$(BIN)/python scripts/generate.py

image: install
	deploy/check-image.sh

bench: install .tools/exporter/.installed .tools/onnx/.installed
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.loops
	$(BIN)/python -m benchmarks.rewriting
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.tuning
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.reducing
	$(BIN)/python -m benchmarks.mutants
	$(BIN)/python -m benchmarks.coverage
	$(BIN)/python -m benchmarks.verifying
	$(BIN)/python -m benchmarks.hlo
	$(BIN)/python -m benchmarks.batch
	$(BIN)/python -m benchmarks.server
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.training
