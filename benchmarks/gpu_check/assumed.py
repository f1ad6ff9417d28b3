"""The plugin's defaults, which the checks compare against."""

MIB = 1 << 20

HEADROOM_MB = 512

# How far two readings may differ for no reason of ours: the driver rounds, and loads code late.
SLACK_MB = 64
