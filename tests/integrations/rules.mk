# Libraries that are large, or that clash with build/venv, each get a folder under build/libs.

LIBS_rapids-ml-24 := --no-deps spark-rapids-ml==24.12.0
LIBS_torch := torch==2.14.1
LIBS_jax := jax==0.10.2 jax-cuda13-plugin==0.10.2
LIBS_tensorflow := tensorflow==2.22.0

PYTEST_WITH = PYTHONPATH=$(CURDIR)/build/pyspark/$(SPARK):$(CURDIR)/build/libs/$(1) \
	$(BIN)/python -m pytest $(PYTEST_ARGS)

.PHONY: test-rapids-ml-24 test-torch test-jax-tensorflow

test-rapids-ml-24: setup build/libs/rapids-ml-24.done
	$(call PYTEST_WITH,rapids-ml-24) tests/integrations/test_rapids_ml.py \
		tests/integrations/test_enable.py

test-torch: setup build/libs/torch.done
	$(call PYTEST_WITH,torch) -k torch tests/client tests/integrations/test_torch.py

test-jax-tensorflow: setup build/libs/jax.done build/libs/tensorflow.done
	$(call PYTEST_WITH,jax) -k jax tests/integrations/test_fixed_limits.py
	$(call PYTEST_WITH,tensorflow) -k tensorflow tests/integrations/test_fixed_limits.py

build/libs/%.done: | build/venv.done
	$(BIN)/pip install -q --upgrade --target build/libs/$* $(LIBS_$*)
	touch $@
