"""The settings and sizing code of a real RAPIDS jar, called through py4j with no Spark running."""

from typing import Any

from py4j.java_gateway import JavaGateway

_PACKAGE = "com.nvidia.spark.rapids."
_CUDA_DEFAULT = 0  # The allocation mode that has no pool.


class RealRules:
    """Answers the same calls as the stand-in's `PoolRules`, and lists RAPIDS's settings."""

    def __init__(self, gateway: JavaGateway) -> None:
        self._gateway = gateway
        self._loader = gateway.jvm.com.nvidia.spark.rapids.ShimLoader.getShimClassLoader()
        self._manager = self._object("GpuDeviceManager")
        self._compute = self._method(self._manager, "computeRmmPoolSize")
        (self._new_memory,) = self._class("ai.rapids.cudf.CudaMemInfo").getDeclaredConstructors()
        self._new_memory.setAccessible(True)
        self._new_conf = self._class(_PACKAGE + "RapidsConf").getConstructor(
            self._array("Class", self._class("org.apache.spark.SparkConf"))
        )

    def usesGpu(self, conf: Any) -> bool:
        return bool(self._rapids_conf(conf).isSqlExecuteOnGPU())

    def isPooled(self, conf: Any) -> bool:
        none = self._gateway.jvm.scala.Option.empty()
        return bool(self._manager.rmmModeFromConf(self._rapids_conf(conf), none) != _CUDA_DEFAULT)

    def resourceName(self, conf: Any) -> str:
        return str(self._rapids_conf(conf).getSparkGpuResourceName())

    def poolBytes(self, conf: Any, free_bytes: int, total_bytes: int) -> int:
        memory = self._new_memory.newInstance(self._array("Object", free_bytes, total_bytes))
        arguments = self._array("Object", self._rapids_conf(conf), memory)
        return int(self._compute.invoke(self._manager, arguments))

    def settings(self) -> dict[str, Any]:
        """Every declared setting's `ConfEntry`, by key."""
        self._object("python.PythonConfEntries")  # Loading it declares its settings.
        owner = self._object("RapidsConf")
        declared = self._method(owner, "registeredConfs").invoke(owner, self._array("Object"))
        entries = [declared.apply(index) for index in range(declared.size())]
        return {entry.key(): entry for entry in entries}

    def _rapids_conf(self, conf: Any) -> Any:
        return self._new_conf.newInstance(self._array("Object", conf))

    def _class(self, name: str) -> Any:
        return self._loader.loadClass(name)

    def _object(self, name: str) -> Any:
        return self._class(f"{_PACKAGE}{name}$").getField("MODULE$").get(None)

    def _method(self, owner: Any, name: str) -> Any:
        (method,) = (m for m in owner.getClass().getDeclaredMethods() if m.getName() == name)
        method.setAccessible(True)
        return method

    def _array(self, element: str, *values: Any) -> Any:
        element_type = getattr(self._gateway.jvm.java.lang, element)
        array = self._gateway.new_array(element_type, len(values))
        for index, value in enumerate(values):
            array[index] = value
        return array
