"""Holds the kernels with data-dependent addresses: gather, scatter, search, top-k and NMS.

An index that is out of range makes the kernel return an error status.
"""
