"""Registers the wrappers with dynamo, fx and TorchScript, which know a builtin by its type or its identity."""
