# Needs Python 3.11+, JDK 17, Maven and a C and C++ compiler. All else is installed under build/.

NEWEST_SPARK := 4.3.0
SPARK ?= $(NEWEST_SPARK)
PYTHON ?= python3

SCALA := $(if $(filter 3.%,$(SPARK)),2.12,2.13)
BIN := build/venv/bin
MVN = mvn -B -q -f jvm/pom.xml $(if $(filter 2.13,$(1)),-Pscala-2.13)
JAR = python/gpu_arbiter/jars/spark-gpu-arbiter_$(1).jar
RUN := PYTHONPATH=$(CURDIR)/build/pyspark/$(SPARK) $(BIN)/python
SOURCES := jvm/pom.xml $(shell find jvm/src/main -type f) $(shell find python -name '*.py')

export SPARK_LOCAL_IP := 127.0.0.1
# These builds are short, so the JVM's quick compiler serves them best.
export MAVEN_OPTS ?= -XX:TieredStopAtLevel=1 -XX:+UseSerialGC
unexport SPARK_HOME

.PHONY: setup jars wheel demo test test-scala test-python test-rapids lint format clean

setup: build/simgpu.done build/pyspark/$(SPARK).done $(call JAR,$(SCALA))

jars: $(call JAR,2.12) $(call JAR,2.13)

wheel: build/venv.done
	$(BIN)/python -m build --wheel

demo: setup
	$(RUN) tests/demo.py

test: test-scala test-python

test-scala:
	$(call MVN,$(SCALA)) test $(SCALA_ARGS)

test-python: setup jars
	$(RUN) -m pytest $(PYTEST_ARGS)

test-rapids: setup jars
	$(RUN) -m pytest tests/rapids/real_jar_checks.py

lint: build/venv.done
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(call MVN,2.12) spotless:check test-compile
	$(call MVN,2.13) test-compile

format: build/venv.done
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(call MVN,2.12) spotless:apply

clean:
	rm -rf build dist jvm/target python/gpu_arbiter/jars

$(call JAR,%): $(SOURCES)
	rm -rf jvm/target/$*/classes/gpu_arbiter
	$(call MVN,$*) -Dmaven.test.skip -DskipTests package

build/venv.done: $(wildcard tests/requirements*.txt)
	$(PYTHON) -m venv build/venv
	$(BIN)/pip install -q pip==26.3.1
	$(BIN)/pip install -q $(addprefix -r ,$^)
	touch $@

build/pyspark/%.done: | build/venv.done
	$(BIN)/pip install -q --upgrade --target build/pyspark/$* pyspark==$*
	touch $@

build/simgpu.done: build/venv.done $(shell find tests/simgpu -type f -not -name '*.pyc')
	PYTHONPATH=tests $(BIN)/python -m simgpu.build
	touch $@
