"""Reading a model: orderliness, linear probes, the logit lens and its answers.

`neighbours`, `logistic`, `cross_validation` and `ranks` are the methods, on tensors alone. The modules that hold
the public functions take prompts and `Activations`, call those, and make the tables.
"""
