"""Finding devices, measuring what a program needs of them, and checking their kernels."""
