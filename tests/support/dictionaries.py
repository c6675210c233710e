"""Sparse dictionaries for tests: a random one, and one whose latents are the planted adder's own variables."""

import torch
from planted import DECOY, REAL

REAL_LATENT, DECOY_LATENT = 5, 9


class TopK(torch.nn.Module):
    """Random weights, so its error is large. Its decoder's rows have very different lengths."""

    def __init__(self, d_in, width=96, k=12, seed=0):
        super().__init__()
        draw = torch.Generator().manual_seed(seed)
        self.k, self.encoder = k, torch.nn.Parameter(torch.randn(d_in, width, generator=draw) / d_in**0.5)
        lengths = torch.rand(width, 1, generator=draw).square() / k**0.5
        self.decoder = torch.nn.Parameter(self.encoder.detach().T * lengths)
        self.bias = torch.nn.Parameter(torch.randn(d_in, generator=draw))

    def encode(self, x):
        scores = (x - self.bias) @ self.encoder
        top = scores.topk(self.k)
        return torch.zeros_like(scores).scatter(-1, top.indices, top.values.relu())

    def decode(self, latents):
        return latents @ self.decoder + self.bias


class OfPlantedCarries:
    """Latent 5 is the carry that the model reads, and latent 9 the copy that it ignores. All else is error."""

    def __init__(self, planted):
        self.rows = torch.zeros(12, 16)
        self.rows[[REAL_LATENT, DECOY_LATENT]] = planted.axes[[REAL, DECOY]]

    def encode(self, x):
        return (x @ self.rows.T - 1e-3).relu()

    def decode(self, latents):
        return latents @ self.rows
