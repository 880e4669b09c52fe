"""Chooses this process's network interface. It is done on each node, since names differ from node to node."""

from __future__ import annotations

import os

from hpckit.node import hardware
from hpckit.placement.devices import Binding, Interface, nearest_interface


def choose_interface(wanted: str | None, binding: Binding | None = None) -> Interface:
    gpu = binding.gpus[0] if binding and binding.gpus else None
    return nearest_interface(hardware.find_interfaces(wanted), gpu)


def take_address(wanted: str | None, binding: Binding | None = None) -> str:
    interface = choose_interface(wanted, binding)
    os.environ.update(HPCKIT_INTERFACE=interface.name, HPCKIT_ADDRESS=interface.address)
    return interface.address
