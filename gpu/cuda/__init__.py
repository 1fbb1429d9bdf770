"""The CUDA back end. Only `driver` and `compiler` import CuPy."""
