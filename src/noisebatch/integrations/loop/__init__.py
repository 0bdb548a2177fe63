"""Loops that have no callbacks: plain ones, Accelerate and Fabric."""
