"""The rules of arithmetic that several patches follow."""
