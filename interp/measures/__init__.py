"""Reading the residual stream: orderliness, linear probes and the logit lens."""
