# Needs Python 3.11+, JDK 17, Maven and a C and C++ compiler. All else is installed under build/.

NEWEST_SPARK := 4.3.0
OLDEST_SPARK := 3.5.10
SPARK ?= $(NEWEST_SPARK)
RAPIDS ?= 26.08.1
PYTHON ?= python3
PYTHON39 ?= python3.9
TORCH ?= torch
# More than the two cores, since the tests often wait.
WORKERS ?= 3
TESTS ?= tests $(addprefix --ignore tests/,books doctor hosts integrations lending platforms unedited)
GPU_PYTHON ?= $(firstword $(wildcard build/venv/bin/python) $(PYTHON))

SCALA := $(if $(filter 3.%,$(SPARK)),2.12,2.13)
BIN := build/venv/bin
INSTALL := $(BIN)/uv pip install -q --system-certs
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' python/gpu_arbiter/__init__.py)
MVN = mvn -B -q -f jvm/pom.xml -Drevision=$(VERSION) $(if $(filter 2.13,$(1)),-Pscala-2.13)
JAR = python/gpu_arbiter/jars/spark-gpu-arbiter_$(1).jar
RUN := PYTHONPATH=$(CURDIR)/build/pyspark/$(SPARK) $(BIN)/python
RUN39 := PYTHONPATH=$(CURDIR)/python:$(CURDIR)/build/pyspark/$(OLDEST_SPARK) \
	PYSPARK_PYTHON=$(CURDIR)/build/venv39/bin/python build/venv39/bin/python
# A real RAPIDS release needs its own PySpark, whose folder rapids.natives prints.
PYTEST_ON_RAPIDS = pyspark=$$(PYTHONPATH=tests:build/pyspark/$(SPARK) $(BIN)/python -m rapids.natives $(RAPIDS)) \
	&& GPU_ARBITER_RAPIDS=$(RAPIDS) PYTHONPATH=$$pyspark $(BIN)/python -m pytest
NATIVE := python/gpu_arbiter/_allocators/native-aarch64.so
SOURCES := jvm/pom.xml $(shell find jvm/src/main -type f) $(shell find python -name '*.py') $(NATIVE)

# Libraries that are large, or that clash with build/venv, each get a folder under build/libs.
LIBS_rapids-ml-24 := --no-deps spark-rapids-ml==24.12.0
LIBS_connect := pyspark-client==$(NEWEST_SPARK)
LIBS_torch := torch==2.14.1 torchvision==0.29.1 timm==1.0.32 sentence-transformers==6.3.0 \
	transformers==5.27.1 accelerate==1.16.0 numpy==2.4.6
LIBS_torch-oldest := torch==2.3.1
LIBS_jax := jax==0.10.2 jax-cuda13-plugin==0.10.2
LIBS_tensorflow := tensorflow==2.22.0
PYTEST_WITH = PYTHONPATH=$(CURDIR)/build/pyspark/$(SPARK):$(CURDIR)/build/libs/$(1) \
	$(BIN)/python -m pytest

# What depends on Spark's version: its workers, their retirement and re-runs, barrier stages, the
# plugin's start, the UI and the event log.
BY_SPARK := $(addprefix tests/,$(addprefix spark/test_,admission.py holder_ends.py launch.py udfs.py) \
	$(addprefix auto/test_,children.py hook.py unedited.py) monitoring books/test_leftovers.py \
	$(addprefix integrations/test_,enable.py predict_batch_udf.py))

export SPARK_LOCAL_IP := 127.0.0.1
# These builds are short, so the JVM's quick compiler serves them best.
export MAVEN_OPTS ?= -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:ReservedCodeCacheSize=128m
unexport SPARK_HOME
# uv compiles nothing, so Python has to keep the bytecode of what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup jars dist demo demo-embeddings test test-scala test-python test-unedited test-torch
.PHONY: test-rapids test-oldest test-rest test-all soak bench gpu-check gpu-check-bundle docs lint format clean

# The stand-in for RAPIDS is built first, or else pytest's processes would all build it at once.
setup: build/simgpu.done build/pyspark/$(SPARK).done $(call JAR,$(SCALA))
	PYTHONPATH=tests:build/pyspark/$(SPARK) $(BIN)/python -m rapids.standin

jars: $(call JAR,2.12) $(call JAR,2.13)

dist: build/venv.done
	rm -rf dist/maven dist/spark_gpu_arbiter-*
	$(BIN)/python -m build --no-isolation
	jvm/dist.sh $(VERSION)

demo: setup
	$(RUN) tests/demo.py

demo-embeddings: setup build/libs/torch.done
	PYTHONPATH=$(CURDIR)/build/pyspark/$(SPARK):$(CURDIR)/build/libs/torch $(BIN)/python tests/demo_embeddings.py

test: test-scala test-python

test-scala:
	$(call MVN,$(SCALA)) test $(SCALA_ARGS)

test-python: setup jars build/libs/connect.done
	$(RUN) -m pytest -n $(WORKERS) --dist loadfile $(TESTS) $(PYTEST_ARGS)

test-unedited: setup build/libs/torch.done
	$(call PYTEST_WITH,torch) -n $(WORKERS) --dist worksteal tests/unedited $(PYTEST_ARGS)

test-torch: setup build/libs/$(TORCH).done
	$(call PYTEST_WITH,$(TORCH)) -n $(WORKERS) --dist worksteal -k torch tests/auto/test_torch.py \
		tests/auto/test_injection.py tests/auto/test_interruptions.py \
		tests/client/test_allocators.py tests/client/test_interleavings.py \
		tests/integrations/test_torch.py $(PYTEST_ARGS)

test-rapids: setup jars
	$(PYTEST_ON_RAPIDS) -n $(WORKERS) --dist loadfile tests/lending tests/rapids $(PYTEST_ARGS)

# The oldest PyTorch is built for CUDA 12, so the simulated card needs that runtime too. Python 3.9
# runs on the oldest Spark, since 4.3 needs a later one. The demo sees no GPU, so it declares a card.
test-oldest: build/venv39.done build/simgpu.done build/libs/torch-oldest.done
	$(MAKE) test-python SPARK=$(OLDEST_SPARK) TESTS="$(BY_SPARK)"
	$(MAKE) test-python SPARK=3.4.4 WORKERS=0 TESTS=tests/auto/test_hook.py PYTEST_ARGS="-k smoke"
	$(MAKE) test-unedited SPARK=$(OLDEST_SPARK) PYTEST_ARGS="-k 'test_torch_jobs or test_card_jobs or abort or keeps_no_null'"
	PYTHONPATH=tests $(BIN)/python -m simgpu.build build/libs/torch-oldest/nvidia/cuda_runtime/include
	$(MAKE) test-torch SPARK=$(OLDEST_SPARK) TORCH=torch-oldest
	$(RUN39) -m pytest $(addprefix tests/client/test_,account.py gpu_lease.py public_api.py)
	CUDA_VISIBLE_DEVICES= $(RUN39) -m gpu_arbiter.cli demo

# What CI has no time for.
test-rest: setup demo-embeddings build/promtool $(addprefix build/libs/,jax.done tensorflow.done rapids-ml-24.done)
	$(MAKE) test-python TESTS=tests/lending
	$(MAKE) test-python SPARK=$(OLDEST_SPARK) TESTS=tests/platforms
	$(MAKE) test-rapids RAPIDS=26.08.1-spark4
	$(MAKE) test-rapids RAPIDS=25.04.0
	$(call PYTEST_WITH,rapids-ml-24) tests/integrations/test_rapids_ml.py tests/integrations/test_enable.py
	$(call PYTEST_WITH,jax) -k jax tests/integrations/test_fixed_limits.py
	$(call PYTEST_WITH,tensorflow) -k tensorflow tests/integrations/test_fixed_limits.py
	$(call MVN,$(SCALA)) test -Dsuites=gpuarbiter.executor.CrowdedHostSuite
	$(MAKE) dist gpu-check-bundle
	$(RUN) -m pytest -n 2 --dist loadfile $(addprefix tests/slow/,real_jar_checks.py bundle_checks.py cluster_checks.py neighbour_checks.py prometheus_checks.py install_checks.py upgrade_checks.py)

test-all:
	.ci/run
	$(MAKE) test-rest

soak: setup jars build/libs/torch.done
	GPU_ARBITER_SEEDS=20000 $(call MVN,$(SCALA)) test \
	  -Dsuites=gpuarbiter.ledger.sim.SimulationSuite,gpuarbiter.ledger.sim.NoHarmSuite,gpuarbiter.ledger.sim.SharingSuite
	GPU_ARBITER_JOBS=80 $(call PYTEST_WITH,torch) -n 2 tests/unedited/test_generated_jobs.py
	GPU_ARBITER_POINTS=all $(call PYTEST_WITH,torch) -n 2 -rP --show-capture=stdout tests/auto/test_injection.py
	$(RUN) -m pytest -s tests/slow/soak_checks.py tests/slow/sharing_soak_checks.py
	$(PYTEST_ON_RAPIDS) -s tests/slow/lending_soak_checks.py

bench: setup build/libs/torch.done
	$(call MVN,$(SCALA)) test-compile
	$(RUN) benchmarks/run.py $(BENCH_ARGS)

# A GPU host without Maven runs the build/gpu-check that was brought to it.
gpu-check: $(if $(shell command -v mvn),build/gpu-check/run)
	PYTHON=$(GPU_PYTHON) build/gpu-check/run $(CHECK_ARGS)

gpu-check-bundle: build/gpu-check/run
	rm -rf build/gpu-check/runtime && mkdir -p dist
	jlink --add-modules java.base,java.logging,java.management,jdk.unsupported \
	  --strip-java-debug-attributes --no-header-files --no-man-pages --output build/gpu-check/runtime
	tar czf dist/gpu-check.tar.gz -C build gpu-check

docs: setup
	GPU_ARBITER_WRITE_DOCS=1 $(call MVN,$(SCALA)) test \
	  -Dsuites=gpuarbiter.conf.SettingsPageSuite,gpuarbiter.ledger.PolicyPageSuite
	PYTHONPATH=python:tests:build/pyspark/$(SPARK) $(BIN)/python tests/monitoring/screenshot.py docs/gpu-memory-tab.png

# Building the jars runs both compilers, with warnings as errors.
lint: build/venv.done jars
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(call MVN,2.13) spotless:check

format: build/venv.done
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(call MVN,2.13) spotless:apply

clean:
	rm -rf build dist jvm/target python/gpu_arbiter/jars python/gpu_arbiter/_allocators/*.so

$(call JAR,%): $(SOURCES)
	rm -rf jvm/target/$*/classes/gpu_arbiter jvm/target/$*/classes/startup
	$(call MVN,$*) -Dmaven.test.skip -DskipTests package

$(NATIVE): python/native/build.py $(wildcard python/native/*.cpp python/native/*.h) | build/venv.done
	$(BIN)/python $<

build/venv.done: $(wildcard tests/requirements*.txt)
	$(PYTHON) -m venv build/venv
	$(BIN)/pip install -q pip==26.3.1 uv==0.13.15
	$(INSTALL) -p build/venv $(addprefix -r ,$^)
	touch $@

build/venv39.done: tests/client/requirements-python39.txt | build/venv.done
	$(PYTHON39) -c 'import sys; assert sys.version_info[:2] == (3, 9), sys.version'
	$(PYTHON39) -m venv --clear build/venv39
	$(INSTALL) -p build/venv39 -r $<
	touch $@

build/pyspark/%.done: | build/venv.done
	$(INSTALL) -p build/venv --target build/pyspark/$* pyspark==$*
	$(BIN)/python tests/support/bytecode.py build/pyspark/$*/pyspark
	touch $@

build/simgpu.done: build/venv.done $(shell find tests/simgpu -type f -not -name '*.pyc')
	PYTHONPATH=tests $(BIN)/python -m simgpu.build
	touch $@

build/gpu-check/run: build/pyspark/$(SPARK).done $(call JAR,$(SCALA)) \
  $(shell find benchmarks/gpu_check jvm/src/test/scala/gpuarbiter/bench -type f -not -name '*.pyc')
	$(call MVN,$(SCALA)) test-compile
	benchmarks/gpu_check/assemble.sh $(SCALA) build/pyspark/$(SPARK)/pyspark/jars

# Debian's package is only unpacked, since installing it would start a server.
build/promtool:
	mkdir -p build/prometheus
	cd build/prometheus && { command -v promtool || { apt-get download -q prometheus >&2 \
	  && dpkg -x prometheus_*.deb . && realpath usr/bin/promtool; }; } > path
	ln -sf "$$(cat build/prometheus/path)" $@

build/libs/%.done: | build/venv.done
	$(INSTALL) -p build/venv --target build/libs/$* $(LIBS_$*)
	touch $@
