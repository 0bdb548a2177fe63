PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
STAMP := $(shell date +%Y-%m-%d_%H-%M-%S)

.PHONY: run test lint study rates bench

run: $(INSTALLED)
	$(BIN)/python -m noisebatch.train $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

# DATA=PATH reads an image folder. Without it, CIFAR-10 is downloaded.
STUDY = $(BIN)/python -m noisebatch.train -m experiment=study \
	$(if $(DATA),data=image_folder "data.path='$(DATA)'") $(ARGS)

# A run that diverges is marked in the report, and must not stop the others.
study: OUT ?= outputs/$(STAMP)_study
study: $(INSTALLED)
	$(STUDY) controller=fixed controller.batch_size=32,128,512 hydra.sweep.dir=$(OUT)/fixed || [ $$? = 1 ]
	$(STUDY) controller=raw,variance controller.C=50,100,200 hydra.sweep.dir=$(OUT)/adaptive || [ $$? = 1 ]
	$(BIN)/python -m noisebatch.report $(OUT)

rates: $(INSTALLED)
	$(BIN)/python benchmarks/rates.py

bench: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/throughput.py $(if $(DATA),"$(DATA)")
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/batch_norm.py $(if $(DATA),"$(DATA)")

$(INSTALLED): pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@
