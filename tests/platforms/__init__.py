"""Cluster managers and servers, each in real processes of its own."""
