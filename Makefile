PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
STAMP := $(shell date +%Y-%m-%d_%H-%M-%S)

.PHONY: run test lint study rates bench gpu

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
	$(BIN)/python benchmarks/convergence/draw.py

# About eight hours on two cores. LIBSVM is a folder with a9a.bz2, w8a.bz2, news20.bz2 and
# heart_scale. FASHION holds Fashion-MNIST's four IDX archives, as Debian's package does.
FASHION ?= /usr/share/datasets/fashion-mnist
BENCH = $(BIN)/python benchmarks
CIFAR = $(if $(DATA),"$(DATA)")

bench: OUT ?= outputs/$(STAMP)_bench
bench: $(INSTALLED)
	@test -d "$(LIBSVM)" || { echo "set LIBSVM to the folder of the LIBSVM data sets"; exit 2; }
	$(BIN)/python -m pip install --quiet --editable ".[bench]" setuptools
	$(BIN)/python -m pip install --quiet --no-build-isolation cyanure
	$(MAKE) study rates OUT=$(OUT)/study
	$(BENCH)/sweep_figure.py
	$(BENCH)/throughput.py $(CIFAR)
	$(BENCH)/memory.py
	$(BENCH)/overhead.py
	$(BENCH)/accuracy.py
	$(BENCH)/monitored_jobs.py
	$(BENCH)/launches.py
	$(BENCH)/ranks.py
	$(BENCH)/step_costs.py $(CIFAR)
	$(BENCH)/interfaces.py
	$(BENCH)/own_data/accuracy.py
	$(BENCH)/own_data/scaling.py
	$(BENCH)/kills.py
	$(BENCH)/tracking.py
	$(BENCH)/controllers.py $(OUT)/controllers --fashion "$(FASHION)" $(if $(DATA),--cifar10 $(CIFAR))
	cp $(OUT)/controllers/controllers.png docs/figures/
	$(BENCH)/adam_geometry.py $(OUT)/controllers/mlp/final/fixed_64_0 $(OUT)/controllers/mlp/final/fixed_256_0
	PYTHONPATH=benchmarks $(BIN)/python -m untuned.compare --cifar10=$(CIFAR) --fashion="$(FASHION)" $(OUT)/untuned
	PYTHONPATH=benchmarks $(BIN)/python -m adaptive.compare --cifar10=$(CIFAR) --fashion="$(FASHION)" $(OUT)/adaptive
	$(BENCH)/efficient.py $(OUT)/efficient $(CIFAR)
	$(BENCH)/optimizers.py $(OUT)/optimizers "$(FASHION)"
	$(BENCH)/convex.py "$(LIBSVM)/a9a.bz2"
	$(BENCH)/linear_models/speed.py "$(LIBSVM)" $(if $(DATA),--cifar10 $(CIFAR)) --results $(OUT)/linear.json
	$(BENCH)/linear_models/drop_in.py
	$(BENCH)/linear_models/scaling.py

# The CUDA tests, then the main benchmarks. Their tables are written to OUT.
gpu: OUT ?= outputs/$(STAMP)_gpu.md
gpu: $(INSTALLED)
	$(BIN)/python -c "import torch; print(torch.cuda.get_device_name(), torch.__version__)" > $(OUT)
	$(BIN)/python -m pytest -m cuda -n 8 $(ARGS)
	$(BENCH)/overhead.py --device=cuda --no-peers >> $(OUT)
	$(BENCH)/throughput.py --device=cuda $(CIFAR) >> $(OUT)
	cat $(OUT)

$(INSTALLED): pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@
