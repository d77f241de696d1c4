PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/.installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: install demo test test-all lint benchmark

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/elmtorch compare --config configs/demo.yaml

test: $(READY)
	$(PYTEST) -m "not slow"

test-all: $(READY)
	$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --quiet --upgrade --requirement $<
	# Its pins would hold back NumPy and mealpy for every peer, and it runs without them.
	.peers/bin/pip install --quiet --upgrade --no-deps evorbf
	touch $@

benchmark: $(READY) .peers/.installed
	$(BIN)/python benchmarks/speed.py .peers/bin/python
	$(BIN)/python benchmarks/interfaces.py
	$(BIN)/python benchmarks/scale.py
