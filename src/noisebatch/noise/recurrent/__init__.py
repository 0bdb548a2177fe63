"""Recurrent layers, whose kernels show no gradient of a gate."""
