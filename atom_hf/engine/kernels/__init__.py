"""The code that Numba compiles. It is imported only when no compiled copy is cached."""
