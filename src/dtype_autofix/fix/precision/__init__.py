"""`fix --precision`: the edits for faults that raise nothing, and the search among them."""
