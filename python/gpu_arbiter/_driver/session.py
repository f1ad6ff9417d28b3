"""The driver's side: the jar, a session that runs the plugin, and its state."""

from __future__ import annotations

import glob
import os
from typing import TYPE_CHECKING, Any, TypeVar

from gpu_arbiter._errors import ArbiterUnavailableError

if TYPE_CHECKING:
    from gpu_arbiter._driver.status import Status

Builder = TypeVar("Builder")

PLUGIN = "gpuarbiter.GpuArbiterPlugin"
_RAPIDS_PLUGIN = "com.nvidia.spark.SQLPlugin"
_JAR_PREFIX = "spark-gpu-arbiter_"


def jar_path() -> str:
    """The plugin's jar for the Spark in ``SPARK_HOME``, or else for the installed PySpark."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    if os.path.isfile(os.path.dirname(package)):  # This module was imported from the jar.
        return os.path.dirname(package)
    jar = os.path.join(package, "jars", f"{_JAR_PREFIX}{_scala_version()}.jar")
    if not os.path.isfile(jar):
        raise FileNotFoundError(f"{jar} is missing. In a checkout, `make jars` builds it.")
    return jar


def spark_home() -> str:
    """Where PySpark would start Spark from."""
    import importlib.util

    if os.environ.get("SPARK_HOME"):
        return os.environ["SPARK_HOME"]
    spec = importlib.util.find_spec("pyspark")
    if spec is None or spec.origin is None:
        raise FileNotFoundError(
            "Spark was not found. Install pyspark (3.5 or 4.x), or set SPARK_HOME."
        )
    package = os.path.dirname(spec.origin)
    # In a Spark distribution the package is under python/, or zipped in python/lib/.
    homes = (os.path.normpath(os.path.join(package, *[".."] * up)) for up in (0, 2, 4))
    return next((home for home in homes if os.path.isdir(os.path.join(home, "jars"))), package)


def _scala_version() -> str:
    jars = os.path.join(spark_home(), "jars")
    if glob.glob(os.path.join(glob.escape(spark_home()), "..", "pyspark_client-*")):
        return "2.13"  # That package has no jars, and exists only for Spark 4.
    for version in ("2.12", "2.13"):
        if glob.glob(os.path.join(glob.escape(jars), f"scala-library-{version}.*")):
            return version
    raise FileNotFoundError(f"{jars} holds no Scala 2.12 or 2.13. Set SPARK_HOME to your Spark.")


def configure(builder: Builder) -> Builder:
    """Makes a ``SparkSession`` builder start the plugin::

        spark = configure(SparkSession.builder).getOrCreate()

    The jar is added and the plugin listed first when the session is created. Only then has Spark
    merged the builder's options with ``--conf`` and ``spark-defaults.conf``, whose jars and
    plugins are kept.

    Raises:
        ArbiterUnavailableError: If a session is already running without the plugin.
    """
    if not hasattr(builder, "getOrCreate"):
        raise TypeError(f"configure takes SparkSession.builder, not {builder!r}")
    target: Any = builder
    create = target.getOrCreate
    jar = jar_path()
    _needs_session(target)

    def get_or_create() -> Any:
        if _needs_session(target):
            _add_plugin(target, jar)
        return create()

    target.getOrCreate = get_or_create
    return builder


def _needs_session(builder: Any) -> bool:
    """False if one already runs with the plugin. Raises if it is too late to add it."""
    import pyspark

    remote = "spark.remote" in builder._options or "SPARK_REMOTE" in os.environ
    if remote or _is_connect(builder) or not hasattr(pyspark, "SparkContext"):
        raise ArbiterUnavailableError(
            "A Spark Connect client cannot add plugins, and needs no configure(). Start the "
            f"server with the jar and --conf spark.plugins={PLUGIN}."
        )
    context = pyspark.SparkContext._active_spark_context
    if context is not None:
        _require_plugin(context)
    return context is None


def _is_connect(value: object) -> bool:
    return type(value).__module__.startswith("pyspark.sql.connect")


def _require_plugin(context: Any) -> None:
    conf = context.getConf()
    if PLUGIN not in _listed(conf.get("spark.plugins.defaultList"), conf.get("spark.plugins")):
        raise ArbiterUnavailableError(
            "A Spark session is already running without the plugin, which can only start with it. "
            "Stop the session and build one with gpu_arbiter.configure(), or start Spark with "
            f"--jars {jar_path()} --conf spark.plugins={PLUGIN}"
        )


def _listed(*values: str | None) -> list[str]:
    items = (item.strip() for value in values for item in (value or "").split(","))
    return list(dict.fromkeys(filter(None, items)))


def _add_plugin(builder: Any, jar: str) -> None:
    from pyspark import SparkConf, SparkContext

    options = builder._options
    SparkContext._ensure_initialized(conf=SparkConf().setAll(list(options.items())))
    launched = SparkConf()

    def listed(key: str) -> list[str]:
        return _listed(options.get(key, launched.get(key)))

    # Spark starts the default list first.
    default = "spark.plugins.defaultList"
    key = default if _RAPIDS_PLUGIN in listed(default) else "spark.plugins"
    builder.config(key, ",".join(_listed(PLUGIN, *listed(key))))

    # The launcher's list also has the jars of --packages.
    jars = {
        os.path.basename(j): j for j in _listed(launched.get("spark.jars")) + listed("spark.jars")
    }
    if not any(name.startswith(_JAR_PREFIX) for name in jars):
        jars[os.path.basename(jar)] = jar
        # The JVM is up, so spark.jars is too late for the driver's own plugins.
        jvm: Any = SparkContext._jvm
        loader = jvm.java.lang.Thread.currentThread().getContextClassLoader()
        loader.addURL(jvm.java.io.File(jar).toURI().toURL())
    builder.config("spark.jars", ",".join(jars.values()))


def status(spark: Any) -> Status:
    """Every executor's split, holders and waiters, as reported within the last second.

    Raises:
        ArbiterUnavailableError: If the session runs without the plugin, or through Spark Connect.
    """
    from gpu_arbiter._driver.status import Status

    if _is_connect(spark):
        raise ArbiterUnavailableError(
            "A Spark Connect client cannot read the driver's state. Open the GPU Memory tab of the "
            "server's UI, or run `gpu-arbiter status` on a GPU host."
        )
    context = getattr(spark, "sparkContext", spark)
    _require_plugin(context)
    text = context._jvm.gpuarbiter.driver.DriverSide.statusJson()
    if text is None:
        raise ArbiterUnavailableError("This Spark session has been stopped.")
    return Status.from_json(text)
