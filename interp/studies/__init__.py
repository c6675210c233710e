"""One experiment a file: `run(model, settings) -> Result`, written with public names only."""
