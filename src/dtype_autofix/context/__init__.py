"""What torch is doing around a call: compiling it, tracing it or autocasting it."""
