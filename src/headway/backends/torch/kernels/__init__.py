"""The Triton kernels, each with the function that launches it. Outputs come first.

A launch is sized for a bucket of rows, and the kernel reads the true count from `StepTensors`. So
one CUDA graph serves every batch up to its size. Rows past the count are neither read nor written.
Weights, keys, values and the inputs of products have the model's type. Sums are in float32.
"""
