"""Reading and writing data. Runs in the API process for small bodies, else in a helper."""
