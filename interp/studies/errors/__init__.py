"""Why does the model get a sum wrong?"""
