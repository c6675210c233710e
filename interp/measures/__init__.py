"""Reading a model without changing it: orderliness, probes, regression, the logit lens and its answers."""
