"""Names and choices that the command line needs before anything heavy is imported."""

from typing import Literal

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_TEMPLATE = "Calculate: {a}+{b} = "

DType = Literal["float32", "bfloat16", "float16", "float64"]
ProjectionMethod = Literal["tsne", "pca", "svd", "isomap"]
Recipe = Literal["converged", "paper"]

MODEL_SETS = {
    "number-line-paper": (
        "meta-llama/Llama-3.1-8B-Instruct",
        "mistralai/Mistral-7B-Instruct-v0.3",
        "Qwen/Qwen2.5-7B-Instruct",
        "google/gemma-2-9b-it",
        "meta-llama/Llama-2-7b-chat-hf",
        "microsoft/Phi-3.5-mini-instruct",
    ),
    "four-movements-paper": (
        "meta-llama/Meta-Llama-3-8B-Instruct",
        "mistralai/Mistral-7B-Instruct-v0.2",
        "Qwen/Qwen2.5-7B-Instruct",
        "Qwen/Qwen3-8B",
    ),
}
