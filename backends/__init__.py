"""The back ends: each one implements `mlxcel.core.Ops`."""
