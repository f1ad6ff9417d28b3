"""A reading of ``gpu-arbiter status`` as Prometheus gauges. docs/monitoring.md lists them."""

from __future__ import annotations

from typing import Any

from prometheus_client import CollectorRegistry, Gauge

_MIB = 1 << 20

# Each gauge's name, the key of --json that it adds up, and its help.
_OF_CARD = [
    ("usable", "usable_mb", "The card's memory, less the driver's reserve."),
    ("used", "used_mb", "What is in use on the card."),
    ("stranger", "stranger_mb", "The part of that which belongs to no executor with the plugin."),
]
_OF_APPLICATION = [
    ("held", "budget_mb", "What its executors hold, in use or not."),
    ("used", "used_mb", "What its executors have on the card."),
    ("idle", "idle_mb", "What its Python workers hold while they run no task."),
    ("waiting", "waiting_mb", "What its tasks and executors have waited for, for 1 s or more."),
]


def registry(host: dict[str, Any]) -> CollectorRegistry:
    gauges = CollectorRegistry()

    def gauge(name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"gpu_arbiter_{name}", text, labels, registry=gauges)

    gauge("nvml_up", "1 if NVML can be read.").set(not host["error"])
    gauge("warnings", "How many files or folders could not be read.").set(len(host["warnings"]))

    for name, key, text in _OF_CARD:
        sizes = gauge(f"card_{name}_bytes", text, "gpu", "model")
        for gpu in host["gpus"]:
            if gpu[key] is not None:
                sizes.labels(gpu["uuid"], gpu["name"]).set(gpu[key] * _MIB)

    labels = ("gpu", "application", "name", "user")
    executors = [
        ((gpu["uuid"], r["application"], r["application_name"], r["user"]), r)
        for gpu in host["gpus"]
        for r in gpu["reservations"]
    ]
    for name, key, text in _OF_APPLICATION:
        sizes = gauge(f"application_{name}_bytes", text, *labels)
        for values, executor in executors:
            sizes.labels(*values).inc(executor[key] * _MIB)
    in_line = gauge("application_in_line", "How many of its executors wait for others.", *labels)
    for values, executor in executors:
        in_line.labels(*values).inc(executor["in_line"])

    text = "What processes with no plugin have on the card, where they can be named."
    sizes = gauge("stranger_used_bytes", text, "gpu", "command", "user")
    for gpu in host["gpus"]:
        for s in gpu["strangers"]:
            sizes.labels(gpu["uuid"], s["command"], s["user"]).inc(s["used_mb"] * _MIB)
    return gauges
