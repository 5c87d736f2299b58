"""Reading observations: nested spaces, a vector env's batches, and images with their CNN."""
