"""Which positions, heads, MLPs and neurons does the answer depend on?"""
